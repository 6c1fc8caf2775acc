/* From an f32 to a quantised element. Shared by host and device. */
#ifndef COVEY_CORE_ENCODING_H
#define COVEY_CORE_ENCODING_H

#include <math.h>

#include "core/quantized.h"

enum { COVEY_E4M3_MOST = 448, COVEY_INFINITY_BITS = 0x7F800000 };
enum { COVEY_INT4_MOST = 7 /* -8 is left unused, so that both signs round alike. */ };

/* f32's exponent bias less e4m3's, in f32's exponent field. */
#define COVEY_E4M3_REBIAS ((UINT32_C(127) - 7) << 23)

/* These are in the order of the magnitudes, with NaN above infinity. Unlike fmaxf, their maximum
 * therefore keeps a NaN. */
COVEY_INLINE uint32_t covey_magnitude_bits(float value) {
  return covey_bits_of_float(value) & 0x7FFFFFFF;
}

/* A scale that many elements are divided by. */
typedef struct covey_divisor {
  float scale, reciprocal;
} covey_divisor;

COVEY_INLINE covey_divisor covey_divisor_of(float scale) {
  const covey_divisor divisor = {scale, 1 / scale};
  return divisor;
}

/* x / scale, correctly rounded. A GPU corrects x times the reciprocal by its exact remainder, which
 * is right for a scale from 2^-64 to 2^125 and a quotient of 2^-16 or more that is finite. A
 * smaller quotient encodes as zero all the same, and keeps its sign. */
COVEY_INLINE float covey_divide(float x, covey_divisor by) {
#ifdef __CUDA_ARCH__
  const float guess = x * by.reciprocal;
  return fmaf(-fmaf(guess, by.scale, -x), by.reciprocal, guess);
#else
  return x / by.scale;
#endif
}

/* For a value that is not NaN. A host's fminf and fmaxf are calls. */
COVEY_INLINE float covey_within(float value, float least, float most) {
#ifdef __CUDA_ARCH__
  return fminf(fmaxf(value, least), most);
#else
  const float raised = value > least ? value : least;
  return raised < most ? raised : most;
#endif
}

/* The nearest, and the even code in a tie. It saturates, and a NaN stays one. */
COVEY_INLINE uint32_t covey_e4m3_code(float value) {
  const uint32_t sign = covey_bits_of_float(value) >> 24 & 0x80;
  const float size = covey_within(fabsf(value), 0, COVEY_E4M3_MOST);
  const uint32_t rebiased = covey_bits_of_float(size) - COVEY_E4M3_REBIAS;
  const uint32_t normal = (rebiased + 0x7FFFF + (rebiased >> 20 & 1)) >> 20;
  /* Beside 2^14, an f32's last place is e4m3's least step. */
  const uint32_t subnormal = covey_bits_of_float(size + 0x1p14F) & 15;
  if (covey_magnitude_bits(value) > COVEY_INFINITY_BITS) return 0x7F;
  return sign | (size < 0x1p-6F ? subnormal : normal);
}

/* Two codes in the low 16 bits, `low` at the lower address. */
COVEY_INLINE uint32_t covey_e4m3_pair(float low, float high) {
#if defined(__NVCC__) && defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
  uint16_t pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
#else
  return covey_e4m3_code(low) | covey_e4m3_code(high) << 8;
#endif
}

/* As covey_e4m3_code, but not for a NaN. Beside 2^23 a sum is rounded to a whole number. e2m1 has
 * four steps up to 2, two more up to 4, and a last one up to 6. */
COVEY_INLINE uint32_t covey_e2m1_code(float value) {
  const float half = fabsf(value) * 0.5F;
  float code = value < 0 ? 0x1p23F + 8 : 0x1p23F;
  code += 4 * covey_within(half, 0, 1);
  code += 2 * covey_within(half - 1, 0, 1);
  code += covey_within(half - 2, 0, 1);
  return covey_bits_of_float(code) - covey_bits_of_float(0x1p23F);
}

COVEY_INLINE uint32_t covey_int4_code(float value) {
  const float code = covey_within(value, -COVEY_INT4_MOST, COVEY_INT4_MOST) + (0x1p23F + 8);
  return covey_bits_of_float(code) - covey_bits_of_float(0x1p23F);
}

COVEY_INLINE uint32_t covey_element_code(covey_element element, float value) {
  if (element == COVEY_E4M3) return covey_e4m3_code(value);
  return element == COVEY_E2M1 ? covey_e2m1_code(value) : covey_int4_code(value);
}

#endif
