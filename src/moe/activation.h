/* The activations and their slopes. The CPU works them out in f64, and a GPU in the sums' type. */
#ifndef COVEY_MOE_ACTIVATION_H
#define COVEY_MOE_ACTIVATION_H

#include <math.h>

#include "covey.h"

#ifdef __CUDACC__
#define COVEY_FOR_REALS                                                                            \
  template <class covey_real>                                                                      \
  static __device__ __forceinline__
/* Within two units in the last place, and with no branch. */
static __device__ __forceinline__ float covey_sigmoid(float x) {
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

#endif
