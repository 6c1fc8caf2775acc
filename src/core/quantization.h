/* A caller's covey_quantization: the checks on it, and the arrays that it stands for. */
#ifndef COVEY_CORE_QUANTIZATION_H
#define COVEY_CORE_QUANTIZATION_H

#include "core/array.h"
#include "core/quantized.h"

static_assert(sizeof(covey_quantization) == 160, "the public record's size is fixed");

/* The elements' bytes, the scales and the global scales. */
enum { COVEY_QUANTIZED_ARRAYS = 3 };

typedef struct covey_quantized_names {
  const char *field; /* Of the options. */
  covey_names arrays[COVEY_QUANTIZED_ARRAYS];
} covey_quantized_names;

/* A quantised matrix, or a stack of them, whose sides are not negative. */
typedef struct covey_quantized_operand {
  const covey_quantized_names *names;
  const covey_quantization *quantization;
  covey_stack_input bytes;
  int64_t groups, rows, cols;
  bool is_stack, is_read;
} covey_quantized_operand;

/* All but overlaps. `index` is the problem's, or COVEY_NOT_IN_A_LIST, and `dtype` is the call's. */
covey_status covey_check_quantized(int64_t index, const covey_quantized_operand *operand,
                                   covey_dtype dtype);

/* Sets COVEY_QUANTIZED_ARRAYS arrays, for an operand that has passed that check. */
void covey_describe_quantized(const covey_quantized_operand *operand, covey_array *arrays);

static inline covey_scales covey_transposed_scales(covey_scales s) {
  return (covey_scales){s.data,       s.group_stride, s.col_stride, s.row_stride,
                        s.block_cols, s.block_rows,   s.type,       0};
}

/* That of the same memory, taken as the transposed matrix. Inline, since the Python extension uses
 * it too. */
static inline covey_quantization
covey_transposed_quantization(const covey_quantization *quantization) {
  return (covey_quantization){
      .element = quantization->element,
      .pairing = quantization->pairing == COVEY_PAIRED_ROWS ? COVEY_PAIRED_COLS : COVEY_PAIRED_ROWS,
      .scales = covey_transposed_scales(quantization->scales),
      .global_scales = covey_transposed_scales(quantization->global_scales)};
}

#endif
