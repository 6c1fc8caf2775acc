/* Elements of each dtype as doubles. Shares no code with the library that it judges. */
#ifndef TESTS_ELEMENT_H
#define TESTS_ELEMENT_H

#include <math.h>
#include <stdint.h>
#include <string.h>

#include "covey.h"

typedef struct dtype_facts {
  const char *name;
  int64_t size;
  double roundoff;        /* The largest relative error of rounding to nearest. */
  double smallest_normal; /* Below it, steps stop shrinking. */
  double largest;
} dtype_facts;

static const covey_dtype all_dtypes[] = {COVEY_F16, COVEY_BF16, COVEY_F32, COVEY_F64};

static inline const dtype_facts *facts_of(covey_dtype dtype) {
  static const dtype_facts facts[] = {
      [COVEY_DTYPE_DEFAULT] = {"default", 1, 0, 0, 0},
      [COVEY_F16] = {"f16", 2, 0x1p-11, 0x1p-14, 65504},
      [COVEY_BF16] = {"bf16", 2, 0x1p-8, 0x1p-126, 0x1.fep127},
      [COVEY_F32] = {"f32", 4, 0x1p-24, 0x1p-126, 0x1.fffffep127},
      [COVEY_F64] = {"f64", 8, 0x1p-53, 0x1p-1022, 0x1.fffffffffffffp1023}};
  return &facts[dtype];
}

/* The nearest value of the dtype, ties to even, rounded once. */
static inline double element_round(covey_dtype dtype, double x) {
  if (dtype == COVEY_F64 || !isfinite(x)) return x;
  const dtype_facts *facts = facts_of(dtype);
  union {
    double value;
    uint64_t bits;
  } binade = {fabs(x) < facts->smallest_normal ? facts->smallest_normal : x};
  binade.bits &= UINT64_C(0x7ff) << 52;
  /* Beside this number, a double's last place is the dtype's last place. */
  double shift = binade.value * facts->roundoff * 0x1p53;
  double magnitude = (fabs(x) + shift) - shift;
  return copysign(magnitude <= facts->largest ? magnitude : (double)INFINITY, x);
}

typedef union float_bits {
  float value;
  uint32_t bits;
} float_bits;

static inline double element_load(covey_dtype dtype, const void *from) {
  if (dtype == COVEY_F64) {
    double value;
    memcpy(&value, from, sizeof value);
    return value;
  }
  float_bits single;
  if (dtype == COVEY_F32) {
    memcpy(&single, from, sizeof single);
    return (double)single.value;
  }
  uint16_t half;
  memcpy(&half, from, sizeof half);
  single.bits = (uint32_t)half << 16;
  if (dtype == COVEY_BF16) return (double)single.value;
  single.bits = (single.bits & 0x80000000U) | (half & 0x7fffU) << 13;
  if ((half & 0x7c00U) == 0x7c00U) single.bits |= 0x7f800000U;
  return (double)single.value * 0x1p112; /* The exponents' biases are 127 and 15. */
}

static inline void element_store(covey_dtype dtype, void *to, double x) {
  if (dtype == COVEY_F64) {
    memcpy(to, &x, sizeof x);
    return;
  }
  double rounded = element_round(dtype, x);
  float_bits single = {(float)(dtype == COVEY_F16 ? rounded * 0x1p-112 : rounded)};
  if (dtype == COVEY_F32) {
    memcpy(to, &single, sizeof single);
    return;
  }
  uint16_t half = (uint16_t)(single.bits >> 16);
  if (dtype == COVEY_F16) half = (uint16_t)((half & 0x8000U) | (single.bits >> 13 & 0x7fffU));
  memcpy(to, &half, sizeof half);
}

#endif
