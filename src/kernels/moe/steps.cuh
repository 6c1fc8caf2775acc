/* What the plain steps share with those that quantise. */
#pragma once

#include "kernels/moe/common.cuh"

/* A thread's run: its warp has one piece of a row. */
struct Spot {
  int64_t row;
  int col;
};

template <int RUN>
DEVICE Spot spot_of(const covey_step_launch &launch, int64_t piece) {
  const int64_t row = piece / launch.pieces;
  return {row, (static_cast<int>(piece - row * launch.pieces) * 32 + lane_index()) * RUN};
}

/* The gate and up values behind a run of the activation. Both layouts lie in two runs of the
 * projection; without gating, up is 1 and has no place. */
template <class Element, int RUN>
struct GateAndUp {
  using Half = Run<Element, RUN>;
  Accumulator<Element> gate[RUN], up[RUN];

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

  /* It overwrites `up`. */
  DEVICE Half activated(const covey_gate &how) {
    with_gate(how, [&](covey_activation activation, covey_gate_clamp clamp) {
#pragma unroll
      for (int at = 0; at < RUN; ++at) up[at] = activate_gated(activation, clamp, gate[at], up[at]);
    });
    return Half::rounded(up);
  }

  DEVICE void store(const covey_step &step, int64_t row, int col) const {
    const covey_gating gating = step.gate.gating;
    Accumulator<Element> values[2 * RUN];
#pragma unroll
    for (int at = 0; at < 2 * RUN; ++at) {
      const Accumulator<Element> mixed = at % 2 ? up[at / 2] : gate[at / 2];
      const Accumulator<Element> apart = at / RUN ? up[at % RUN] : gate[at % RUN];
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
