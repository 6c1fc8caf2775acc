/* An epilogue for sums that lie in no tile's layout, in any dtype. */
#pragma once

#include "gemm/ragged_call.h"
#include "kernels/gemm/tile.cuh"

template <class Sum>
DEVICE Sum read_element(covey_input matrix, covey_dtype dtype, int64_t row, int64_t col) {
  const void *from = covey_element_of(matrix, dtype, 0, row, col);
  if (sizeof(Sum) == 4 && dtype == COVEY_F16) return f32(*static_cast<const f16 *>(from));
  if (sizeof(Sum) == 4 && dtype == COVEY_BF16) return f32(*static_cast<const bf16 *>(from));
  return *static_cast<const Sum *>(from);
}

template <class Sum>
DEVICE void write_element(covey_output matrix, covey_dtype dtype, int64_t row, int64_t col,
                          Sum value) {
  void *to = const_cast<void *>(covey_element_of(covey_input_of(matrix), dtype, 0, row, col));
  if (sizeof(Sum) == 4 && dtype == COVEY_F16) {
    *static_cast<f16 *>(to) = f16(static_cast<f32>(value));
  } else if (sizeof(Sum) == 4 && dtype == COVEY_BF16) {
    *static_cast<bf16 *>(to) = bf16(static_cast<f32>(value));
  } else {
    *static_cast<Sum *>(to) = value;
  }
}

/* RUN neighbours of a row of D, from their whole sums. */
template <class Sum, int RUN>
DEVICE void finish_elements(const covey_product &p, covey_dtypes dtypes, uint32_t row, uint32_t col,
                            const f64 (&totals)[RUN]) {
  Sum values[RUN];
#pragma unroll
  for (int at = 0; at < RUN; ++at) {
    values[at] = static_cast<Sum>(totals[at]) * static_cast<Sum>(p.alpha);
    if (p.addends.c.data)
      values[at] += Sum(p.addends.beta) * read_element<Sum>(p.addends.c, dtypes.out, row, col + at);
    if (p.addends.bias.data)
      values[at] += read_element<Sum>(p.addends.bias, dtypes.bias, row, col + at);
  }
#pragma unroll
  for (int at = 0; at < RUN; ++at) write_element(p.d, dtypes.out, row, col + at, values[at]);
}
