/* A few rows times a wide or long B with dense rows. It reads several of those from end to end,
 * which memory serves much faster than a panel's short pieces. */
#ifndef COVEY_CPU_KERNELS_STREAMS_H
#define COVEY_CPU_KERNELS_STREAMS_H

#include <stdlib.h>

#include "cpu/kernels/operands.h"
#include "cpu/kernels/pack.h"

enum { NARROW_PITCH = 512 }; /* Rows of B that are no more bytes apart make one stream. */

enum { STREAM_ROWS = MOST_SUMS < 16 ? 4 : COVEY_CPU_THIN_ROWS, STREAM_VECTORS = 4 };

typedef struct streams {
  const real *a;
  const char *b;
  real *sums;
  int64_t a_pitch, a_step, b_bytes, sums_pitch;
  uintptr_t lead;
  int cols, depth, run;
} streams;

typedef struct run_shape {
  covey_dtype dtype;
  int rows, vectors;
} run_shape;

/* One word of each row of A, and the `terms` rows of B that it stands for. */
INLINE void add_to_runs(run_shape shape, const streams *x, const real *a, const char *from,
                        int terms, int count, vector runs[STREAM_ROWS][STREAM_VECTORS]) {
  vector b[STREAM_VECTORS];
  UNROLLED for (int at = 0; at < shape.vectors; ++at) {
    const int64_t skipped = at * LANES * size_of(shape.dtype);
    const uintptr_t wanted = (uintptr_t)(from + skipped) + x->lead;
    if (skipped % COVEY_CPU_LINE == 0) {
      __builtin_prefetch((const char *)wanted, 0, 2);
      if (terms == 2) __builtin_prefetch((const char *)(wanted + (uintptr_t)x->b_bytes), 0, 2);
    }
    b[at] = read_rows(shape.dtype, from + skipped, x->b_bytes, terms,
                      at == shape.vectors - 1 ? count : LANES);
    b[at] = held(b[at]);
  }
  UNROLLED for (int row = 0; row < shape.rows; ++row) {
    UNROLLED for (int at = 0; at < shape.vectors; ++at) runs[row][at] =
        add_terms(splat_word(a + row * x->a_pitch), b[at], runs[row][at]);
  }
}

/* One run, for some vectors' width of B. `count` is of the last one's lanes. */
INLINE void add_to_columns(run_shape shape, const streams *x, int run, int col, int count) {
  vector runs[STREAM_ROWS][STREAM_VECTORS];
  UNROLLED for (int row = 0; row < shape.rows; ++row) {
    UNROLLED for (int at = 0; at < shape.vectors; ++at) runs[row][at] = splat(0);
  }
  const char *b = x->b + col * size_of(shape.dtype);
  const int steps = run / TERMS_IN_WORD;
  const int64_t step_bytes = TERMS_IN_WORD * x->b_bytes;
  for (int step = 0; step < steps; ++step)
    add_to_runs(shape, x, x->a + step * x->a_step, b + step * step_bytes, TERMS_IN_WORD, count,
                runs);
  if (run % TERMS_IN_WORD)
    add_to_runs(shape, x, x->a + steps * x->a_step, b + steps * step_bytes, 1, count, runs);
  UNROLLED for (int row = 0; row < shape.rows; ++row) {
    real *sums = x->sums + row * x->sums_pitch + col;
    UNROLLED for (int at = 0; at < shape.vectors; ++at)
        store(sums + at * LANES, load(sums + at * LANES) + runs[row][at]);
  }
}

INLINE void add_streams(covey_dtype dtype, int rows, streams x) {
  const int widest = (rows + 1) * STREAM_VECTORS <= MOST_SUMS ? STREAM_VECTORS : 2;
  for (int left = x.depth; left > 0; left -= x.run) {
    const int run = (int)covey_min(x.run, left);
    int col = 0;
    for (; col + widest * LANES <= x.cols; col += widest * LANES)
      add_to_columns((run_shape){dtype, rows, widest}, &x, run, col, LANES);
    for (; col + LANES < x.cols; col += 2 * LANES)
      add_to_columns((run_shape){dtype, rows, 2}, &x, run, col, lanes_within(x.cols - col - LANES));
    if (col < x.cols) add_to_columns((run_shape){dtype, rows, 1}, &x, run, col, x.cols - col);
    if (left == run) break;
    x.a += run / TERMS_IN_WORD * x.a_step;
    x.b += run * x.b_bytes;
  }
}

