/* Quantised weights, for products and layers. */
#include "draw.h"
#include "support/rng.h"

bool draw_quantizes(drawing *d, covey_dtype dtype) {
  return draw_below(d, 2) && (size_of_dtype(dtype) == 2 || draw_is_wild(d));
}

static int64_t draw_block_side(drawing *d) {
  static const int64_t sides[] = {0, 1, 2, 3, 16, 32, 128};
  return draw_is_wild(d) ? draw_wild(d) : sides[draw_below(d, COUNT_OF(sides))];
}

static int64_t blocks_in(int64_t length, int64_t side) {
  if (length <= 0) return 0;
  return side > 0 ? (length - 1) / side + 1 : 1;
}

static covey_scales draw_scales(drawing *d, int64_t groups, int64_t rows, int64_t cols) {
  covey_scales s = {.type = (covey_scale_type)draw_enumerator(d, COVEY_SCALE_E8M0 + 1)};
  s.block_rows = draw_block_side(d);
  s.block_cols = draw_block_side(d);
  s.reserved = draw_is_wild(d);
  const int bytes = s.type == COVEY_SCALE_F32 ? 4 : s.type <= COVEY_SCALE_F16 ? 2 : 1;
  const drawn_array array = draw_array(d, READ, bytes, groups, blocks_in(rows, s.block_rows),
                                       blocks_in(cols, s.block_cols));
  s.data = draw_below(d, 4) == 3 ? NULL : array.data;
  s.group_stride = array.strides[0];
  s.row_stride = array.strides[1];
  s.col_stride = array.strides[2];
  return s;
}

int draw_quantization(drawing *d, covey_quantization *q, int64_t groups, int64_t *rows,
                      int64_t *cols, int plain_bytes) {
  *q = (covey_quantization){.element = (covey_element)draw_enumerator(d, COVEY_INT4 + 1)};
  if (q->element == COVEY_NOT_QUANTIZED) return plain_bytes;
  q->pairing = (covey_pairing)draw_enumerator(d, 2);
  q->scales = draw_scales(d, groups, *rows, *cols);
  q->global_scales = draw_scales(d, groups, *rows, *cols);
  if (draw_is_wild(d)) q->reserved[draw_below(d, COUNT_OF(q->reserved))] = 1;
  add_work(d, groups, *rows, *cols);
  if (q->element != COVEY_E4M3) *(q->pairing == COVEY_PAIRED_ROWS ? rows : cols) /= 2;
  return 1;
}

const void *draw_quantized_options(drawing *d, const void *value, size_t bytes, bool quantizes) {
  const size_t *options = draw_sized(d, value, bytes);
  d->too_large |= quantizes && options && *options < bytes;
  return options;
}
