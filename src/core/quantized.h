/* How a quantised operand is decoded. Shared by host and device.
 *
 * covey_weight_at is the definition. A kernel may decode a run of neighbours faster, where
 * covey_has_runs_down or covey_has_runs_across says that it can. */
#ifndef COVEY_CORE_QUANTIZED_H
#define COVEY_CORE_QUANTIZED_H

#include "core/bits.h"

/* ---- Values ---------------------------------------------------------------------------------- */

enum { COVEY_NAN_BITS = 0x7FC00000 };

COVEY_CONSTANT int covey_element_bits(covey_element element) {
  return element == COVEY_E4M3 ? 8 : 4;
}

COVEY_INLINE float covey_e4m3_value(uint32_t code) {
  const uint32_t magnitude = code & 0x7F;
  uint32_t bits = (magnitude << 20) + ((UINT32_C(127) - 7) << 23);
  if (magnitude < 8) bits = covey_bits_of_float((float)magnitude * 0x1p-9F); /* subnormal */
  if (magnitude == 0x7F) bits = COVEY_NAN_BITS;
  return covey_float_of_bits((code & 0x80) << 24 | bits);
}

COVEY_INLINE float covey_e2m1_value(uint32_t code) {
  const uint32_t halves = 0xC8643210U >> 4 * (code & 7) & 15;
  return (code & 8 ? -0.5F : 0.5F) * (float)halves;
}

/* Of a code in the low bits of `bits`. */
COVEY_INLINE float covey_element_value(covey_element element, uint32_t bits) {
  if (element == COVEY_E4M3) return covey_e4m3_value(bits);
  return element == COVEY_E2M1 ? covey_e2m1_value(bits) : (float)((int)(bits & 15) - 8);
}

COVEY_INLINE float covey_e8m0_value(uint32_t code) {
  if (code == 0xFF) return covey_float_of_bits(COVEY_NAN_BITS);
  return covey_float_of_bits(code ? code << 23 : UINT32_C(1) << 22);
}

COVEY_INLINE int covey_scale_size(covey_scale_type type) {
  if (type == COVEY_SCALE_F32) return 4;
  return type == COVEY_SCALE_BF16 || type == COVEY_SCALE_F16 ? 2 : 1;
}

COVEY_INLINE float covey_load_scale(covey_scale_type type, const void *at) {
  switch (type) {
  case COVEY_SCALE_BF16: return covey_float_of_bits((uint32_t)*(const uint16_t *)at << 16);
  case COVEY_SCALE_F16: return covey_float_of_f16(*(const uint16_t *)at);
  case COVEY_SCALE_E4M3: return covey_e4m3_value(*(const uint8_t *)at);
  case COVEY_SCALE_E8M0: return covey_e8m0_value(*(const uint8_t *)at);
  case COVEY_SCALE_F32: break;
  }
  return *(const float *)at;
}

/* ---- Blocks of scales ------------------------------------------------------------------------ */

/* One side of a block, with what divides by it in a multiplication and a shift. */
typedef struct covey_block_side {
  uint32_t length, multiplier, shift;
} covey_block_side;

COVEY_INLINE covey_block_side covey_block_side_of(int64_t given) {
  const int64_t most = COVEY_MAX_QUANTIZED_SIDE, length = given ? covey_min(given, most) : most;
  uint32_t shift = 31;
  while ((INT64_C(1) << (shift - 31)) < length) ++shift;
  const covey_block_side side = {(uint32_t)length, (uint32_t)((INT64_C(1) << shift) / length + 1),
                                 shift};
  return side;
}

/* index / length, which is exact for any index under 2^31. */
COVEY_INLINE int32_t covey_block_of(covey_block_side side, int32_t index) {
  return (int32_t)((uint64_t)(uint32_t)index * side.multiplier >> side.shift);
}

