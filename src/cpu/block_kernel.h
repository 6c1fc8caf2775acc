/* The innermost step of a product: all that an instruction set has to supply. */
#ifndef COVEY_CPU_BLOCK_KERNEL_H
#define COVEY_CPU_BLOCK_KERNEL_H

#include "covey.h"

typedef struct covey_block_kernel {
  covey_dtype dtype; /* Of a, b and sums: f32 or f64. */
  int rows, cols;    /* Both divide COVEY_CPU_TILE. */
  /* sums[rows][cols] += a[depth][rows]^T b[depth][cols], with a and b dense. */
  void (*accumulate)(int depth, const void *a, const void *b, void *sums, int sums_pitch);
} covey_block_kernel;

extern const covey_block_kernel covey_portable_f32, covey_portable_f64;

#endif
