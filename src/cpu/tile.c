#include "cpu/tile.h"

#include "cpu/decoded_slab.h"
#include "cpu/long_sum.h"

static int64_t end_of_part(const covey_cpu_product *p, int64_t part) {
  return covey_min((part + 1) * p->part_depth, p->k);
}

/* B is wanted first and fastest: the first block of each panel reads all of it. */
static void expect_slab(covey_cpu_ahead *ahead, const covey_cpu_tile *tile, int64_t k) {
  const covey_cpu_product *p = tile->product;
  if (p->k == 0 || !covey_cpu_takes_blocks(p)) return;
  const int64_t depth = covey_min(p->slab_depth, p->k - k);
  if (k + depth == p->k && !p->split)
    covey_cpu_expect(ahead, covey_cpu_from(p->d, tile->row, tile->col), tile->rows, tile->cols);
  if (covey_cpu_has_quantized_a(p)) {
    const covey_cpu_quantized a = covey_cpu_quantized_from(p->quantized.a_transposed, k, tile->row);
    covey_cpu_expect_quantized(ahead, &a, (int)depth, tile->rows);
  } else {
    covey_cpu_expect(ahead, covey_cpu_from(p->a, tile->row, k), tile->rows, depth);
  }
  if (covey_cpu_is_quantized(p)) {
    const covey_cpu_quantized b = covey_cpu_quantized_from(p->quantized.b, k, tile->col);
    covey_cpu_expect_quantized(ahead, &b, (int)depth, tile->cols);
  } else {
    covey_cpu_expect(ahead, covey_cpu_from(p->b, k, tile->col), depth, tile->cols);
  }
}

static covey_cpu_thin_multiply *thin_kernel_for(const covey_cpu_kernels *kernels,
                                                const covey_cpu_product *p) {
  const covey_cpu_pair_kernel *pairs = p->pairs;
  if (p->method == COVEY_CPU_OUTER) return pairs ? pairs->multiply_outer : kernels->multiply_outer;
  /* One or two rows only wait for memory, which serves the plain kernels' steadier pace better. */
  const bool in_pairs =
      p->m > 2 && pairs && pairs->multiply_by_dots && p->k >= COVEY_CPU_LEAST_PAIRED;
  if (p->method == COVEY_CPU_DOTS)
    return in_pairs ? pairs->multiply_by_dots : kernels->multiply_by_dots;
  return in_pairs ? pairs->multiply_by_streams : kernels->multiply_by_streams;
}

static covey_cpu_long_sums sums_for(const covey_cpu_kernels *kernels, const covey_cpu_tile *tile,
                                    covey_cpu_scratch *scratch) {
  const covey_cpu_matrix running = covey_cpu_padded(scratch->sums, kernels->dtype, tile->cols);
  return (covey_cpu_long_sums){{running, tile->rows, tile->cols}, scratch->totals, false};
}

/* Returns the sums over the tile's part of K, unless they go from the registers into D. */
static covey_cpu_matrix sum_part(const covey_cpu_kernels *kernels, const covey_cpu_tile *tile,
                                 const covey_cpu_tile *next, covey_cpu_scratch *scratch) {
  const covey_cpu_product *p = tile->product;
  const int64_t row = tile->row, col = tile->col;
  const int64_t first = tile->part * p->part_depth, end = end_of_part(p, tile->part);
  const covey_cpu_matrix absent = {0};
  covey_cpu_long_sums sums = sums_for(kernels, tile, scratch);
  int slabs = 0;
  for (int64_t k = first; k < end; k += p->slab_depth, ++slabs) {
    if (slabs == p->slabs_in_carry) {
      covey_cpu_carry(kernels, &sums, NULL);
      slabs = 0;
    }
    const bool is_last = k + p->slab_depth >= end, writes_d = is_last && p->writes_from_registers;
    covey_cpu_slab slab = {.rows = tile->rows,
                           .cols = tile->cols,
                           .depth = (int)covey_min(p->slab_depth, end - k),
                           .a = covey_cpu_from(p->a, row, k),
                           .b = covey_cpu_from(p->b, k, col),
                           .start = k > first ? sums.running.matrix : absent,
                           .addend = writes_d ? covey_cpu_from(p->c.data ? p->c : p->bias, row, col)
                                              : absent,
                           .out = writes_d ? covey_cpu_from(p->d, row, col) : sums.running.matrix,
                           .alpha = writes_d ? p->alpha : 1,
                           .factor = p->c.data ? p->beta : 1};
    if (covey_cpu_has_quantized_a(p)) {
      const covey_cpu_quantized a = covey_cpu_quantized_from(p->quantized.a_transposed, k, row);
      slab.a = covey_cpu_decode_a(kernels, &a, &slab, scratch);
    }
    if (covey_cpu_is_quantized(p)) {
      const covey_cpu_quantized b = covey_cpu_quantized_from(p->quantized.b, k, col);
      if (p->method == COVEY_CPU_DOTS) {
        kernels->multiply_by_quantized_dots(&slab, &b, scratch);
        continue;
      }
      slab.b = covey_cpu_decode_b(kernels, &b, &slab, scratch);
    }
    if (!covey_cpu_takes_blocks(p)) {
      thin_kernel_for(kernels, p)(&slab, scratch);
      continue;
    }
    covey_cpu_ahead ahead;
    covey_cpu_expect_nothing(&ahead);
    if (!is_last) expect_slab(&ahead, tile, k + p->slab_depth);
    if (is_last && next) expect_slab(&ahead, next, next->part * next->product->part_depth);
    (p->method == COVEY_CPU_PAIRS ? p->pairs->multiply : kernels->multiply)(&slab, &ahead, scratch);
  }
  return first < end ? covey_cpu_settle(kernels, &sums).matrix : absent;
}

