/* A product's tiles, each of which one thread computes. */
#ifndef COVEY_CPU_TILE_H
#define COVEY_CPU_TILE_H

#include "base/gemm_call.h"
#include "cpu/kernels.h"

typedef enum covey_cpu_method {
  COVEY_CPU_BLOCKS,
  COVEY_CPU_DOTS,
  COVEY_CPU_STREAMS
} covey_cpu_method;

/* A problem that has an output, turned round if that suits the kernels, and cut into tiles. What
 * is not read is absent. */
typedef struct covey_cpu_product {
  int64_t m, n, k;
  covey_cpu_matrix a, b, c, bias, d;
  double alpha, beta;
  covey_cpu_method method;
  int tile_rows, tile_cols, slab_depth;
  int64_t tiles_down, tiles;
} covey_cpu_product;

typedef struct covey_cpu_tile {
  const covey_cpu_product *product;
  int64_t row, col;
  int rows, cols;
} covey_cpu_tile;

/* `tiles_wanted` changes the tiles, but no bit of the result. */
void covey_cpu_cut_product(const covey_gemm_problem *problem, covey_dtypes dtypes,
                           int64_t tiles_wanted, covey_cpu_product *product);

covey_cpu_tile covey_cpu_tile_at(const covey_cpu_product *product, int64_t index);

/* Writes the tile's part of D, and prefetches for the next tile unless that is null. */
void covey_cpu_compute_tile(const covey_cpu_kernels *kernels, const covey_cpu_tile *tile,
                            const covey_cpu_tile *next, covey_cpu_scratch *scratch);

#endif
