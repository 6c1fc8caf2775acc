/* A matrix of any dtype and strides, whose size its user knows. */
#ifndef COVEY_CPU_MATRIX_H
#define COVEY_CPU_MATRIX_H

#include "core/dtype.h"
#include "cpu/blocking.h"

/* Null data stands for a matrix that is absent or has no elements. */
typedef struct covey_cpu_matrix {
  char *data;
  int64_t row_stride, col_stride;
  covey_dtype dtype;
} covey_cpu_matrix;

static inline covey_cpu_matrix covey_cpu_matrix_of(covey_input input, covey_dtype dtype) {
  return (covey_cpu_matrix){(char *)input.data, input.row_stride, input.col_stride, dtype};
}

/* The part that starts at (row, col). In integers, since nothing has checked the address or the
 * strides of a matrix with no elements. */
static inline covey_cpu_matrix covey_cpu_from(covey_cpu_matrix x, int64_t row, int64_t col) {
  const uintptr_t elements =
      (uintptr_t)row * (uintptr_t)x.row_stride + (uintptr_t)col * (uintptr_t)x.col_stride;
  if (x.data)
    x.data = (char *)((uintptr_t)x.data + elements * (uintptr_t)covey_dtype_size(x.dtype));
  return x;
}

static inline covey_cpu_matrix covey_cpu_transposed(covey_cpu_matrix x) {
  return (covey_cpu_matrix){x.data, x.col_stride, x.row_stride, x.dtype};
}

/* By a shift, since a division would show in the time of a tiny product. */
static inline int covey_cpu_elements_in(int bytes, covey_dtype dtype) {
  return bytes * 8 >> __builtin_ctz((unsigned)covey_dtype_bits(dtype));
}

/* Row-major in scratch memory. Rows are an odd number of cache lines apart, to use every set. */
static inline covey_cpu_matrix covey_cpu_padded(void *memory, covey_dtype dtype, int cols) {
  const int per_line = covey_cpu_elements_in(COVEY_CPU_LINE, dtype);
  return (covey_cpu_matrix){memory, (((cols + per_line - 1) & -per_line) | per_line), 1, dtype};
}

/* Room for one of those in f64, in doubles. */
#define COVEY_CPU_PADDED(rows, cols) ((rows) * ((cols) + 2 * COVEY_CPU_LINE / 8))

#endif
