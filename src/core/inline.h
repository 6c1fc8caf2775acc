/* Small functions that the host (C) and the kernels (CUDA C++) share. */
#ifndef COVEY_CORE_INLINE_H
#define COVEY_CORE_INLINE_H

#include <assert.h>
#include <stdbool.h>
#include <stdint.h>

#include "covey.h"

#ifdef __CUDACC__
#define COVEY_INLINE static __host__ __device__ __forceinline__
#define COVEY_CONSTANT COVEY_INLINE constexpr /* Fit for template arguments. */
#else
#define COVEY_INLINE static inline
#define COVEY_CONSTANT COVEY_INLINE
#endif

COVEY_INLINE int64_t covey_min(int64_t a, int64_t b) { return a < b ? a : b; }

/* For a >= 0 and b > 0. */
COVEY_INLINE int64_t covey_ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

COVEY_INLINE covey_input covey_input_of(covey_output matrix) {
  const covey_input input = {matrix.data, matrix.row_stride, matrix.col_stride};
  return input;
}

#endif
