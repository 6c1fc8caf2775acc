/* The steps that apply the activation, and work out its gradients. */
#pragma once

#include "kernels/moe/moves.cuh"

/* The gate and up values behind a run of the activation. Both layouts lie in two runs of the
 * projection; without gating, up is 1 and has no place. */
template <class Element, int RUN>
struct GateAndUp {
  using Half = Run<Element, RUN>;
  Real<Element> gate[RUN], up[RUN];

  static DEVICE GateAndUp load(const covey_step &step, int64_t row, int col) {
    const covey_gating gating = step.gate.gating;
    const bool has_up = gating != COVEY_GATE_NONE, is_mixed = gating == COVEY_GATE_INTERLEAVED;
    const Half first = Half::load(step.from, row, covey_gate_col(gating, col));
    const Half halves[] = {first,
                           has_up ? Half::load(step.from, row, second_col(step, col)) : first};
    GateAndUp both;
#pragma unroll
    for (int at = 0; at < RUN; ++at) {
      both.gate[at] = is_mixed ? halves[2 * at / RUN][2 * at % RUN] : first[at];
      both.up[at] = is_mixed ? halves[(2 * at + 1) / RUN][(2 * at + 1) % RUN] : halves[1][at];
      if (!has_up) both.up[at] = 1;
    }
    return both;
  }

  DEVICE void store(const covey_step &step, int64_t row, int col) const {
    const covey_gating gating = step.gate.gating;
    Real<Element> values[2 * RUN];
#pragma unroll
    for (int at = 0; at < 2 * RUN; ++at) {
      const Real<Element> mixed = at % 2 ? up[at / 2] : gate[at / 2];
      const Real<Element> apart = at / RUN ? up[at % RUN] : gate[at % RUN];
      values[at] = gating == COVEY_GATE_INTERLEAVED ? mixed : apart;
    }
    Half::rounded(values).store(step.to, row, covey_gate_col(gating, col));
    if (gating != COVEY_GATE_NONE)
      Half::rounded(values + RUN).store(step.to, row, second_col(step, col));
  }

private:
  static DEVICE int64_t second_col(const covey_step &step, int col) {
    return step.gate.gating == COVEY_GATE_INTERLEAVED ? 2 * col + RUN : step.cols + col;
  }
};

template <class Element, int RUN>
DEVICE void activate(const covey_step_launch &launch) {
  const covey_step &step = launch.step;
  const Spot spot = spot_of<RUN>(launch, warp_number());
  if (spot.row >= covey_live_rows(&step.route) || spot.col >= step.cols) return;
  auto both = GateAndUp<Element, RUN>::load(step, spot.row, spot.col);
  with_activation(step.gate.activation, [&](covey_activation activation) {
#pragma unroll
    for (int at = 0; at < RUN; ++at) both.up[at] *= covey_activate(activation, both.gate[at]);
  });
  Run<Element, RUN>::rounded(both.up).store(step.to, spot.row, spot.col);
}

/* A run of d_activated, which may be wider than Element: see covey_d_activated_dtype. */
template <class Element, int RUN>
struct ActivatedGradient {
  using Stored = cuda::std::conditional_t<is_f16<Element>, f32, Element>;
  static constexpr int LENGTH = RUN == 1 ? 1 : ALIGNED_RUN<Stored>;
  Run<Stored, LENGTH> parts[RUN / LENGTH] = {};

  DEVICE ActivatedGradient(covey_input from, int64_t row, int col) {
    if (!from.data) return;
#pragma unroll
    for (int at = 0; at < RUN; at += LENGTH)
      parts[at / LENGTH] = Run<Stored, LENGTH>::load(from, row, col + at);
  }

  DEVICE Real<Element> operator[](int at) const { return parts[at / LENGTH][at % LENGTH]; }
};

/* Returns the run's part of the routing weight's gradient. */
template <class Element, int RUN>
DEVICE Real<Element> activate_run_backward(const covey_step &step, int64_t row, int col,
                                           Real<Element> weight) {
  using Part = Run<Element, RUN>;
  const covey_step_gradients &g = step.gradients;
  auto both = GateAndUp<Element, RUN>::load(step, row, col);
  const ActivatedGradient<Element, RUN> given(g.d_activated, row, col);
  Real<Element> weighted[RUN], d_weight = 0;
  with_activation(step.gate.activation, [&](covey_activation activation) {
#pragma unroll
    for (int at = 0; at < RUN; ++at) {
      const Real<Element> opened = covey_activate(activation, both.gate[at]);
      const Real<Element> activated = opened * both.up[at], d_activated = weight * given[at];
      d_weight += given[at] * activated;
      weighted[at] = weight * activated;
      both.gate[at] = d_activated * (covey_slope(activation, both.gate[at]) * both.up[at]);
      both.up[at] = d_activated * opened;
    }
  });
  if (g.weighted.data) Part::rounded(weighted).store(g.weighted, row, col);
  if (step.to.data) both.store(step, row, col);
  return d_weight;
}

/* A warp has a whole row, over which it sums the routing weight's gradient. */
template <class Element, int RUN>
DEVICE void activate_backward(const covey_step_launch &launch) {
  const covey_step &step = launch.step;
  const covey_step_gradients &g = step.gradients;
  const int64_t row = warp_number();
  if (row >= covey_choice_count(&step.route.choices)) return;
  const uint32_t choice = step.route.order[row], top_k = step.route.choices.top_k;
  const uint32_t token = choice / top_k, nth = choice % top_k;
  Real<Element> d_weight = 0;
  if (row < covey_live_rows(&step.route)) {
    const auto weight = load_weight<Real<Element>>(step.weights, step.weights_dtype, token, nth);
    Real<Element> part = 0;
#pragma unroll 1
    for (int col = lane_index() * RUN; col < step.cols; col += 32 * RUN) {
      part += activate_run_backward<Element, RUN>(step, row, col, weight);
      /* 16-bit factors hide what a lane's 65,536 runs can lose, and leave no register. */
      if constexpr (sizeof(Element) > 2) hand_over(part, d_weight);
    }
    hand_over(part, d_weight);
    const int64_t expert = g.hidden_size ? covey_chosen(&step.route.choices, token, nth) : 0;
    for (int col = lane_index(); col < g.hidden_size; col += 32) {
      part += load_one<Element>(g.d_out, token, col) * load_one<Element>(g.down_bias, expert, col);
      hand_over(part, d_weight);
    }
  } else {
    if (is_in_doubt(step.route, token, nth)) d_weight = NAN;
    GateAndUp<Element, RUN> both;
#pragma unroll
    for (int at = 0; at < RUN; ++at) both.gate[at] = both.up[at] = d_weight;
    for (int col = lane_index() * RUN; col < step.cols && step.to.data; col += 32 * RUN)
      both.store(step, row, col);
  }
  d_weight = warp_sum(d_weight);
  if (g.d_weights.data && lane_index() == 0)
    store_weight(g.d_weights, step.weights_dtype, token, nth, d_weight);
}
