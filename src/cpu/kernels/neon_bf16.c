/* Arm's BFDOT, which adds a pair's two products together first, and rounds to odd. */
#define REAL_BITS 32
#define PAIR_DTYPE COVEY_BF16
#include "cpu/kernels/neon.h"

INLINE vector add_terms(vector a, vector b, vector sums) {
  return vbfdotq_f32(sums, vreinterpretq_bf16_f32(a), vreinterpretq_bf16_f32(b));
}

#include "cpu/kernels/all_pairs.h"

const covey_cpu_pair_kernel covey_cpu_neon_bf16 = ALL_PAIR_KERNELS;
