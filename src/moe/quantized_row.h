/* A row of tokens or activations in e4m3, as quantize_activations makes it. Shared by host and
 * device.
 *
 * It lies in the 16-bit scratch row that it replaces: first its bytes and then, from the next
 * multiple of 16 bytes, an f32 scale for each block of columns. That row has room, since its length
 * is a multiple of 64. */
#ifndef COVEY_MOE_QUANTIZED_ROW_H
#define COVEY_MOE_QUANTIZED_ROW_H

#include "core/encoding.h"

enum { COVEY_ROW_BLOCK = 128 /* The columns that share a scale. */ };

/* `largest` is the maximum of covey_magnitude_bits over the block's values, each of which has been
 * rounded to the layer's dtype. */
COVEY_INLINE covey_divisor covey_row_block_scale(uint32_t largest) {
  if (largest >= COVEY_INFINITY_BITS) return covey_divisor_of(covey_float_of_bits(COVEY_NAN_BITS));
  return covey_divisor_of(fmaxf(covey_float_of_bits(largest), 1e-4F) / COVEY_E4M3_MOST);
}

COVEY_INLINE uint32_t covey_row_code(float value, covey_divisor scale) {
  return covey_e4m3_code(covey_divide(value, scale));
}

/* Two such codes, as covey_e4m3_pair holds them. Hopper makes both with one instruction. */
COVEY_INLINE uint32_t covey_row_pair(float low, float high, covey_divisor scale) {
  return covey_e4m3_pair(covey_divide(low, scale), covey_divide(high, scale));
}

/* From one row to the next, in bytes. `scratch` is the 16-bit matrix, here and below. */
COVEY_INLINE int64_t covey_row_pitch(covey_output scratch) { return 2 * scratch.row_stride; }

COVEY_INLINE uint8_t *covey_row_codes(covey_output scratch, int64_t row) {
  return (uint8_t *)scratch.data + row * covey_row_pitch(scratch);
}

/* From a row's start to its scales, in bytes. */
COVEY_INLINE int64_t covey_row_scales_offset(int64_t cols) { return (cols + 15) & ~INT64_C(15); }

COVEY_INLINE float *covey_row_scales(covey_output scratch, int64_t row, int64_t cols) {
  return (float *)(covey_row_codes(scratch, row) + covey_row_scales_offset(cols));
}

#ifndef __CUDACC__
/* All the rows as a product's A, and its a_quantization. */
static inline covey_input covey_rows_as_input(covey_output scratch) {
  return (covey_input){scratch.data, covey_row_pitch(scratch), 1};
}

static inline covey_quantization covey_rows_quantization(covey_output scratch, int64_t cols) {
  /* In integers, since a path is chosen while the scratch is still null. */
  const uintptr_t first = (uintptr_t)scratch.data + (uintptr_t)covey_row_scales_offset(cols);
  const covey_scales scales = {.data = (const void *)first, /* NOLINT(performance-no-int-to-ptr) */
                               .row_stride = covey_row_pitch(scratch) / (int64_t)sizeof(float),
                               .col_stride = 1,
                               .block_rows = 1,
                               .block_cols = COVEY_ROW_BLOCK};
  return (covey_quantization){.element = COVEY_E4M3, .scales = scales};
}
#endif

#endif
