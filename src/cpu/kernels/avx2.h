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

INLINE words words_of_bytes(const uint8_t from[LANES]) {
  return (words)_mm256_cvtepu8_epi32(_mm_loadu_si64(from));
}

INLINE vector vector_of_pairs(halves x) { return _mm256_castps128_ps256((__m128)x); }

INLINE vector vector_of_f16(halves x) { return _mm256_cvtph_ps((__m128i)x); }

INLINE halves f16_of_vector(vector x) {
  return (halves)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
}

INLINE vector load_lanes(const real *from, words which) {
  return _mm256_permutevar8x32_ps(load(from), (__m256i)which);
}

INLINE __m256i look_up_bytes(const uint8_t table[16], words which) {
  return _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)table)),
                             (__m256i)which);
}

/* Four values of `nth` share each look-up. The even bytes go first, so that unpacking brings each
 * back to its own lane. */
INLINE vector nibble_values(const nibble_table *table, words codes, int nth) {
  const __m256i evens_first = _mm256_broadcastsi128_si256(
      _mm_setr_epi8(0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15));
  const words which =
      (words)_mm256_shuffle_epi8((__m256i)codes, evens_first) >> 4 * (nth & 1) & 0x0F0F0F0F;
  const __m256i low = look_up_bytes(table->low_bytes, which);
  const __m256i high = look_up_bytes(table->high_bytes, which);
  const words pairs =
      (words)(nth & 2 ? _mm256_unpackhi_epi8(low, high) : _mm256_unpacklo_epi8(low, high));
  return (vector)(nth & 4 ? pairs & 0xFFFF0000 : pairs << 16);
}
#endif

#endif
