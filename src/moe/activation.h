/* The activations and their slopes. The CPU works them out in f64, and a GPU in the sums' type. */
#ifndef COVEY_MOE_ACTIVATION_H
#define COVEY_MOE_ACTIVATION_H

#include <math.h>
#include <stdbool.h>

#include "covey.h"

#ifdef __CUDACC__
#define COVEY_FOR_REALS                                                                            \
  template <class covey_real>                                                                      \
  static __device__ __forceinline__
/* With no branch, and within two units in the last place. An image for 16-bit elements takes a
 * third of the instructions, and about one more unit for each 1 that x is below 0. */
static __device__ __forceinline__ float covey_sigmoid(float x) {
#if defined(__NVCC__) && defined(__CUDA_ARCH__)
  if constexpr (sizeof(COVEY_ELEMENT) == 2) {
    asm("mul.f32 %0, %0, -1.44269504; ex2.approx.ftz.f32 %0, %0;"
        "add.f32 %0, %0, 1.0; rcp.approx.ftz.f32 %0, %0;"
        : "+f"(x));
    return x;
  }
#endif
  return __fdividef(1, 1 + expf(-x));
}
#else
#define COVEY_FOR_REALS static inline
typedef double covey_real;
#endif

COVEY_FOR_REALS covey_real covey_sigmoid(covey_real x) { return 1 / (1 + exp(-x)); }

/* The standard normal distribution. Unlike 1 + erf, this does not cancel below zero. */
COVEY_FOR_REALS covey_real covey_normal_below(covey_real x) {
  return erfc(x * (covey_real)-0.70710678118654752440) / 2;
}

/* With this cubic u, (1 + tanh(u / 2)) / 2 is the sigmoid of u. */
#define COVEY_GELU_LINEAR ((covey_real)1.59576912160573071176)
#define COVEY_GELU_CUBIC ((covey_real)(1.59576912160573071176 * 0.044715))

COVEY_FOR_REALS covey_real covey_gelu_sigmoid(covey_real x) {
  return covey_sigmoid(x * (COVEY_GELU_LINEAR + COVEY_GELU_CUBIC * x * x));
}

COVEY_FOR_REALS covey_real covey_activate(covey_activation activation, covey_real x) {
  switch (activation) {
  case COVEY_SILU: return x * covey_sigmoid(x);
  case COVEY_GELU: return x * covey_normal_below(x);
  case COVEY_GELU_TANH: return x * covey_gelu_sigmoid(x);
  case COVEY_RELU: return x < 0 ? 0 : x;
  default: return x;
  }
}

COVEY_FOR_REALS covey_real covey_slope(covey_activation activation, covey_real x) {
  switch (activation) {
  case COVEY_SILU: {
    const covey_real share = covey_sigmoid(x);
    return share * (1 + x * (1 - share));
  }
  case COVEY_GELU:
    return covey_normal_below(x) + x * (covey_real)0.39894228040143267794 * exp(-x * x / 2);
  case COVEY_GELU_TANH: {
    const covey_real share = covey_gelu_sigmoid(x), rise = x * (share * (1 - share));
    /* Where the sigmoid is flat, x * x may be infinite. */
    return rise == 0 ? share : share + rise * (COVEY_GELU_LINEAR + 3 * COVEY_GELU_CUBIC * x * x);
  }
  case COVEY_RELU: return x <= 0 ? 0 : 1;
  default: return 1;
  }
}

/* One of the two factors of a gated activation, and its slope. */
#ifdef __CUDACC__
template <class covey_real>
struct covey_factor_of {
  covey_real value, slope;
};
#define COVEY_FACTOR covey_factor_of<covey_real>
#else
typedef struct covey_factor {
  double value, slope;
} covey_factor;
#define COVEY_FACTOR covey_factor
#endif

#define COVEY_GPT_OSS_STEEPNESS ((covey_real)1.702)

/* The comparisons here are false of a NaN, which therefore passes through. */
COVEY_FOR_REALS COVEY_FACTOR covey_gate_factor(covey_activation activation, covey_clamp clamp,
                                               covey_real limit, covey_real gate) {
  const bool is_cut = (clamp == COVEY_CLAMP_BEFORE || clamp == COVEY_CLAMP_GPT_OSS) && gate > limit;
  const covey_real x = is_cut ? limit : gate;
  COVEY_FACTOR factor;
  if (clamp == COVEY_CLAMP_GPT_OSS) {
    factor.value = x * covey_sigmoid(COVEY_GPT_OSS_STEEPNESS * x);
    factor.slope = covey_slope(COVEY_SILU, COVEY_GPT_OSS_STEEPNESS * x);
  } else {
    factor.value = covey_activate(activation, x);
    factor.slope = covey_slope(activation, x);
  }
  const bool is_capped = clamp == COVEY_CLAMP_AFTER && factor.value > limit;
  if (is_capped) factor.value = limit;
  if (is_cut || is_capped) factor.slope = 0;
  return factor;
}

COVEY_FOR_REALS COVEY_FACTOR covey_up_factor(covey_clamp clamp, covey_real limit, covey_real up) {
  COVEY_FACTOR factor = {up, 1};
  if (clamp != COVEY_CLAMP_NONE && fabs(up) > limit) {
    factor.value = copysign(limit, up);
    factor.slope = 0;
  }
  if (clamp == COVEY_CLAMP_GPT_OSS) factor.value += 1;
  return factor;
}

#endif
