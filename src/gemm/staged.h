/* The staged kernel's launch. Shared by host and device. */
#ifndef COVEY_GEMM_STAGED_H
#define COVEY_GEMM_STAGED_H

enum {
  COVEY_STAGED_THREADS = 256,
  /* f32 and misaligned f64 pass through L1, so this leaves it half of the memory. */
  COVEY_STAGED_FLOAT_SHARED_BYTES = 128 * 1024,
  COVEY_STAGED_SHARED_BYTES = 216 * 1024,
  COVEY_TF32_BOX = 32 /* The side of the squares in which TMA loads f32. */
};

#endif
