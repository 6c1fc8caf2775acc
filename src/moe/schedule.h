/* An expert layer's launches, as the GPU kernels know them. Shared by host and device. */
#ifndef COVEY_MOE_SCHEDULE_H
#define COVEY_MOE_SCHEDULE_H

#include <stdalign.h>

#include "gemm/quantized_schedule.h"
#include "gemm/ragged_schedule.h"
#include "moe/step.h"

enum {
  COVEY_SORT_THREADS = 1024,
  /* What one block sorts out: room for the skipped choices beside 256 experts, in whole warps. */
  COVEY_SORT_BUCKETS = 288,
  COVEY_SORT_COUNTS = COVEY_SORT_BUCKETS + 2, /* That a block makes of its choices. */
  /* Of a sort that has several chunks. It bounds the scratch, and about fills a GPU once. */
  COVEY_MOST_SORT_BLOCKS = 256,
  COVEY_STEP_THREADS = 256,
  COVEY_STEP_WARPS = COVEY_STEP_THREADS / 32,
  COVEY_MOST_FEW_CHOICES = 64,
  /* With a few tokens, the lines of quantised weights that a block has, and the warps that share
   * their K in the first product. */
  COVEY_FEW_LINES = 16,
  COVEY_FEW_UP_WARPS = 4,
  COVEY_D_WEIGHT_LANES = 8, /* That add up a routing weight's gradient from its parts. */
  COVEY_RUN_BYTES = 16      /* What a thread moves at once, where rows are aligned. */
};

/* What a launch of the sort does. It sorts by whole experts, or else takes the other three in turn.
 */
typedef enum covey_sort_pass {
  COVEY_SORT_BY_EXPERT,
  COVEY_SORT_BY_LOW_DIGIT,  /* Leaves its order in route.rows. */
  COVEY_SORT_BY_HIGH_DIGIT, /* From there into route.order. */
  COVEY_SORT_FINISH         /* Works out route.rows and the offsets from that. */
} covey_sort_pass;

/* Each block takes one chunk of the choices, for one range of buckets. The skipped choices' bucket
 * follows the last expert's. */
typedef struct covey_sort_launch {
  covey_route_problem route;
  /* For each block: how many of its choices fall in each of its buckets, then how many before them
   * all, then nonzero if any is bad. Null if there is one chunk. */
  int32_t *counts;
  int32_t chunks, chunk_length, blocks;
  covey_sort_pass pass;
  bool only_counts;
  covey_route_use use;
  uint64_t *error_flag;
} covey_sort_launch;

typedef struct covey_step_launch {
  covey_step step;
  bool is_aligned; /* Otherwise a thread loads single elements. */
  uint32_t pieces; /* Of 32 runs, in each row. */
  uint32_t blocks;
  /* For COVEY_SUM_ROWS, unless it is 0. A first launch, which `sums_slabs`, then sums each slab of
   * this many rows that lies within one expert's. The sums overwrite the slab's part of route.rows,
   * so this step must be the last to use that routing. */
  int32_t slab_rows;
  bool sums_slabs;
} covey_step_launch;

typedef struct covey_few_launch {
  uint64_t *error_flag;
  covey_fused_moe moe;
} covey_few_launch;

/* With a few tokens, this many warps share the choices behind one element of the output. */
COVEY_INLINE int covey_warps_of_sum(int64_t top_k) {
  return (int)covey_min(top_k, COVEY_STEP_WARPS);
}

/* The tokens are the product's A, which has no map: its row r is the token of choice order[r]. */
typedef struct covey_gathering_launch {
  covey_ragged_launch ragged;
  covey_gathering gathering;
  uint32_t token_pitch; /* In runs. */
} covey_gathering_launch;

/* The first product with a quantised stack, which gathers and activates too. Its A is the tokens,
 * in their own order; or in FP8, gathered. */
typedef struct covey_gated_quantized_launch {
  alignas(COVEY_MAP_ALIGNMENT) unsigned char product[896]; /* As Hopper's kernel takes it. */
  covey_gate gate;
  const int32_t *order;
  uint32_t top_k, width;
} covey_gated_quantized_launch;

#endif
