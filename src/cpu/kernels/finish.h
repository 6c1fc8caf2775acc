/* What becomes of sums in scratch: the epilogue that a block cannot apply, and the carry. */
#ifndef COVEY_CPU_KERNELS_FINISH_H
#define COVEY_CPU_KERNELS_FINISH_H

#include "cpu/kernels/convert.h"

INLINE void finish_lanes(const covey_cpu_epilogue *e, real alpha, int row, int col, int count) {
  vector total = splat(0);
  if (e->sums.data && (alpha != 0 || !e->alphas)) {
    const real *sums = (const real *)e->sums.data + row * e->sums.row_stride + col;
    total = read_dense(REAL_DTYPE, (const char *)sums, count) * alpha;
  }
  if (e->c.data)
    total = multiply_add(splat((real)e->beta), read_row(&e->c, row, col, count), total);
  if (e->bias.data) total += read_row(&e->bias, row, col, count);
  write_row(&e->d, row, col, total, count);
}

/* With no addend and a dense D, whose dtype is a constant. */
INLINE void finish_plain_row(covey_dtype dtype, const real *sums, real alpha, char *to, int cols) {
  int col = 0;
  for (; col + LANES <= cols; col += LANES)
    write_dense(dtype, to + col * size_of(dtype), load(sums + col) * alpha, LANES);
  if (col < cols)
    write_dense(dtype, to + col * size_of(dtype), load_first(sums + col, cols - col) * alpha,
                cols - col);
}

static void finish(const covey_cpu_epilogue *epilogue) {
  const covey_cpu_epilogue e = *epilogue; /* A copy, which the stores cannot change. */
  const bool is_plain =
      e.cols > 0 && e.sums.data && !e.c.data && !e.bias.data && e.d.col_stride == 1;
  for (int row = 0; row < e.rows; ++row) {
    const real alpha = (real)(e.alphas ? e.alphas[row] : e.alpha);
    if (is_plain && alpha != 0) {
      const real *sums = (const real *)e.sums.data + row * e.sums.row_stride;
      WITH_CONSTANT(e.d.dtype, finish_plain_row, sums, alpha, address_of(&e.d, row, 0), e.cols);
      continue;
    }
    int col = 0;
    for (; col + LANES <= e.cols; col += LANES) finish_lanes(&e, alpha, row, col, LANES);
    if (col < e.cols) finish_lanes(&e, alpha, row, col, e.cols - col);
  }
}

/* The upper level of a long sum; see long_sum.h. Rows in scratch are padded to whole vectors. */
static void carry(void *totals, double factor, void *sums, int count) {
  for (int at = 0; at < count; at += LANES) {
    const vector old = load((real *)totals + at) * (real)factor, more = load((real *)sums + at);
    const vector total = old + more, taken = total - old;
    const vector lost = (old - (total - taken)) + (more - taken);
    store((real *)totals + at, total);
    /* Beside an infinite total, what was lost comes out as NaN. */
    store((real *)sums + at, choose((words)(lost * 0 == 0), lost, splat(0)));
  }
}

#endif
