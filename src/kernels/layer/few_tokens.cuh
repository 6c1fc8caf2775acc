/* The whole layer for a few tokens, in two launches. Its time is that of reading the weights, so a
 * warp simply works out one element as a dot product. */
#pragma once

#include "kernels/launch_order.cuh"
#include "kernels/layer/run.cuh"

template <class Element>
DEVICE covey_input matrix_of(covey_stack_input stack, int64_t expert) {
  return {static_cast<const Element *>(stack.data) + expert * stack.expert_stride, stack.row_stride,
          1};
}

/* Element `col` of an expert's projection of one row, rounded as a product's result is. */
template <class Element>
DEVICE Real<Element> project(covey_stack_input weights, covey_input bias, int64_t expert,
                             int64_t col, covey_input from, int64_t row, int64_t length) {
  constexpr int RUN = ALIGNED_RUN<Element>, BATCH = 4;
  using Part = Run<Element, RUN>;
  const covey_input matrix = matrix_of<Element>(weights, expert);
  const Real<Element> addend = bias.data ? load_one<Element>(bias, expert, col) : 0;
  Real<Element> sum = 0;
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
  }
  return Real<Element>(Element(warp_sum(sum) + addend));
}

DEVICE bool is_skipped(const covey_choices &choices, int64_t expert) {
  return expert < 0 || expert >= choices.experts;
}

template <class Element>
DEVICE void few_up(const covey_few_launch &launch) {
  const covey_fused_layer &layer = launch.layer;
  const covey_experts_problem &p = layer.problem;
  const uint32_t number = warp_number(), width = p.width, top_k = p.choices.top_k;
  const uint32_t choice = number / width, col = number % width, token = choice / top_k;
  begin_launch(false);
  if (token >= p.choices.tokens) return;
  const int64_t expert = covey_chosen(&p.choices, token, choice % top_k);
  if (col == 0) report_first(expert < 0, launch.error_flag, choice, COVEY_FAULT_CHOICE);
  if (is_skipped(p.choices, expert)) return;

  const covey_gating gating = layer.gate.gating;
  Real<Element> value =
      covey_activate(layer.gate.activation,
                     project<Element>(p.gate_up, p.gate_up_bias, expert,
                                      covey_gate_col(gating, col), p.hidden, token, p.hidden_size));
  if (gating != COVEY_GATE_NONE) {
    value *= project<Element>(p.gate_up, p.gate_up_bias, expert, covey_up_col(gating, col, width),
                              p.hidden, token, p.hidden_size);
  }
  if (lane_index() == 0) store_one<Element>(layer.activated, choice, col, value);
}

/* The weights do not depend on few_up, so they can be on their way while it ends. That kernel let
 * this one start only after the choices were complete. */
template <class Element>
DEVICE void prefetch_down(const covey_experts_problem &p, int64_t token, int64_t col) {
  constexpr int LINE = 128 / sizeof(Element), LANES_OF_CHOICE = 4;
  drop_cached_data();
  for (int nth = lane_index() / LANES_OF_CHOICE; nth < p.choices.top_k;
       nth += 32 / LANES_OF_CHOICE) {
    const int64_t expert = covey_chosen(&p.choices, token, nth);
    if (is_skipped(p.choices, expert)) continue;
    const Element *row = static_cast<const Element *>(matrix_of<Element>(p.down, expert).data) +
                         col * p.down.row_stride;
    for (int at = lane_index() % LANES_OF_CHOICE * LINE; at < p.width; at += LANES_OF_CHOICE * LINE)
      prefetch_to_l2(row + at);
  }
}

template <class Element>
DEVICE void few_down(const covey_few_launch &launch) {
  const covey_fused_layer &layer = launch.layer;
  const covey_experts_problem &p = layer.problem;
  const uint32_t number = warp_number(), cols = p.hidden_size;
  const uint32_t token = number / cols, col = number % cols;
  const bool has_element = token < p.choices.tokens;
  if (has_element && launch.down_fits_l2) prefetch_down<Element>(p, token, col);
  begin_launch(false);
  if (!has_element) return;

  Real<Element> sum = 0;
  for (int nth = 0; nth < p.choices.top_k; ++nth) {
    const int64_t expert = covey_chosen(&p.choices, token, nth);
    if (is_skipped(p.choices, expert)) continue;
    sum += load_weight<Real<Element>>(p.weights, layer.weights_dtype, token, nth) *
           project<Element>(p.down, p.down_bias, expert, col, covey_input_of(layer.activated),
                            token * p.choices.top_k + nth, p.width);
  }
  if (lane_index() == 0) store_one<Element>(p.out, token, col, sum);
}
