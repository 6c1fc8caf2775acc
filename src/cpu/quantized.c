#include "cpu/quantized.h"

static covey_scale_grid transposed_grid(covey_scale_grid grid) {
  return (covey_scale_grid){grid.data, grid.group_bytes, grid.col_bytes, grid.row_bytes,
                            grid.cols, grid.rows,        grid.type};
}

static covey_quantized transposed_stack(const covey_quantized *x) {
  return (covey_quantized){.data = x->data,
                           .group_bytes = x->group_bytes,
                           .row_bytes = x->col_bytes,
                           .col_bytes = x->row_bytes,
                           .element = x->element,
                           .pairs_rows = x->pairs_cols,
                           .pairs_cols = x->pairs_rows,
                           .scales = transposed_grid(x->scales),
                           .global_scales = transposed_grid(x->global_scales)};
}

covey_cpu_quantized covey_cpu_transposed_a(covey_cpu_quantized a) {
  return (covey_cpu_quantized){transposed_stack(&a.stack), a.group, a.col, a.row, false};
}

/* A block that covers all that is read is as good as the whole side, whatever its length. */
static void widen_lone_block(covey_scale_grid *grid, int64_t end_row) {
  if (grid->rows.length >= end_row) grid->rows = covey_block_side_of(0);
}

void covey_cpu_orient_quantized(covey_cpu_quantized *b, int64_t k, int64_t n) {
  if (!covey_has_runs_down(&b->stack, 1) && covey_has_runs_across(&b->stack, 1))
    *b = (covey_cpu_quantized){transposed_stack(&b->stack), b->group, b->col, b->row, true};
  const int64_t end_row = b->row + (b->is_transposed ? n : k);
  widen_lone_block(&b->stack.scales, end_row);
  widen_lone_block(&b->stack.global_scales, end_row);
}

void covey_cpu_orient_a(covey_cpu_quantized *a_transposed, int64_t k, int64_t m) {
  if (m > COVEY_CPU_THIN_ROWS) {
    covey_cpu_orient_quantized(a_transposed, k, m);
  } else {
    widen_lone_block(&a_transposed->stack.scales, a_transposed->row + k);
  }
}
