/* One element of a matrix whose dtype only the launch knows. */
#pragma once

#include "gemm/call.h"
#include "kernels/common/element.cuh"

template <class Accum>
DEVICE Accum read_element(covey_input matrix, covey_dtype dtype, int64_t row, int64_t col) {
  const void *from = covey_element_of(matrix, dtype, 0, row, col);
  return with_element_of<Accum>(
      dtype, [&](auto element) { return Accum(*static_cast<const decltype(element) *>(from)); });
}

template <class Accum>
DEVICE void write_element(covey_output matrix, covey_dtype dtype, int64_t row, int64_t col,
                          Accum value) {
  void *to = const_cast<void *>(covey_element_of(covey_input_of(matrix), dtype, 0, row, col));
  with_element_of<Accum>(dtype, [&](auto element) {
    using Element = decltype(element);
    *static_cast<Element *>(to) = Element(value);
  });
}