typedef struct covey_scale_grid {
  const char *data; /* Null for ones. */
  int64_t group_bytes, row_bytes, col_bytes;
  covey_block_side rows, cols;
  covey_scale_type type;
} covey_scale_grid;

COVEY_INLINE covey_scale_grid covey_scale_grid_of(const covey_scales *scales) {
  /* Strides that are never followed have not been checked, so they may wrap round. */
  const uint64_t size = (uint64_t)covey_scale_size(scales->type);
  const covey_scale_grid grid = {(const char *)scales->data,
                                 (int64_t)((uint64_t)scales->group_stride * size),
                                 (int64_t)((uint64_t)scales->row_stride * size),
                                 (int64_t)((uint64_t)scales->col_stride * size),
                                 covey_block_side_of(scales->data ? scales->block_rows : 0),
                                 covey_block_side_of(scales->data ? scales->block_cols : 0),
                                 scales->type};
  return grid;
}

COVEY_INLINE const char *covey_scale_address(const covey_scale_grid *grid, int64_t group,
                                             int32_t row, int32_t col) {
  return grid->data + group * grid->group_bytes +
         covey_block_of(grid->rows, row) * grid->row_bytes +
         covey_block_of(grid->cols, col) * grid->col_bytes;
}

COVEY_INLINE float covey_grid_scale(const covey_scale_grid *grid, int64_t group, int32_t row,
                                    int32_t col) {
  return grid->data ? covey_load_scale(grid->type, covey_scale_address(grid, group, row, col)) : 1;
}

/* ---- A stack of matrices --------------------------------------------------------------------- */

/* A part of it cannot be had by moving `data`, as it can of a plain one: it may start inside a
 * block or a byte. So users keep their own place in it. */
typedef struct covey_quantized {
  const uint8_t *data;
  int64_t group_bytes, row_bytes, col_bytes;
  covey_element element;
  uint8_t pairs_rows, pairs_cols; /* 1 along the side whose neighbours share a byte. */
  covey_scale_grid scales, global_scales;
} covey_quantized;

COVEY_INLINE bool covey_is_quantized(const covey_quantization *quantization) {
  return quantization && quantization->element != COVEY_NOT_QUANTIZED;
}

/* Of arguments that have been checked. */
COVEY_INLINE covey_quantized covey_quantized_of(covey_input bytes, int64_t group_bytes,
                                                const covey_quantization *q) {
  const bool pairs = covey_element_bits(q->element) == 4;
  const covey_quantized x = {(const uint8_t *)bytes.data,
                             group_bytes,
                             bytes.row_stride,
                             bytes.col_stride,
                             q->element,
                             pairs && q->pairing == COVEY_PAIRED_ROWS,
                             pairs && q->pairing == COVEY_PAIRED_COLS,
                             covey_scale_grid_of(&q->scales),
                             covey_scale_grid_of(&q->global_scales)};
  return x;
}

COVEY_INLINE const uint8_t *covey_byte_at(const covey_quantized *x, int64_t group, int32_t row,
                                          int32_t col) {
  return x->data + group * x->group_bytes + (row >> x->pairs_rows) * x->row_bytes +
         (col >> x->pairs_cols) * x->col_bytes;
}

COVEY_INLINE float covey_scale_at(const covey_quantized *x, int64_t group, int32_t row,
                                  int32_t col) {
  return covey_grid_scale(&x->scales, group, row, col) *
         covey_grid_scale(&x->global_scales, group, row, col);
}

COVEY_INLINE float covey_unscaled_at(const covey_quantized *x, int64_t group, int32_t row,
                                     int32_t col) {
  const int is_high = (row & x->pairs_rows) | (col & x->pairs_cols);
  const uint32_t bits = (uint32_t)*covey_byte_at(x, group, row, col) >> 4 * is_high;
  return covey_element_value(x->element, bits);
}

