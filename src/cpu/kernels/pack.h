/* Copying part of a matrix into dense rows of the kernels' dtype. */
#ifndef COVEY_CPU_KERNELS_PACK_H
#define COVEY_CPU_KERNELS_PACK_H

#include "cpu/kernels/convert.h"
#include "cpu/kernels/lanes.h"

INLINE void pack_rows(covey_dtype dtype, covey_cpu_matrix x, int rows, int cols, real *to,
                      int64_t pitch) {
  const int64_t size = size_of(dtype);
  for (int row = 0; row < rows; ++row, to += pitch) {
    const char *from = x.data + row * x.row_stride * size;
    int col = 0;
    for (; col + LANES <= cols; col += LANES)
      store(to + col, read_dense(dtype, from + col * size, LANES));
    if (col < cols) store(to + col, read_dense(dtype, from + col * size, cols - col));
  }
}

INLINE void pack_square(covey_dtype dtype, const char *from, int64_t col_bytes, int rows_read,
                        int rows, int cols, real *to, int64_t pitch) {
  vector square[LANES];
  UNROLLED for (int col = 0; col < LANES; ++col) square[col] =
      col < cols ? read_dense(dtype, from + col * col_bytes, rows_read) : splat(0);
  transpose(square);
  UNROLLED for (int row = 0; row < LANES; ++row) if (row < rows)
      store(to + row * pitch, square[row]);
}

INLINE void pack_columns(covey_dtype dtype, covey_cpu_matrix x, int rows, int cols, real *to,
                         int64_t pitch) {
  const int64_t size = size_of(dtype), col_bytes = x.col_stride * size;
  for (int col = 0; col < cols; col += LANES) {
    const char *from = x.data + col * col_bytes;
    const int width = lanes_within(cols - col);
    int row = 0;
    for (; row + LANES <= rows; row += LANES)
      pack_square(dtype, from + row * size, col_bytes, LANES, LANES, width, to + row * pitch + col,
                  pitch);
    if (row == rows) continue;
    /* A whole vector is read faster than part of one, if further columns are there to fill it. */
    const bool may_read_on = x.col_stride == rows && (cols - col - width) * rows >= LANES;
    if (may_read_on) {
      pack_square(dtype, from + row * size, col_bytes, LANES, rows - row, LANES,
                  to + row * pitch + col, pitch);
    } else {
      pack_square(dtype, from + row * size, col_bytes, rows - row, rows - row, width,
                  to + row * pitch + col, pitch);
    }
  }
}

/* Each row is filled up to a whole vector with zeros. */
static void pack(const covey_cpu_matrix *x, int rows, int cols, real *to, int64_t pitch) {
  if (x->col_stride == 1) {
    WITH_CONSTANT(x->dtype, pack_rows, *x, rows, cols, to, pitch);
  } else if (x->row_stride == 1) {
    WITH_CONSTANT(x->dtype, pack_columns, *x, rows, cols, to, pitch);
  } else {
    for (int row = 0; row < rows; ++row) {
      for (int col = 0; col < cols; col += LANES) {
        store(to + row * pitch + col, read_spread(x->dtype, address_of(x, row, col), x->col_stride,
                                                  lanes_within(cols - col)));
      }
    }
  }
}

#endif