/* One function for each height, so that each gets the registers to itself. */
#define DEFINE_STREAMS(rows)                                                                       \
  static void streams_##rows(covey_dtype dtype, const streams *x) {                                \
    (void)dtype;                                                                                   \
    if ((rows) <= STREAM_ROWS) WITH_OPERAND_DTYPE(dtype, add_streams, rows, *x);                   \
  }
/* clang-format off */
DEFINE_STREAMS(1) DEFINE_STREAMS(2) DEFINE_STREAMS(3) DEFINE_STREAMS(4)
DEFINE_STREAMS(5) DEFINE_STREAMS(6) DEFINE_STREAMS(7) DEFINE_STREAMS(8)
static void (*const stream_kernels[COVEY_CPU_THIN_ROWS])(covey_dtype, const streams *) = {
    streams_1, streams_2, streams_3, streams_4, streams_5, streams_6, streams_7, streams_8};
/* clang-format on */

/* Beside a narrow B, packing A would take as long as multiplying by it. */
static covey_cpu_matrix a_for_streams(const covey_cpu_slab *slab, covey_cpu_scratch *scratch) {
  const covey_cpu_matrix a = slab->a;
  if (a.dtype == REAL_DTYPE && slab->cols <= LANES) return a;
  if (TERMS_IN_WORD > 1 || a.row_stride != 1 || a.col_stride != slab->rows)
    return packed_a(slab, scratch);
  /* Its columns lie end to end, and are converted as one line. */
  pack(&(covey_cpu_matrix){a.data, 0, 1, a.dtype}, 1, slab->rows * slab->depth, (real *)scratch->a,
       0);
  return (covey_cpu_matrix){(char *)scratch->a, 1, slab->rows, REAL_DTYPE};
}

/* Rows of B that are read together, and summed as one run. Prefetchers follow only a few, but each
 * run passes over the sums. The slab's columns must not count, since they depend on the threads. */
INLINE int run_for(int rows, int64_t b_bytes) {
  if (llabs(b_bytes) <= NARROW_PITCH) return 32;
  return rows > COVEY_CPU_THIN_ROWS / 2 ? 16 : 8;
}

static void add_rows(const covey_cpu_slab *slab, const covey_cpu_matrix *a, int first, int end,
                     int cols) {
  if (first == end) return;
  const int64_t size = size_of(slab->b.dtype);
  streams x = {.b = address_of(&slab->b, first, 0),
               .a_pitch = a->row_stride,
               .a_step = a->col_stride,
               .b_bytes = slab->b.row_stride * size,
               .sums_pitch = slab->out.row_stride,
               .cols = cols,
               .depth = end - first};
  x.run = run_for(slab->rows, x.b_bytes);
  x.lead =
      (uintptr_t)x.b_bytes * ((size_t)x.run + COVEY_CPU_LEAST_LEAD / (size_t)(slab->cols * size));
  for (int row = 0; row < slab->rows; row += STREAM_ROWS) {
    x.a = (const real *)address_of(a, row, first / TERMS_IN_WORD);
    x.sums = (real *)address_of(&slab->out, row, 0);
    stream_kernels[covey_min(STREAM_ROWS, slab->rows - row) - 1](slab->b.dtype, &x);
  }
}

static void multiply_by_streams(const covey_cpu_slab *slab, covey_cpu_scratch *scratch) {
  const covey_cpu_matrix a = a_for_streams(slab, scratch), out = slab->out;
  if (!slab->start.data) memset(out.data, 0, (size_t)(slab->rows * out.row_stride) * sizeof(real));

  /* A whole vector is read faster than part of one. Where B's rows lie end to end, all but the last
   * few may read on into the next, since those lanes land in the padding of the sums. */
  const int widened = (slab->cols + LANES - 1) / LANES * LANES;
  const int followed = slab->depth - (widened - 1) / slab->cols;
  const int run = run_for(slab->rows, slab->b.row_stride * size_of(slab->b.dtype));
  const int quick = slab->b.row_stride == slab->cols && followed > 0 ? followed / run * run : 0;
  add_rows(slab, &a, 0, quick, widened);
  add_rows(slab, &a, quick, slab->depth, slab->cols);
}

#endif
