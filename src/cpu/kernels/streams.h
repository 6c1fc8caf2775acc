/* A few rows times a wide B with dense rows. It reads several of those from end to end, which
 * memory serves much faster than a panel's short pieces. */
#ifndef COVEY_CPU_KERNELS_STREAMS_H
#define COVEY_CPU_KERNELS_STREAMS_H

#include "cpu/kernels/pack.h"

enum { STREAMS = 8 };

typedef struct streams {
  const real *a; /* Packed. */
  const char *b;
  real *sums;
  int64_t a_pitch, b_bytes, sums_pitch;
  int rows, cols;
} streams;

INLINE void add_to_columns(covey_dtype dtype, int steps, const streams *x, int col, int count) {
  vector b[STREAMS];
  UNROLLED for (int step = 0; step < steps; ++step) {
    const char *from = x->b + step * x->b_bytes + col * size_of(dtype);
    __builtin_prefetch((const char *)((uintptr_t)from + (uintptr_t)x->b_bytes * STREAMS), 0, 2);
    b[step] = read_dense(dtype, from, count);
  }
  for (int row = 0; row < x->rows; ++row) {
    real *at = x->sums + row * x->sums_pitch + col;
    vector sums = load(at);
    UNROLLED for (int step = 0; step < steps; ++step) sums =
        multiply_add(splat(x->a[row * x->a_pitch + step]), b[step], sums);
    store(at, sums);
  }
}

INLINE void add_streams(covey_dtype dtype, int steps, streams x) {
  int col = 0;
  for (; col + LANES <= x.cols; col += LANES) add_to_columns(dtype, steps, &x, col, LANES);
  if (col < x.cols) add_to_columns(dtype, steps, &x, col, x.cols - col);
}

static void multiply_by_streams(const covey_cpu_slab *slab, covey_cpu_scratch *scratch) {
  const covey_cpu_matrix a = packed_a(slab, scratch), b = slab->b, out = slab->out;
  streams x = {.sums = (real *)out.data,
               .a_pitch = a.row_stride,
               .b_bytes = b.row_stride * size_of(b.dtype),
               .sums_pitch = out.row_stride,
               .rows = slab->rows,
               .cols = slab->cols};
  if (!slab->start.data) memset(out.data, 0, (size_t)(x.rows * x.sums_pitch) * sizeof(real));
  for (int k = 0; k < slab->depth;) {
    x.a = (const real *)a.data + k;
    x.b = address_of(&b, k, 0);
    if (k + STREAMS <= slab->depth) {
      WITH_CONSTANT(b.dtype, add_streams, STREAMS, x);
      k += STREAMS;
    } else {
      add_streams(b.dtype, 1, x);
      k += 1;
    }
  }
}

#endif
