/* An expert layer's activations. The exact GELU is not among them. */
#ifndef COVEY_CPU_KERNELS_ACTIVATE_H
#define COVEY_CPU_KERNELS_ACTIVATE_H

#include "cpu/kernels/convert.h"
#include "cpu/kernels/exponential.h"
#include "moe/activation.h"

/* From exp(-|x|), which cannot overflow. */
INLINE vector sigmoid_of(vector x) {
  const vector small = exp_of((vector)((words)x | (word)1 << (REAL_BITS - 1)));
  return choose((words)(x < 0), small, splat(1)) / (1 + small);
}

INLINE vector activation_of(covey_activation activation, vector x) {
  switch (activation) {
  case COVEY_SILU: return x * sigmoid_of(x);
  case COVEY_GELU_TANH:
    return x * sigmoid_of(x * ((real)COVEY_GELU_LINEAR + (real)COVEY_GELU_CUBIC * x * x));
  case COVEY_RELU: return choose((words)(x < 0), splat(0), x);
  default: return x;
  }
}

/* A NaN passes through. */
INLINE vector at_most(real limit, vector x) { return choose((words)(x > limit), splat(limit), x); }

INLINE vector gate_factor(covey_activation activation, covey_clamp clamp, real limit, vector gate) {
  if (clamp == COVEY_CLAMP_BEFORE || clamp == COVEY_CLAMP_GPT_OSS) gate = at_most(limit, gate);
  if (clamp == COVEY_CLAMP_GPT_OSS) return gate * sigmoid_of(gate * (real)COVEY_GPT_OSS_STEEPNESS);
  const vector value = activation_of(activation, gate);
  return clamp == COVEY_CLAMP_AFTER ? at_most(limit, value) : value;
}

INLINE vector up_factor(covey_clamp clamp, real limit, vector up) {
  if (clamp == COVEY_CLAMP_NONE) return up;
  up = greater(splat(-limit), at_most(limit, up));
  return clamp == COVEY_CLAMP_GPT_OSS ? up + 1 : up;
}

static void activate(covey_activation activation, covey_gate_clamp clamp, covey_cpu_matrix gate,
                     covey_cpu_matrix up, covey_cpu_matrix to, int count) {
  const real limit = (real)clamp.limit;
  for (int col = 0; col < count; col += LANES) {
    const int lanes = lanes_within(count - col);
    vector value = gate_factor(activation, clamp.kind, limit, read_row(&gate, 0, col, lanes));
    if (up.data) value *= up_factor(clamp.kind, limit, read_row(&up, 0, col, lanes));
    write_row(&to, 0, col, value, lanes);
  }
}

#endif
