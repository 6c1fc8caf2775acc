/* A few rows times a wide or long B with dense rows. It reads several of those from end to end,
 * which memory serves much faster than a panel's short pieces. */
#ifndef COVEY_CPU_KERNELS_STREAMS_H
#define COVEY_CPU_KERNELS_STREAMS_H

#include "cpu/kernels/pack.h"

/* Rows of B that are read together, and summed as one run; the fewest bytes to prefetch ahead. */
enum { STREAMS = 8, LEAST_LEAD = 4096 };

typedef struct streams {
  const real *a;
  const char *b;
  real *sums;
  int64_t a_pitch, a_step, b_bytes, sums_pitch;
  uintptr_t lead;
  int rows, cols;
} streams;

INLINE void add_to_columns(covey_dtype dtype, int steps, const streams *x, int col, int count) {
  vector b[STREAMS];
  UNROLLED for (int step = 0; step < steps; ++step) {
    const char *from = x->b + step * x->b_bytes + col * size_of(dtype);
    __builtin_prefetch((const char *)((uintptr_t)from + x->lead), 0, 2);
    b[step] = read_dense(dtype, from, count);
  }
  for (int row = 0; row < x->rows; ++row) {
    real *at = x->sums + row * x->sums_pitch + col;
    vector run = splat(0);
    UNROLLED for (int step = 0; step < steps; ++step) run =
        multiply_add(splat(x->a[row * x->a_pitch + step * x->a_step]), b[step], run);
    store(at, load(at) + run);
  }
}

INLINE void add_streams(covey_dtype dtype, int steps, streams x, int first, int end) {
  const real *const a = x.a;
  const char *const b = x.b;
  for (int k = first; k < end; k += steps) {
    x.a = a + k * x.a_step;
    x.b = b + k * x.b_bytes;
    int col = 0;
    for (; col + LANES <= x.cols; col += LANES) add_to_columns(dtype, steps, &x, col, LANES);
    if (col < x.cols) add_to_columns(dtype, steps, &x, col, x.cols - col);
  }
}

static void add_runs(covey_dtype dtype, const streams *x, int first, int end) {
  (void)dtype;
  WITH_CONSTANT(dtype, add_streams, STREAMS, *x, first, end);
}

/* Beside a narrow B, packing A would take as long as multiplying by it. */
static covey_cpu_matrix a_for_streams(const covey_cpu_slab *slab, covey_cpu_scratch *scratch) {
  const covey_cpu_matrix a = slab->a;
  if (a.dtype == REAL_DTYPE && slab->cols <= LANES) return a;
  if (a.row_stride != 1 || a.col_stride != slab->rows) return packed_a(slab, scratch);
  /* Its columns lie end to end, and are converted as one line. */
  pack(&(covey_cpu_matrix){a.data, 0, 1, a.dtype}, 1, slab->rows * slab->depth, (real *)scratch->a,
       0);
  return (covey_cpu_matrix){(char *)scratch->a, 1, slab->rows, REAL_DTYPE};
}

static void multiply_by_streams(const covey_cpu_slab *slab, covey_cpu_scratch *scratch) {
  const covey_cpu_matrix a = a_for_streams(slab, scratch), b = slab->b, out = slab->out;
  streams x = {.a = (const real *)a.data,
               .b = b.data,
               .sums = (real *)out.data,
               .a_pitch = a.row_stride,
               .a_step = a.col_stride,
               .b_bytes = b.row_stride * size_of(b.dtype),
               .sums_pitch = out.row_stride,
               .rows = slab->rows,
               .cols = slab->cols};
  x.lead = (uintptr_t)x.b_bytes * (STREAMS + LEAST_LEAD / (size_t)(x.cols * size_of(b.dtype)));
  if (!slab->start.data) memset(out.data, 0, (size_t)(x.rows * x.sums_pitch) * sizeof(real));

  /* A whole vector is read faster than part of one. Where B's rows lie end to end, all but the last
   * few may read on into the next, since those lanes land in the padding of the sums. */
  const int whole = slab->depth / STREAMS * STREAMS;
  streams widened = x;
  widened.cols = (x.cols + LANES - 1) / LANES * LANES;
  const int followed = slab->depth - (widened.cols - 1) / x.cols;
  const int quick = b.row_stride == x.cols && followed > 0 ? followed / STREAMS * STREAMS : 0;
  add_runs(b.dtype, &widened, 0, quick);
  add_runs(b.dtype, &x, quick, whole);
  add_streams(b.dtype, 1, x, whole, slab->depth);
}

#endif
