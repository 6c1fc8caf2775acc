/* AVX2 with FMA and F16C: 16 registers. See portable.h for what each part means. */
#ifndef COVEY_CPU_KERNELS_AVX2_H
#define COVEY_CPU_KERNELS_AVX2_H

#include <immintrin.h>

#define VECTOR_BYTES 32
#include "cpu/kernels/vector.h"

enum { MOST_VECTORS = 2, MOST_SUMS = 12 };

#if REAL_BITS == 64
#define INTRINSIC(name) _mm256_##name##_pd
#else
#define INTRINSIC(name) _mm256_##name##_ps
#endif

INLINE vector multiply_add(vector a, vector b, vector c) { return INTRINSIC(fmadd)(a, b, c); }

INLINE vector greater(vector a, vector b) { return INTRINSIC(max)(a, b); }

INLINE vector one_nan(vector x) { return INTRINSIC(or)(x, INTRINSIC(cmp)(x, x, _CMP_UNORD_Q)); }

/* Only each lane's top bit counts. */
INLINE __m256i first_lanes(int count) { return (__m256i)(lane_numbers() - (word)count); }

INLINE vector load_first(const real *from, int count) {
  return INTRINSIC(maskload)(from, first_lanes(count));
}

/* A masked store is slow on AMD's processors. */
INLINE void store_first(real *to, vector x, int count) {
  if (count == LANES) {
    store(to, x);
  } else {
    INTRINSIC(maskstore)(to, first_lanes(count), x);
  }
}

INLINE void interleave(vector a, vector b, vector pair[2]) {
  const vector low = INTRINSIC(unpacklo)(a, b), high = INTRINSIC(unpackhi)(a, b);
  pair[0] = INTRINSIC(permute2f128)(low, high, 0x20);
  pair[1] = INTRINSIC(permute2f128)(low, high, 0x31);
}

#if REAL_BITS == 32
INLINE words words_of_halves(halves x) { return (words)_mm256_cvtepu16_epi32((__m128i)x); }

INLINE vector vector_of_pairs(halves x) { return _mm256_castps128_ps256((__m128)x); }

INLINE vector vector_of_f16(halves x) { return _mm256_cvtph_ps((__m128i)x); }

INLINE halves f16_of_vector(vector x) {
  return (halves)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
}
#endif

#endif
