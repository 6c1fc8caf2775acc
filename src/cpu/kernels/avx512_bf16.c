/* AVX-512 BF16, whose VDPBF16PS adds a pair's two products one after the other. */
#define REAL_BITS 32
#define PAIR_DTYPE COVEY_BF16
#include "cpu/kernels/avx512.h"

INLINE vector add_terms(vector a, vector b, vector sums) {
  return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b);
}

#include "cpu/kernels/all_pairs.h"

const covey_cpu_pair_kernel covey_cpu_avx512_bf16 = ALL_PAIR_KERNELS;
