#include "cpu/tile.h"

static int depth_from(const covey_cpu_product *p, int64_t k) {
  return (int)covey_min(p->slab_depth, p->k - k);
}

/* B is wanted first and fastest: the first block of each panel reads all of it. */
static void expect_slab(covey_cpu_ahead *ahead, const covey_cpu_tile *tile, int64_t k) {
  const covey_cpu_product *p = tile->product;
  if (p->k == 0 || p->method != COVEY_CPU_BLOCKS) return;
  const int depth = depth_from(p, k);
  if (k + depth == p->k)
    covey_cpu_expect(ahead, covey_cpu_from(p->d, tile->row, tile->col), tile->rows, tile->cols);
  covey_cpu_expect(ahead, covey_cpu_from(p->a, tile->row, k), tile->rows, depth);
  covey_cpu_expect(ahead, covey_cpu_from(p->b, k, tile->col), depth, tile->cols);
}

static bool suits_blocks(const covey_cpu_matrix *x, covey_dtype dtype) {
  return !x->data || (x->dtype == dtype && x->col_stride == 1);
}

static bool finishes_in_registers(const covey_cpu_product *p, covey_dtype dtype) {
  return p->k > 0 && p->method == COVEY_CPU_BLOCKS && !(p->c.data && p->bias.data) &&
         suits_blocks(&p->d, dtype) && suits_blocks(&p->c, dtype) && suits_blocks(&p->bias, dtype);
}

void covey_cpu_compute_tile(const covey_cpu_kernels *kernels, const covey_cpu_tile *tile,
                            const covey_cpu_tile *next, covey_cpu_scratch *scratch) {
  const covey_cpu_product *p = tile->product;
  const int64_t row = tile->row, col = tile->col;
  const bool in_registers = finishes_in_registers(p, kernels->dtype);
  const covey_cpu_matrix absent = {0},
                         sums = covey_cpu_padded(scratch->sums, kernels->dtype, tile->cols);
  for (int64_t k = 0; k < p->k; k += p->slab_depth) {
    const bool is_last = k + p->slab_depth >= p->k, writes_d = is_last && in_registers;
    const covey_cpu_slab slab = {
        .rows = tile->rows,
        .cols = tile->cols,
        .depth = depth_from(p, k),
        .a = covey_cpu_from(p->a, row, k),
        .b = covey_cpu_from(p->b, k, col),
        .start = k > 0 ? sums : absent,
        .addend = writes_d ? covey_cpu_from(p->c.data ? p->c : p->bias, row, col) : absent,
        .out = writes_d ? covey_cpu_from(p->d, row, col) : sums,
        .alpha = writes_d ? p->alpha : 1,
        .factor = p->c.data ? p->beta : 1};
    if (p->method == COVEY_CPU_DOTS) kernels->multiply_by_dots(&slab, scratch);
    if (p->method == COVEY_CPU_STREAMS) kernels->multiply_by_streams(&slab, scratch);
    if (p->method != COVEY_CPU_BLOCKS) continue;
    covey_cpu_ahead ahead;
    covey_cpu_expect_nothing(&ahead);
    if (!is_last) expect_slab(&ahead, tile, k + p->slab_depth);
    if (is_last && next) expect_slab(&ahead, next, 0);
    kernels->multiply(&slab, &ahead, scratch);
  }
  if (in_registers) return;
  kernels->finish(&(covey_cpu_epilogue){.rows = tile->rows,
                                        .cols = tile->cols,
                                        .sums = p->k > 0 ? sums : absent,
                                        .c = covey_cpu_from(p->c, row, col),
                                        .bias = covey_cpu_from(p->bias, row, col),
                                        .d = covey_cpu_from(p->d, row, col),
                                        .alpha = p->alpha,
                                        .beta = p->beta});
}
