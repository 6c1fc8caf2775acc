/* How the forward pass of the generic and decode kernels keeps a long sum exact. */
#pragma once

#include "kernels/attention/generic.cuh"

/* The second level of the output's accumulators and of the softmax's sums. It stays relative to the
 * largest scores of the last handover, so the steps between two need not touch it. */
template <class Element>
struct ForwardTotals {
  using Accum = Accumulator<Element>;
  using Outputs = BandTotals<Element>;
  Outputs &outputs;
  Softmax<Accum> earlier = {};

  DEVICE void take(Softmax<Accum> &softmax, Accum *accum, uint32_t steps) {
    catch_up(softmax, steps);
    outputs.take(accum, steps);
#pragma unroll
    for (int half = 0; half < 2; ++half) hand_over(softmax.total[half], earlier.total[half]);
  }

  DEVICE void give_back(Softmax<Accum> &softmax, Accum *accum, uint32_t steps) {
    if (!Outputs::has_taken(steps)) return;
    catch_up(softmax, steps);
    outputs.give_back(accum);
#pragma unroll
    for (int half = 0; half < 2; ++half) softmax.total[half] += earlier.total[half];
  }

private:
  DEVICE void catch_up(const Softmax<Accum> &softmax, uint32_t steps) {
#pragma unroll
    for (int half = 0; half < 2; ++half)
      earlier.raise_largest(half, softmax.largest[half], GenericScores<Accum>::SOFTMAX_FACTOR);
    if (!Outputs::has_taken(steps)) return;
    auto *totals = reinterpret_cast<Accum *>(outputs.level.memory);
#pragma unroll 1
    for (int at = 0; at < Outputs::COUNT; at += 16) earlier.template shrink_accum<16>(totals + at);
  }
};
