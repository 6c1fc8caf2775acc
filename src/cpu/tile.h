/* A product's tiles, each of which one thread computes. */
#ifndef COVEY_CPU_TILE_H
#define COVEY_CPU_TILE_H

#include <stdatomic.h>

#include "cpu/kernels.h"
#include "gemm/call.h"

typedef enum covey_cpu_method {
  COVEY_CPU_BLOCKS,
  COVEY_CPU_PAIRS,
  COVEY_CPU_DOTS,
  COVEY_CPU_STREAMS,
  COVEY_CPU_OUTER
} covey_cpu_method;

/* A product whose parts of K go to different workers. It has the same parts, added in the same
 * order, as it has on one worker. So whether it is split may depend on the threads and on the rest
 * of the call, and no bit changes. */
typedef struct covey_cpu_split {
  int64_t index;            /* Of the problem. */
  _Atomic int64_t finished; /* Pairs of a tile and a part. */
  struct covey_cpu_split *next;
  double partial_sums[]; /* [parts][m][n], in the kernels' dtype. */
} covey_cpu_split;

/* A problem that has an output, turned round if that suits the kernels, and cut into tiles. What
 * is not read is absent. */
typedef struct covey_cpu_product {
  int64_t m, n, k;
  covey_cpu_matrix a, b, c, bias, d;
  double alpha, beta;
  covey_cpu_method method;
  const covey_cpu_pair_kernel *pairs; /* Null if the dtype has none. */
  bool writes_from_registers;         /* Otherwise the sums reach D through scratch. */
  int slab_depth, slabs_in_carry;
  int64_t parts, part_depth; /* Of K. Each part is summed on its own. */
  int tile_rows, tile_cols;
  int64_t tiles_down, tiles;
  covey_cpu_split *split;      /* Null if each tile's worker takes all the parts. */
  covey_cpu_factors quantized; /* Where one has data, `a` or `b` is absent. */
} covey_cpu_product;

typedef struct covey_cpu_tile {
  const covey_cpu_product *product;
  int64_t row, col;
  int rows, cols;
  int64_t part; /* The one to take if the product is split, and otherwise 0. */
} covey_cpu_tile;

/* Sets the sizes and operands of a product whose `quantized` is set. */
void covey_cpu_orient(const covey_gemm_problem *problem, covey_dtypes dtypes,
                      covey_cpu_product *product);

/* Sets the rest. `jobs_wanted` and `split` change the tiles, but no bit of the result. */
void covey_cpu_cut_product(covey_cpu_product *product, covey_dtypes dtypes,
                           const covey_cpu_pair_kernel *pairs, int64_t jobs_wanted,
                           covey_cpu_split *split);

/* What a split of an oriented product holds, or 0 if its K has only one part. */
size_t covey_cpu_partial_bytes(covey_cpu_product *product, covey_dtypes dtypes,
                               const covey_cpu_pair_kernel *pairs);

static inline bool covey_cpu_is_quantized(const covey_cpu_product *product) {
  return __builtin_expect(product->quantized.b.stack.data != NULL, false);
}

static inline bool covey_cpu_has_quantized_a(const covey_cpu_product *product) {
  return __builtin_expect(product->quantized.a_transposed.stack.data != NULL, false);
}

static inline bool covey_cpu_takes_blocks(const covey_cpu_product *product) {
  return product->method == COVEY_CPU_BLOCKS || product->method == COVEY_CPU_PAIRS;
}

/* A job is a tile, or in a split product, one part of a tile. */
static inline int64_t covey_cpu_jobs_of(const covey_cpu_product *product) {
  return product->split ? product->tiles * product->parts : product->tiles;
}

covey_cpu_tile covey_cpu_tile_at(const covey_cpu_product *product, int64_t job);

/* Does one job, and prefetches for the next unless that is null. The last job of a split product to
 * end writes all of its D. */
void covey_cpu_compute_tile(const covey_cpu_kernels *kernels, const covey_cpu_tile *tile,
                            const covey_cpu_tile *next, covey_cpu_scratch *scratch);

#endif
