#include "cpu/tile.h"

#include "cpu/element.h"

/* total + factor * value, in the precision that the sums have. */
static double add_scaled(const covey_gemm_call *call, double total, double factor, double value) {
  if (call->dtypes.in == COVEY_F64) return total + factor * value;
  return (float)total + (float)factor * (float)value;
}

static double load(covey_input matrix, int64_t row, int64_t col, covey_dtype dtype) {
  return covey_load_element(matrix.data, row * matrix.row_stride + col * matrix.col_stride, dtype);
}

static void finish_element(const covey_gemm_call *call, const covey_gemm_problem *p, int64_t row,
                           int64_t col, double sum) {
  const covey_dtype out_dtype = call->dtypes.out;
  double total = covey_has_product(p) ? add_scaled(call, 0, p->alpha, sum) : 0;
  if (p->beta != 0) total = add_scaled(call, total, p->beta, load(p->c, row, col, out_dtype));
  if (p->bias.data) total = add_scaled(call, total, 1, load(p->bias, row, col, call->dtypes.bias));
  covey_store_element(p->d.data, row * p->d.row_stride + col * p->d.col_stride, out_dtype, total);
}

void covey_cpu_tile_product(const covey_gemm_call *call, const covey_gemm_problem *problem,
                            int64_t row, int64_t col, covey_cpu_scratch *scratch) {
  const covey_dtype dtype = call->dtypes.in;
  const covey_cpu_sums sums =
      covey_cpu_zero_sums(scratch->tile, dtype, (int)covey_min(COVEY_CPU_TILE, problem->m - row),
                          (int)covey_min(COVEY_CPU_TILE, problem->n - col));
  if (covey_has_product(problem)) {
    const covey_input a = problem->a, b = problem->b;
    const covey_cpu_operand rows = {a.data, dtype, row * a.row_stride, a.row_stride, a.col_stride};
    const covey_cpu_operand cols = {b.data, dtype, col * b.col_stride, b.col_stride, b.row_stride};
    covey_cpu_multiply(&rows, &cols, problem->k, &sums, scratch);
  }
  for (int i = 0; i < sums.rows; ++i) {
    for (int j = 0; j < sums.cols; ++j)
      finish_element(call, problem, row + i, col + j, covey_cpu_sum_at(&sums, i, j));
  }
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
