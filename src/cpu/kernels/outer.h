/* Outer products, and others with a very short K. Their time is that of writing D, which memory
 * takes much faster row by row than in panels. */
#ifndef COVEY_CPU_KERNELS_OUTER_H
#define COVEY_CPU_KERNELS_OUTER_H

#include "cpu/kernels/pack.h"

enum { OUTER_VECTORS = 4 };

/* One row of the slab. A has a row for each of K, like B. */
typedef struct outer_row {
  const real *a, *b;
  const char *addend;
  char *out;
  int64_t a_pitch, b_pitch;
  int depth;
  real alpha, factor;
} outer_row;

INLINE void write_columns(covey_dtype dtype, int vectors, const outer_row *x, int col, int count) {
  vector sums[OUTER_VECTORS];
  UNROLLED for (int at = 0; at < vectors; ++at) sums[at] = splat(0);
  for (int k = 0; k < x->depth; ++k) {
    const vector a = splat(x->a[k * x->a_pitch]);
    UNROLLED for (int at = 0; at < vectors; ++at) {
      const real *b = x->b + k * x->b_pitch + col + at * LANES;
      sums[at] = multiply_add(a, read_dense(REAL_DTYPE, (const char *)b, count), sums[at]);
    }
  }
  UNROLLED for (int at = 0; at < vectors; ++at) {
    const int64_t skipped = (col + at * LANES) * size_of(dtype);
    vector total = sums[at] * x->alpha;
    if (x->addend)
      total = multiply_add(splat(x->factor), read_dense(dtype, x->addend + skipped, count), total);
    write_dense(dtype, x->out + skipped, total, count);
  }
}

INLINE void write_rows(covey_dtype dtype, outer_row x, const covey_cpu_slab *given) {
  const covey_cpu_slab slab = *given; /* A copy, which the stores cannot change. */
  const real *const a = x.a;
  for (int row = 0; row < slab.rows; ++row) {
    x.a = a + row;
    x.out = slab.out.data + row * slab.out.row_stride * size_of(dtype);
    if (slab.addend.data)
      x.addend = slab.addend.data + row * slab.addend.row_stride * size_of(dtype);
    int col = 0;
    for (; col + OUTER_VECTORS * LANES <= slab.cols; col += OUTER_VECTORS * LANES)
      write_columns(dtype, OUTER_VECTORS, &x, col, LANES);
    for (; col + LANES <= slab.cols; col += LANES) write_columns(dtype, 1, &x, col, LANES);
    if (col < slab.cols) write_columns(dtype, 1, &x, col, slab.cols - col);
  }
}

/* With dense rows of the kernels' dtype: where it lies if it has those, and otherwise in `room`. */
static covey_cpu_matrix as_real_rows(covey_cpu_matrix x, int rows, int cols, void *room) {
  if (x.dtype == REAL_DTYPE && x.col_stride == 1) return x;
  const covey_cpu_matrix copy = covey_cpu_padded(room, REAL_DTYPE, cols);
  pack(&x, rows, cols, room, copy.row_stride);
  return copy;
}

static void multiply_outer(const covey_cpu_slab *slab, covey_cpu_scratch *scratch) {
  const covey_cpu_matrix a =
      as_real_rows(covey_cpu_transposed(slab->a), slab->depth, slab->rows, scratch->a);
  const covey_cpu_matrix b = as_real_rows(slab->b, slab->depth, slab->cols, scratch->sums);
  const outer_row x = {.a = (const real *)a.data,
                       .b = (const real *)b.data,
                       .a_pitch = a.row_stride,
                       .b_pitch = b.row_stride,
                       .depth = slab->depth,
                       .alpha = (real)slab->alpha,
                       .factor = (real)slab->factor};
  WITH_CONSTANT(slab->out.dtype, write_rows, x, slab);
}

#endif
