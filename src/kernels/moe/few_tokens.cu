/* The whole moe layer for a few tokens, in two launches. Its time is that of reading the weights,
 * so each warp simply works out one dot product, and a block puts its warps' together. */

#include "kernels/common/faults.cuh"
#include "kernels/common/image.cuh"
#include "kernels/common/launch_order.cuh"
#include "kernels/moe/common.cuh"

template <class Element>
DEVICE covey_input matrix_of(covey_stack_input stack, int64_t expert) {
  return {static_cast<const Element *>(stack.data) + expert * stack.expert_stride, stack.row_stride,
          1};
}

/* Element `col` of an expert's projection of one row, rounded as a product's result is. */
template <class Element>
DEVICE Accumulator<Element> project(covey_stack_input weights, covey_input bias, int64_t expert,
                                    int64_t col, covey_input from, int64_t row, int64_t length) {
  constexpr int RUN = ALIGNED_RUN<Element>, BATCH = 4;
  using Part = Run<Element, RUN>;
  const covey_input matrix = matrix_of<Element>(weights, expert);
  const Accumulator<Element> addend = bias.data ? load_one<Element>(bias, expert, col) : 0;
  Accumulator<Element> sum = 0, total = 0;
#pragma unroll 1
  for (int first = lane_index() * RUN; first < length; first += 32 * RUN * BATCH) {
    /* All loads from main memory are under way before the first is used. */
    Part parts[BATCH] = {};
#pragma unroll
    for (int at = 0; at < BATCH; ++at)
      if (first + 32 * RUN * at < length)
        parts[at] = Part::load(matrix, col, first + 32 * RUN * at);
#pragma unroll
    for (int at = 0; at < BATCH; ++at) {
      if (first + 32 * RUN * at >= length) break;
      const Part given = Part::load(from, row, first + 32 * RUN * at);
#pragma unroll
      for (int j = 0; j < RUN; ++j) sum += parts[at][j] * given[j];
    }
    hand_over(sum, total);
  }
  return Accumulator<Element>(Element(warp_sum(total) + addend));
}

template <class Element>
DEVICE void few_up(const covey_few_launch &launch) {
  __shared__ Accumulator<Element> projected[COVEY_STEP_WARPS];
  const covey_fused_moe &moe = launch.moe;
  const covey_experts_problem &p = moe.problem;
  const covey_gating gating = moe.gate.gating;
  const uint32_t has_up = gating != COVEY_GATE_NONE, width = p.width, top_k = p.choices.top_k;
  const uint32_t number = warp_number(), element = number >> has_up, is_up = number & has_up;
  const uint32_t choice = element / width, col = element % width, token = choice / top_k;
  const int warp = warp_index();
  begin_launch(false);

  const int64_t expert = token < p.choices.tokens ? covey_chosen(&p.choices, token, choice % top_k)
                                                  : p.choices.experts;
  if (covey_is_bad_choice(&p.choices, expert) && col == 0 && !is_up && lane_index() == 0)
    report_fault(launch.error_flag, covey_fault_report(choice, COVEY_FAULT_CHOICE));
  const bool writes = covey_is_expert(&p.choices, expert) && lane_index() == 0;
  if (covey_is_expert(&p.choices, expert)) {
    const int64_t row = is_up ? covey_up_col(gating, col, width) : covey_gate_col(gating, col);
    const Accumulator<Element> value =
        project<Element>(p.gate_up, p.gate_up_bias, expert, row, p.hidden, token, p.hidden_size);
    if (writes) projected[warp] = value;
  }
  __syncthreads();
  if (!writes || is_up) return;
  store_one<Element>(moe.activated, choice, col,
                     activate_gated(moe.gate.activation, moe.gate.clamp, projected[warp],
                                    has_up ? projected[warp + 1] : 1));
}

template <class Element>
DEVICE void prefetch_row(covey_stack_input stack, int64_t expert, int64_t row, int64_t length) {
  const int at = lane_index() * static_cast<int>(128 / sizeof(Element));
  if (at >= length) return;
  prefetch_to_l2(static_cast<const Element *>(matrix_of<Element>(stack, expert).data) +
                 row * stack.row_stride + at);
}

template <class Element>
DEVICE void few_down(const covey_few_launch &launch) {
  __shared__ Accumulator<Element> terms[COVEY_MOST_FEW_CHOICES];
  const covey_fused_moe &moe = launch.moe;
  const covey_experts_problem &p = moe.problem;
  const int top_k = static_cast<int>(p.choices.top_k), warps = covey_warps_of_sum(top_k);
  const int sums = COVEY_STEP_WARPS / warps, sum = warp_index() / warps,
            first = warp_index() % warps;
  const uint32_t element = blockIdx.x * sums + sum, cols = p.hidden_size;
  const uint32_t token = element / cols, col = element % cols;
  const bool has_element = sum < sums && token < p.choices.tokens;
  /* The weights do not depend on few_up, so the first can be on their way while it ends. That
   * kernel let this one start only after the choices were complete. */
  if (has_element) {
    drop_cached_data();
    const int64_t expert = covey_chosen(&p.choices, token, first);
    if (covey_is_expert(&p.choices, expert)) prefetch_row<Element>(p.down, expert, col, p.width);
  }
  begin_launch(false);

  for (int nth = first; has_element && nth < top_k; nth += warps) {
    const int64_t expert = covey_chosen(&p.choices, token, nth);
    Accumulator<Element> term = covey_is_bad_choice(&p.choices, expert) ? NAN : 0;
    if (covey_is_expert(&p.choices, expert)) {
      term = load_weight<Accumulator<Element>>(p.weights, moe.weights_dtype, token, nth) *
             project<Element>(p.down, p.down_bias, expert, col, covey_input_of(moe.activated),
                              token * top_k + nth, p.width);
    }
    if (lane_index() == 0) terms[sum * top_k + nth] = term;
  }
  __syncthreads();
  if (!has_element || first > 0 || lane_index() > 0) return;
  Accumulator<Element> total = 0;
  for (int nth = 0; nth < top_k; ++nth) total += terms[sum * top_k + nth];
  store_one<Element>(p.out, token, col, total);
}

/* NOLINTBEGIN(bugprone-macro-parentheses): `function` names a template */
#define DEFINE_KERNEL(family, variant, threads, shared, bytes, function)                           \
  extern "C" __global__ void __launch_bounds__(threads)                                            \
      COVEY_SYMBOL(family, variant)(const __grid_constant__ covey_few_launch launch) {             \
    function<COVEY_ELEMENT>(launch);                                                               \
  }
/* NOLINTEND(bugprone-macro-parentheses) */

COVEY_KERNELS(DEFINE_KERNEL)
