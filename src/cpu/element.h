/* Reading and writing one element of any dtype, in portable C. */
#ifndef COVEY_CPU_ELEMENT_H
#define COVEY_CPU_ELEMENT_H

#include <float.h>
#include <math.h>

#include "core/bits.h"

/* Drops the low `shift` bits, rounding to nearest with ties to even. */
static inline uint32_t covey_round_shift(uint32_t bits, int shift) {
  return (bits + (UINT32_C(1) << (shift - 1)) - 1 + ((bits >> shift) & 1)) >> shift;
}

static inline uint16_t covey_f16_of_float(float value) {
  const uint32_t bits = covey_bits_of_float(value);
  const uint32_t sign = (bits >> 16) & 0x8000;
  const uint32_t magnitude = bits & 0x7FFFFFFF;
  const int exponent = (int)(magnitude >> 23) - 127;
  if (magnitude > 0x7F800000) return 0x7FFF; /* NaN */
  if (exponent > 15) return (uint16_t)(sign | 0x7C00);
  if (exponent >= -14)
    return (uint16_t)(sign | covey_round_shift(magnitude - COVEY_F16_REBIAS, 13));
  if (exponent < -25) return (uint16_t)sign;
  return (uint16_t)(sign | covey_round_shift((magnitude & 0x7FFFFF) | 0x800000, -1 - exponent));
}

static inline uint16_t covey_bf16_of_float(float value) {
  const uint32_t bits = covey_bits_of_float(value);
  if ((bits & 0x7FFFFFFF) > 0x7F800000) return 0x7FFF; /* NaN */
  return (uint16_t)covey_round_shift(bits, 16);
}

/* A finite number stays finite, where a cast would make it an infinity. */
static inline float covey_finite_float(double value) {
  if (!(fabs(value) > FLT_MAX) || isinf(value)) return (float)value;
  return value < 0 ? -FLT_MAX : FLT_MAX;
}

/* These switches name every dtype, so that the compiler finds one that is missing. The last case
 * follows its switch, because GCC makes slower loops of one that ends in an unreachable place. */
static inline double covey_load_element(const void *data, int64_t at, covey_dtype dtype) {
  switch (dtype) {
  case COVEY_F16: return covey_float_of_f16(((const uint16_t *)data)[at]);
  case COVEY_BF16: return covey_float_of_bits((uint32_t)((const uint16_t *)data)[at] << 16);
  case COVEY_F32: return ((const float *)data)[at];
  case COVEY_F64:
  case COVEY_DTYPE_DEFAULT: break;
  }
  return ((const double *)data)[at];
}

/* For 16 bits `value` is rounded to f32 first, which most values are already. All NaNs get the
 * same bits. */
static inline void covey_store_element(void *data, int64_t at, covey_dtype dtype, double value) {
  if (isnan(value)) value = NAN;
  switch (dtype) {
  case COVEY_F16: ((uint16_t *)data)[at] = covey_f16_of_float((float)value); return;
  case COVEY_BF16: ((uint16_t *)data)[at] = covey_bf16_of_float((float)value); return;
  case COVEY_F32: ((float *)data)[at] = (float)value; return;
  case COVEY_F64:
  case COVEY_DTYPE_DEFAULT: break;
  }
  ((double *)data)[at] = value;
}

#endif
