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

static void activate(covey_activation activation, covey_cpu_matrix gate, covey_cpu_matrix up,
                     covey_cpu_matrix to, int count) {
  for (int col = 0; col < count; col += LANES) {
    const int lanes = lanes_within(count - col);
    vector value = activation_of(activation, read_row(&gate, 0, col, lanes));
    if (up.data) value *= read_row(&up, 0, col, lanes);
    write_row(&to, 0, col, value, lanes);
  }
}

#endif
