/* An f32 as its bits, and an f16's value. Shared by host and device. */
#ifndef COVEY_CORE_BITS_H
#define COVEY_CORE_BITS_H

#include <string.h>

#include "core/inline.h"

COVEY_INLINE float covey_float_of_bits(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

COVEY_INLINE uint32_t covey_bits_of_float(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

/* f32's exponent bias less f16's, in f32's exponent field. */
#define COVEY_F16_REBIAS ((UINT32_C(127) - 15) << 23)

COVEY_INLINE float covey_float_of_f16(uint16_t half) {
  const uint32_t sign = (half & 0x8000U) << 16;
  const uint32_t magnitude = half & 0x7FFFU;
  uint32_t bits = (magnitude << 13) + COVEY_F16_REBIAS;
  if (magnitude >= 0x7C00) bits |= 0x7F800000; /* infinity or NaN */
  if (magnitude < 0x0400) bits = covey_bits_of_float((float)magnitude * 0x1p-24F); /* subnormal */
  return covey_float_of_bits(sign | bits);
}

#endif