static void write_d(const covey_cpu_kernels *kernels, const covey_cpu_tile *tile,
                    covey_cpu_matrix sums) {
  const covey_cpu_product *p = tile->product;
  kernels->finish(&(covey_cpu_epilogue){.rows = tile->rows,
                                        .cols = tile->cols,
                                        .sums = sums,
                                        .c = covey_cpu_from(p->c, tile->row, tile->col),
                                        .bias = covey_cpu_from(p->bias, tile->row, tile->col),
                                        .d = covey_cpu_from(p->d, tile->row, tile->col),
                                        .alpha = p->alpha,
                                        .beta = p->beta});
}

/* Where one part's sums wait for the others. */
static covey_cpu_matrix partial_sums_of(const covey_cpu_tile *tile, int64_t part, covey_dtype dtype,
                                        covey_cpu_scratch *scratch) {
  const covey_cpu_product *p = tile->product;
  char *memory = (char *)(p->split ? p->split->partial_sums : scratch->partial_sums);
  const int64_t first = (part * p->m + tile->row) * p->n + tile->col;
  return (covey_cpu_matrix){memory + first * covey_dtype_size(dtype), p->n, 1, dtype};
}

static void keep_part(const covey_cpu_kernels *kernels, const covey_cpu_tile *tile,
                      const covey_cpu_tile *next, covey_cpu_scratch *scratch) {
  kernels->finish(
      &(covey_cpu_epilogue){.rows = tile->rows,
                            .cols = tile->cols,
                            .sums = sum_part(kernels, tile, next, scratch),
                            .d = partial_sums_of(tile, tile->part, kernels->dtype, scratch),
                            .alpha = 1});
}

static void add_up_parts(const covey_cpu_kernels *kernels, const covey_cpu_tile *tile,
                         covey_cpu_scratch *scratch) {
  covey_cpu_long_sums sums = sums_for(kernels, tile, scratch);
  covey_cpu_clear(&sums.running);
  for (int64_t part = 0; part < tile->product->parts; ++part) {
    if (part > 0) covey_cpu_carry(kernels, &sums, NULL);
    kernels->finish(
        &(covey_cpu_epilogue){.rows = tile->rows,
                              .cols = tile->cols,
                              .sums = sums.running.matrix,
                              .bias = partial_sums_of(tile, part, kernels->dtype, scratch),
                              .d = sums.running.matrix,
                              .alpha = 1});
  }
  write_d(kernels, tile, covey_cpu_settle(kernels, &sums).matrix);
}

static void take_all_parts(const covey_cpu_kernels *kernels, covey_cpu_tile tile,
                           const covey_cpu_tile *next, covey_cpu_scratch *scratch) {
  for (; tile.part < tile.product->parts; ++tile.part) {
    covey_cpu_tile later = tile;
    keep_part(kernels, &tile, ++later.part < tile.product->parts ? &later : next, scratch);
  }
  add_up_parts(kernels, &tile, scratch);
}

/* No worker waits for another, which a lender of threads may not even have started. */
static void take_one_part(const covey_cpu_kernels *kernels, const covey_cpu_tile *tile,
                          const covey_cpu_tile *next, covey_cpu_scratch *scratch) {
  const covey_cpu_product *p = tile->product;
  keep_part(kernels, tile, next, scratch);
  if (++p->split->finished < covey_cpu_jobs_of(p)) return;
  for (int64_t index = 0; index < p->tiles; ++index) {
    const covey_cpu_tile each = covey_cpu_tile_at(p, index);
    add_up_parts(kernels, &each, scratch);
  }
}

void covey_cpu_compute_tile(const covey_cpu_kernels *kernels, const covey_cpu_tile *tile,
                            const covey_cpu_tile *next, covey_cpu_scratch *scratch) {
  const covey_cpu_product *p = tile->product;
  if (p->split) {
    take_one_part(kernels, tile, next, scratch);
  } else if (p->parts > 1) {
    take_all_parts(kernels, *tile, next, scratch);
  } else {
    const covey_cpu_matrix sums = sum_part(kernels, tile, next, scratch);
    if (!p->writes_from_registers) write_d(kernels, tile, sums);
  }
}
