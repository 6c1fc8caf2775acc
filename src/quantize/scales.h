/* Which scale covey_quantize gives a block. Shared by host and device. */
#ifndef COVEY_QUANTIZE_SCALES_H
#define COVEY_QUANTIZE_SCALES_H

#include <float.h>

#include "core/encoding.h"

/* A scale type, as numbers, so that kernels need no branch for each. Its positive values are in the
 * order of their codes. */
typedef struct covey_scale_format {
  uint32_t shift, rebias;   /* A normal code is an f32's bits less `rebias`, shifted right. */
  uint32_t first_normal;    /* 0 if that holds for all codes. */
  uint32_t most, nan;       /* Codes too. */
  float steps_in_one, step; /* Below first_normal. */
  float least;
} covey_scale_format;

#ifndef __CUDACC__
static inline covey_scale_format covey_scale_format_of(covey_scale_type type) {
  static const covey_scale_format formats[] = {
      [COVEY_SCALE_F32] = {.most = 0x7F7FFFFF, .nan = COVEY_NAN_BITS},
      [COVEY_SCALE_BF16] = {.shift = 16, .most = 0x7F7F, .nan = 0x7FC0},
      [COVEY_SCALE_F16] = {13, COVEY_F16_REBIAS, 0x400, 0x7BFF, 0x7E00, 0x1p24F, 0x1p-24F, 0},
      [COVEY_SCALE_E4M3] = {20, COVEY_E4M3_REBIAS, 8, 0x7E, 0x7F, 0x1p9F, 0x1p-9F, 0},
      [COVEY_SCALE_E8M0] = {.shift = 23, .most = 0xFE, .nan = 0xFF, .least = 0x1p-127F}};
  return formats[type];
}
#endif

COVEY_INLINE float covey_scale_value(const covey_scale_format *format, uint32_t code) {
  if (code < format->first_normal) return (float)code * format->step;
  return code ? covey_float_of_bits((code << format->shift) + format->rebias) : format->least;
}

/* Rounds down. */
COVEY_INLINE uint32_t covey_scale_code(const covey_scale_format *format, float value) {
  const float steps = value * format->steps_in_one;
  if (steps < (float)format->first_normal) return (uint32_t)steps;
  return (covey_bits_of_float(value) - format->rebias) >> format->shift;
}

typedef struct covey_scale_rule {
  covey_scale_format format;
  float top;      /* The largest element. */
  float overflow; /* The least f32 that is infinite in the input's dtype. */
  float global;   /* The matrix's scale, or 1. */
  double share;   /* 1 / (top * global) */
} covey_scale_rule;

/* A magnitude, in which a NaN counts as infinite. */
COVEY_INLINE double covey_size_of(double value) { return isnan(value) ? HUGE_VAL : fabs(value); }

COVEY_INLINE double covey_larger(double a, double b) { return a > b ? a : b; }

/* Such a block gets a NaN scale, and has no say in the global one. */
COVEY_INLINE bool covey_is_lost(double largest) { return !(largest <= FLT_MAX); }

/* In this function and the next, a guess is the answer or one step below it, and the product that
 * tells which is exact in f64. Any scale suits zeros, and they get 1. */
COVEY_INLINE covey_scale_rule covey_rule_for_matrix(covey_scale_rule rule, double largest) {
  const double reach = (double)rule.top * COVEY_E4M3_MOST;
  const float guess = largest == 0 ? 1 : (float)(largest * rule.share * (1.0 / COVEY_E4M3_MOST));
  rule.global = covey_float_of_bits(covey_bits_of_float(guess) + (guess * reach < largest));
  rule.share /= rule.global;
  return rule;
}

/* The code of the least scale with which the block fits. */
COVEY_INLINE uint32_t covey_block_scale_code(const covey_scale_rule *rule, double largest) {
  const covey_scale_format *format = &rule->format;
  if (covey_is_lost(largest)) return format->nan;
  uint32_t code = covey_scale_code(format, largest == 0 ? 1 : (float)(largest * rule->share));
  code += covey_scale_value(format, code) * ((double)rule->top * rule->global) < largest;
  if (code > format->most) return format->nan;
  /* At the very end of the input's range, a little clipping is better than an infinite weight. */
  const float scale = covey_scale_value(format, code) * rule->global;
  return code - (scale * rule->top >= rule->overflow);
}

COVEY_INLINE void covey_store_scale(covey_scale_type type, void *at, uint32_t code) {
  const int size = covey_scale_size(type);
  if (size == 4) *(uint32_t *)at = code;
  if (size == 2) *(uint16_t *)at = (uint16_t)code;
  if (size == 1) *(uint8_t *)at = (uint8_t)code;
}

#endif
