/* A tensor or an array, as the rule for shapes and dtypes sees it. */
#ifndef COVEY_PYTHON_MATRIX_H
#define COVEY_PYTHON_MATRIX_H

#include <covey.h>

/* A side of a traced tensor that only the run will know. */
enum { UNKNOWN_SIDE = -1 };

/* Up to two dimensions, padded on the left with sides of 1 as broadcasting does. */
typedef struct matrix {
  void *data;
  int64_t rows, columns, row_stride, col_stride;
  int ndim; /* The tensor's own. Above 2, the sides and strides are those of its last two. */
  covey_dtype dtype;
} matrix;

static inline matrix matrix_from(void *data, int ndim, const int64_t *shape, const int64_t *strides,
                                 covey_dtype dtype) {
  return (matrix){.data = data,
                  .rows = ndim >= 2 ? shape[ndim - 2] : 1,
                  .columns = ndim >= 1 ? shape[ndim - 1] : 1,
                  .row_stride = ndim >= 2 ? strides[ndim - 2] : 0,
                  .col_stride = ndim >= 1 ? strides[ndim - 1] : 0,
                  .ndim = ndim,
                  .dtype = dtype};
}

static inline matrix matrix_transposed(matrix x) {
  return (matrix){x.data, x.columns, x.rows, x.col_stride, x.row_stride, x.ndim, x.dtype};
}

static inline int64_t dtype_size(covey_dtype dtype) {
  if (dtype == COVEY_F64) return 8;
  return dtype == COVEY_F32 ? 4 : 2;
}

#endif
