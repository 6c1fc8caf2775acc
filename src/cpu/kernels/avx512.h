/* AVX-512F: 32 registers. See portable.h for what each part means. */
#ifndef COVEY_CPU_KERNELS_AVX512_H
#define COVEY_CPU_KERNELS_AVX512_H

#include <immintrin.h>

#define VECTOR_BYTES 64
#include "cpu/kernels/vector.h"

/* A wider block loads less for each multiplication; a narrower one's panel fits a nearer cache. */
#ifndef COVEY_CPU_AVX512_VECTORS
#define COVEY_CPU_AVX512_VECTORS 4
#endif
enum { MOST_VECTORS = COVEY_CPU_AVX512_VECTORS, MOST_SUMS = 24 };

#if REAL_BITS == 64
#define INTRINSIC(name) _mm512_##name##_pd
typedef __mmask8 lane_mask;
#else
#define INTRINSIC(name) _mm512_##name##_ps
typedef __mmask16 lane_mask;
#endif

INLINE vector multiply_add(vector a, vector b, vector c) { return INTRINSIC(fmadd)(a, b, c); }

INLINE vector greater(vector a, vector b) { return INTRINSIC(max)(a, b); }

/* The table maps both kinds of NaN to the default one, and keeps all else. */
INLINE vector one_nan(vector x) {
  return INTRINSIC(fixupimm)(x, x, (__m512i)((words){0} + 0x33), 0);
}

INLINE lane_mask first_lanes(int count) { return (lane_mask)((1U << count) - 1); }

INLINE vector load_first(const real *from, int count) {
  return INTRINSIC(maskz_loadu)(first_lanes(count), from);
}

INLINE void store_first(real *to, vector x, int count) {
  INTRINSIC(mask_storeu)(to, first_lanes(count), x);
}

INLINE void interleave(vector a, vector b, vector pair[2]) {
  const words sources = lane_numbers() / 2 + lane_numbers() % 2 * LANES;
  pair[0] = INTRINSIC(permutex2var)(a, (__m512i)sources, b);
  pair[1] = INTRINSIC(permutex2var)(a, (__m512i)(sources + LANES / 2), b);
}

#if REAL_BITS == 32
INLINE words words_of_halves(halves x) { return (words)_mm512_cvtepu16_epi32((__m256i)x); }

INLINE words words_of_bytes(const uint8_t from[LANES]) {
  return (words)_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i *)from));
}

INLINE vector vector_of_pairs(halves x) { return _mm512_castps256_ps512((__m256)x); }

INLINE vector vector_of_f16(halves x) { return _mm512_cvtph_ps((__m256i)x); }

INLINE halves f16_of_vector(vector x) {
  return (halves)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
}

INLINE vector load_lanes(const real *from, words which) {
  return _mm512_permutexvar_ps((__m512i)which, load(from));
}

/* The permutation heeds only the lowest 4 bits. */
INLINE vector nibble_values(const nibble_table *table, words codes, int nth) {
  return load_lanes(table->values, codes >> 4 * nth);
}
#endif

#if defined(PAIR_DTYPE) && defined(__AVX512BF16__)
/* VDPBF16PS adds a pair's two products one after the other. AMX does not use it. */
INLINE vector add_terms(vector a, vector b, vector sums) {
  return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b);
}

#define HAS_QUICK_BF16
/* To nearest, with ties to even. It flushes subnormal numbers, and keeps a NaN's payload. */
INLINE halves quick_bf16_of_vector(vector x) { return (halves)_mm512_cvtneps_pbh(x); }

/* The classes are quiet NaNs, subnormal numbers and signalling NaNs. This needs AVX-512DQ. */
INLINE bool suits_quick_bf16(vector x) {
  return _mm512_fpclass_ps_mask(x, 0x01 | 0x20 | 0x80) == 0;
}
#endif

#endif
