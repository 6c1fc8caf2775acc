/* Takes the choice of activation out of a kernel's unrolled loops. */
#pragma once

#include "kernels/common/element.cuh"
#include "moe/activation.h"

/* Calls `work` with the activation as a constant. */
template <class Work>
DEVICE void with_activation(covey_activation activation, Work work) {
  switch (activation) {
  case COVEY_SILU: work(COVEY_SILU); break;
  case COVEY_GELU: work(COVEY_GELU); break;
  case COVEY_GELU_TANH: work(COVEY_GELU_TANH); break;
  case COVEY_RELU: work(COVEY_RELU); break;
  default: work(COVEY_IDENTITY); break;
  }
}
