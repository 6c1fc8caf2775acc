/* A uniform batch of products so small that a block takes many at once. Shared by host and device.
 */
#ifndef COVEY_GEMM_SMALL_BATCH_H
#define COVEY_GEMM_SMALL_BATCH_H

#include "gemm/ragged_schedule.h"

enum {
  COVEY_SMALL_BATCH_THREADS = 128,
  COVEY_SMALL_BATCH_SHARED_BYTES = 24 * 1024,
  COVEY_PATCH = 4 /* A thread has a square of this side of one output. */
};

/* For a quotient that takes one multiplication. Dividend and divisor are below 2^15. */
typedef struct covey_short_divisor {
  uint32_t value, inverse;
} covey_short_divisor;

COVEY_INLINE uint32_t covey_short_quotient(uint32_t number, covey_short_divisor divisor) {
  return (uint32_t)((uint64_t)(number + number) * divisor.inverse >> 32);
}

/* Numbers the elements of a stack of matrices, line by line. */
typedef struct covey_numbering {
  covey_short_divisor in_matrix, in_line;
} covey_numbering;

/* The kernel's parameter. In shared memory an operand has a line of its side for each k. */
typedef struct covey_small_batch {
  covey_ragged product;
  covey_numbering a, b, d, patches;
  uint32_t a_pitch, b_pitch; /* Of those lines. */
  uint32_t products_of_block, blocks;
} covey_small_batch;

#ifndef __CUDACC__
/* Returns false if the product is for another kernel. */
bool covey_choose_small_batch(const covey_ragged *product, covey_dtype dtype, int multiprocessors,
                              covey_small_batch *batch);
#endif

#endif