COVEY_INLINE float covey_weight_at(const covey_quantized *x, int64_t group, int32_t row,
                                   int32_t col) {
  return covey_unscaled_at(x, group, row, col) * covey_scale_at(x, group, row, col);
}

/* Whether `length` elements down a column lie side by side and share a scale, if they start at a
 * multiple of that length. It is a power of two. */
COVEY_INLINE bool covey_has_runs_down(const covey_quantized *x, uint32_t length) {
  return x->row_bytes == 1 && !x->pairs_cols &&
         (x->scales.rows.length | x->global_scales.rows.length) % length == 0;
}

/* The same across a row. */
COVEY_INLINE bool covey_has_runs_across(const covey_quantized *x, uint32_t length) {
  return x->col_bytes == 1 && !x->pairs_rows &&
         (x->scales.cols.length | x->global_scales.cols.length) % length == 0;
}

/* Whether the scales along a side of that length go forwards, and lie within 2 GiB. */
COVEY_INLINE bool covey_has_near_scales(covey_block_side side, int64_t step_bytes, int64_t length) {
  return (uint64_t)step_bytes <= INT32_MAX / (uint64_t)covey_ceil_div(length + 1, side.length);
}

/* Whether a k by n B is stored as checkpoints are. Each column is then a line that starts on 16
 * bytes and has whole runs of 32. It has scales for runs of 16 or more, or of 32 for FP8, and at
 * most one global scale, in f32. */
COVEY_INLINE bool covey_has_tidy_lines(const covey_quantized *b, int64_t k, int64_t n) {
  const uintptr_t starts = (uintptr_t)b->data | (uintptr_t)b->group_bytes | (uintptr_t)b->col_bytes;
  const covey_scale_grid *grid = &b->scales, *global = &b->global_scales;
  return starts % 16 == 0 && k % 32 == 0 && covey_has_runs_down(b, b->pairs_rows ? 16 : 32) &&
         grid->data && covey_has_near_scales(grid->rows, grid->row_bytes, k) &&
         covey_has_near_scales(grid->cols, grid->col_bytes, n) && global->rows.length >= k &&
         (!global->data || global->type == COVEY_SCALE_F32);
}

/* How a GPU decodes such a B. The first three have scales that are exact in 16 bits, so one
 * instruction scales two weights. The others go through f32, which takes twice as long. */
typedef enum covey_line_format {
  COVEY_LINES_MXFP4,
  COVEY_LINES_NVFP4,
  COVEY_LINES_INT4,
  COVEY_LINES_FP8,
  COVEY_LINES_OTHER_E2M1,
  COVEY_LINES_OTHER_INT4
} covey_line_format;

/* `dtype` is A's. */
COVEY_INLINE covey_line_format covey_line_format_of(const covey_quantized *b, covey_dtype dtype) {
  const covey_scale_grid *grid = &b->scales;
  if (b->element == COVEY_E4M3) return COVEY_LINES_FP8;
  if (b->element == COVEY_INT4) {
    const bool is_usual = grid->type == (dtype == COVEY_F16 ? COVEY_SCALE_F16 : COVEY_SCALE_BF16) &&
                          grid->rows.length % 32 == 0 && !b->global_scales.data;
    return is_usual ? COVEY_LINES_INT4 : COVEY_LINES_OTHER_INT4;
  }
  if (grid->row_bytes != 1) return COVEY_LINES_OTHER_E2M1;
  if (grid->type == COVEY_SCALE_E8M0 && grid->rows.length == 32 && !b->global_scales.data)
    return COVEY_LINES_MXFP4;
  const uintptr_t starts = (uintptr_t)grid->data | (uintptr_t)(grid->group_bytes | grid->col_bytes);
  const bool is_nvfp4 =
      grid->type == COVEY_SCALE_E4M3 && grid->rows.length == 16 && starts % 2 == 0;
  return is_nvfp4 ? COVEY_LINES_NVFP4 : COVEY_LINES_OTHER_E2M1;
}

#endif
