/* The expert layer's small kernels, for one element type. */
#pragma once

#include "kernels/layer/activation.cuh"
#include "kernels/layer/few_tokens.cuh"
#include "kernels/list.h"

/* Blocks on a multiprocessor. More hide memory's latency better, but leave fewer registers. */
template <class Element>
constexpr int least_blocks(covey_step_kind kind) {
  if (sizeof(Element) == 8) return 2;
  return kind == COVEY_ACTIVATE ? 6 : 4;
}

/* NOLINTBEGIN(bugprone-macro-parentheses): they name templates and types */
#define COVEY_DEFINE_STEP_KERNEL(element, kind, function)                                          \
  extern "C" __global__ void __launch_bounds__(COVEY_STEP_THREADS,                                 \
                                               least_blocks<element>(COVEY_##kind))                \
      covey_layer_##element##_##kind(const __grid_constant__ covey_step_launch launch) {           \
    begin_launch(false);                                                                           \
    if (launch.is_aligned) {                                                                       \
      function<element, ALIGNED_RUN<element>>(launch);                                             \
    } else {                                                                                       \
      function<element, 1>(launch);                                                                \
    }                                                                                              \
  }

#define COVEY_DEFINE_FEW_KERNEL(element, kind, function)                                           \
  extern "C" __global__ void __launch_bounds__(COVEY_STEP_THREADS)                                 \
      covey_layer_##element##_##kind(const __grid_constant__ covey_few_launch launch) {            \
    function<element>(launch);                                                                     \
  }
/* NOLINTEND(bugprone-macro-parentheses) */

#define COVEY_DEFINE_LAYER_KERNELS(element)                                                        \
  COVEY_STEP_KERNELS(COVEY_DEFINE_STEP_KERNEL, element)                                            \
  COVEY_FEW_KERNELS(COVEY_DEFINE_FEW_KERNEL, element)
