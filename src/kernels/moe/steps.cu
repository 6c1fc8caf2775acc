/* The kernels of the small steps between an expert layer's products. */

#include "kernels/common/image.cuh"
#include "kernels/common/launch_order.cuh"
#include "kernels/moe/activation.cuh"

/* Blocks on a multiprocessor. More hide memory's latency better, but leave fewer registers. */
template <class Element>
constexpr int least_blocks(covey_step_kind kind) {
  if (sizeof(Element) == 8) return 2;
  return kind == COVEY_ACTIVATE ? 6 : 4;
}

/* NOLINTBEGIN(bugprone-macro-parentheses): `function` names a template */
#define DEFINE_KERNEL(family, variant, threads, shared, bytes, function)                           \
  extern "C" __global__ void __launch_bounds__(threads,                                            \
                                               least_blocks<COVEY_ELEMENT>(COVEY_##variant))       \
      COVEY_SYMBOL(family, variant)(const __grid_constant__ covey_step_launch launch) {            \
    begin_launch(false);                                                                           \
    if (launch.is_aligned) {                                                                       \
      function<COVEY_ELEMENT, ALIGNED_RUN<COVEY_ELEMENT>>(launch);                                 \
    } else {                                                                                       \
      function<COVEY_ELEMENT, 1>(launch);                                                          \
    }                                                                                              \
  }
/* NOLINTEND(bugprone-macro-parentheses) */

COVEY_KERNELS(DEFINE_KERNEL)
