/* The loop nest: pack slices of A and B into strips, multiply strip by strip, then finish D. */
#include "cpu/tile.h"

#include <stdlib.h>

#include "base/dtype.h"
#include "base/error.h"
#include "cpu/block_kernel.h"
#include "cpu/element.h"

typedef struct tile {
  const covey_gemm_call *call;
  const covey_gemm_problem *problem;
  const covey_block_kernel *kernel;
  int64_t row, col;
  int rows, cols;
  int row_strips, col_strips;
} tile;

/* Converts source[first.., k..] (length by depth) into strips laid out [depth][width]. The last
 * strip is filled up with zeros. */
static void pack(const tile *t, covey_input source, int64_t first, int length, int64_t k, int depth,
                 int width, void *strips) {
  int64_t to = 0;
  for (int strip = 0; strip < length; strip += width) {
    for (int step = 0; step < depth; ++step) {
      for (int at = strip; at < strip + width; ++at) {
        double value = 0;
        if (at < length) {
          const int64_t from = (first + at) * source.row_stride + (k + step) * source.col_stride;
          value = covey_load_element(source.data, from, t->call->dtypes.in);
        }
        covey_store_element(strips, to++, t->kernel->dtype, value);
      }
    }
  }
}

static void accumulate(const tile *t, covey_cpu_scratch *scratch) {
  const covey_gemm_problem *p = t->problem;
  const covey_block_kernel *kernel = t->kernel;
  const covey_input b_transposed = {p->b.data, p->b.col_stride, p->b.row_stride};
  const int64_t size = covey_dtype_size(kernel->dtype);
  for (int64_t k = 0; k < p->k; k += COVEY_CPU_DEPTH) {
    const int depth = (int)covey_min(COVEY_CPU_DEPTH, p->k - k);
    pack(t, p->a, t->row, t->rows, k, depth, kernel->rows, scratch->a);
    pack(t, b_transposed, t->col, t->cols, k, depth, kernel->cols, scratch->b);
    char *sums = (char *)scratch->sums;
    for (int i = 0; i < t->row_strips; ++i) {
      for (int j = 0; j < t->col_strips; ++j) {
        kernel->accumulate(depth, (char *)scratch->a + size * i * kernel->rows * depth,
                           (char *)scratch->b + size * j * kernel->cols * depth, sums);
        sums += size * kernel->rows * kernel->cols;
      }
    }
  }
}

/* total + factor * value, in the precision that the sums have. */
static double add_scaled(const tile *t, double total, double factor, double value) {
  if (t->kernel->dtype == COVEY_F64) return total + factor * value;
  return (float)total + (float)factor * (float)value;
}

static double load(covey_input matrix, int64_t row, int64_t col, covey_dtype dtype) {
  return covey_load_element(matrix.data, row * matrix.row_stride + col * matrix.col_stride, dtype);
}

static void finish_element(const tile *t, int64_t row, int64_t col, double sum) {
  const covey_gemm_problem *p = t->problem;
  const covey_dtype out_dtype = t->call->dtypes.out;
  double total = covey_has_product(p) ? add_scaled(t, 0, p->alpha, sum) : 0;
  if (p->beta != 0) total = add_scaled(t, total, p->beta, load(p->c, row, col, out_dtype));
  if (p->bias.data) total = add_scaled(t, total, 1, load(p->bias, row, col, t->call->dtypes.bias));
  covey_store_element(p->d.data, row * p->d.row_stride + col * p->d.col_stride, out_dtype, total);
}

static void finish(const tile *t, const covey_cpu_scratch *scratch) {
  const covey_block_kernel *kernel = t->kernel;
  int64_t at = 0;
  for (int top = 0; top < t->rows; top += kernel->rows) {
    for (int left = 0; left < t->cols; left += kernel->cols) {
      for (int i = top; i < top + kernel->rows; ++i) {
        for (int j = left; j < left + kernel->cols; ++j, ++at) {
          if (i >= t->rows || j >= t->cols) continue;
          finish_element(t, t->row + i, t->col + j,
                         covey_load_element(scratch->sums, at, kernel->dtype));
        }
      }
    }
  }
}

void covey_cpu_tile_product(const covey_gemm_call *call, const covey_gemm_problem *problem,
                            int64_t row, int64_t col, covey_cpu_scratch *scratch) {
  tile t = {.call = call, .problem = problem, .row = row, .col = col};
  t.kernel = call->dtypes.in == COVEY_F64 ? &covey_portable_f64 : &covey_portable_f32;
  t.rows = (int)covey_min(COVEY_CPU_TILE, problem->m - row);
  t.cols = (int)covey_min(COVEY_CPU_TILE, problem->n - col);
  t.row_strips = (int)covey_ceil_div(t.rows, t.kernel->rows);
  t.col_strips = (int)covey_ceil_div(t.cols, t.kernel->cols);
  const int sums = t.row_strips * t.kernel->rows * t.col_strips * t.kernel->cols;
  memset(scratch->sums, 0, (size_t)sums * (size_t)covey_dtype_size(t.kernel->dtype));
  if (covey_has_product(problem)) accumulate(&t, scratch);
  finish(&t, scratch);
}

void covey_cpu_product(const covey_gemm_call *call, const covey_gemm_problem *problem,
                       covey_cpu_scratch *scratch) {
  if (!covey_has_output(problem)) return;
  for (int64_t row = 0; row < problem->m; row += COVEY_CPU_TILE) {
    for (int64_t col = 0; col < problem->n; col += COVEY_CPU_TILE) {
      covey_cpu_tile_product(call, problem, row, col, scratch);
    }
  }
}

covey_status covey_cpu_new_scratch(covey_cpu_scratch **scratch) {
  *scratch = malloc(sizeof **scratch);
  if (*scratch) return COVEY_OK;
  return COVEY_FAIL(COVEY_OUT_OF_MEMORY, "no memory for %zu bytes of scratch", sizeof **scratch);
}
