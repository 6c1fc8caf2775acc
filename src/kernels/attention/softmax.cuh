/* The online softmax, on scores in the layout that gemm/epilogue.cuh describes: a lane has parts of
 * two rows, and the four lanes of a quad share them. */
#pragma once

#include <cuda/std/limits>

#include "kernels/attention/tile.cuh"

template <class Accum>
constexpr Accum MINUS_INFINITY = -cuda::std::numeric_limits<Accum>::infinity();

DEVICE f32 power_of_two(f32 exponent) {
  f32 power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}

DEVICE f64 power_of_two(f64 exponent) { return exp2(exponent); }

/* Division proper would call a function, and a call keeps products from overlapping. */
DEVICE f32 reciprocal(f32 value) { return __fdividef(1, value); }
DEVICE f64 reciprocal(f64 value) { return 1 / value; }

/* For a weight's exponent. Unlike fmin, it keeps a NaN. */
template <class Accum>
DEVICE Accum at_most_zero(Accum exponent) {
  return exponent > 0 ? 0 : exponent;
}

/* What a row's scores are lowered by, given their largest or their lse. Where all are -infinity,
 * the weights must become 0, not NaN. */
template <class Accum>
DEVICE Accum origin_for(Accum largest) {
  return largest == MINUS_INFINITY<Accum> ? 0 : largest;
}

/* Of exp(factor * score), where factor > 0. */
template <class Accum>
struct Softmax {
  /* What weights are relative to: a row's largest score, or one not far below it. */
  Accum largest[2] = {MINUS_INFINITY<Accum>, MINUS_INFINITY<Accum>};
  Accum total[2] = {};  /* Of this lane's weights. */
  Accum shrink[2] = {}; /* What the latest step multiplied all earlier weights by. */

  /* Whether its rounding is too small to matter. */
  static DEVICE bool is_modest(Accum offset) { return fabs(offset) <= 1024; }

  DEVICE void raise_largest(int half, Accum to, Accum log2_factor) {
    shrink[half] = to == largest[half] ? 1 : power_of_two((largest[half] - to) * log2_factor);
    largest[half] = to;
    total[half] *= shrink[half];
  }

  /* Turns scores into weights, of which a row's largest is 1. FUSED saves a subtraction for each
   * score, and costs the rounding of log2_factor * largest while that is small. */
  template <int COUNT, bool FUSED>
  DEVICE void weigh(Accum *scores, Accum log2_factor) {
    Accum peaks[2] = {largest[0], largest[1]}, offsets[2];
#pragma unroll
    for (int at = 0; at < COUNT; ++at) peaks[half_of(at)] = fmax(peaks[half_of(at)], scores[at]);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Accum &peak = peaks[half];
      peak = fmax(peak, __shfl_xor_sync(ALL_LANES, peak, 1));
      peak = fmax(peak, __shfl_xor_sync(ALL_LANES, peak, 2));
      raise_largest(half, peak, log2_factor);
      peak = origin_for(peak);
      offsets[half] = peak * log2_factor;
    }
    if (!FUSED || __any_sync(ALL_LANES, !is_modest(offsets[0]) || !is_modest(offsets[1]))) {
      /* Row by row, since a band's spare rows hold anything and must not sway the others' bits. */
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const bool fuses = FUSED && is_modest(offsets[half]);
        peaks[half] = fuses ? 0 : peaks[half];
        offsets[half] = fuses ? offsets[half] : 0;
      }
#pragma unroll
      for (int at = 0; at < COUNT; ++at) scores[at] -= peaks[half_of(at)];
    }
#pragma unroll
    for (int at = 0; at < COUNT; ++at) {
      scores[at] = power_of_two(fma(scores[at], log2_factor, -offsets[half_of(at)]));
      total[half_of(at)] += scores[at];
    }
  }

  /* The next two are a short cut for a softmax whose log2_factor is 1. The caller takes this from
   * each score, and they weigh against earlier steps' largest, which saves finding this step's and
   * shrinking the accumulators. */
  DEVICE Accum lowering(int half) const { return is_modest(largest[half]) ? largest[half] : 0; }

  /* Returns false if any of the warp's weights grew too large, or a row has no modest largest score
   * yet. Then nothing is counted. The band has `rows_left` rows from
   * the lane's first on; its spare rows hold anything, and have no say. */
  template <class Element, int COUNT>
  DEVICE bool weigh_lowered(f32 *scores, uint32_t (&weights)[COUNT / 8][4], int rows_left) {
    constexpr f32 MOST = 4096; /* Well within f16. */
    f32 added[2] = {};
#pragma unroll
    for (int at = 0; at < COUNT; at += 2) {
      const f32 low = power_of_two(scores[at]), high = power_of_two(scores[at + 1]);
      added[half_of(at)] = at < 4 ? low + high : added[half_of(at)] + (low + high);
      weights[at / 8][at / 2 % 4] = round_pair<Element>(low, high);
    }
    /* Without short circuits, which would become branches. */
    const auto passes = [&](int half) {
      return int{8 * half >= rows_left} |
             (int{added[half] <= MOST} & int{is_modest(largest[half])});
    };
    if (__all_sync(ALL_LANES, passes(0) & passes(1))) {
      total[0] += added[0];
      total[1] += added[1];
      return true;
    }
    return false;
  }

  template <int COUNT>
  DEVICE void undo_lowering(f32 *scores) const {
#pragma unroll
    for (int at = 0; at < COUNT; ++at) scores[at] += lowering(half_of(at));
  }

  template <int COUNT>
  DEVICE void shrink_accum(Accum *accum) const {
#pragma unroll
    for (int at = 0; at < COUNT; ++at) accum[at] *= shrink[half_of(at)];
  }

  /* After a row's last step. Every lane of a quad then has its whole total. */
  DEVICE void add_up_quads() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      total[half] += __shfl_xor_sync(ALL_LANES, total[half], 1);
      total[half] += __shfl_xor_sync(ALL_LANES, total[half], 2);
    }
  }

  /* Counts one more score, which has no value. Returns what the row's accumulators shrink by. */
  DEVICE Accum add_sink(int half, Accum sink, Accum log2_factor) {
    if (sink == MINUS_INFINITY<Accum>) return 1;
    const bool has_seen = total[half] != 0;
    raise_largest(half, fmax(largest[half], sink), log2_factor);
    total[half] += power_of_two((sink - largest[half]) * log2_factor);
    return has_seen ? shrink[half] : 0;
  }

  /* Also multiplies each row by its factor. A row that has seen no key becomes 0, even if a hidden
   * value was NaN. */
  template <int COUNT>
  DEVICE void normalise(Accum *accum, const Accum (&factors)[2]) {
    const bool is_empty[2] = {total[0] == 0 || factors[0] == 0, total[1] == 0 || factors[1] == 0};
#pragma unroll
    for (int half = 0; half < 2; ++half) shrink[half] = factors[half] * reciprocal(total[half]);
    shrink_accum<COUNT>(accum);
    if (!__any_sync(ALL_LANES, is_empty[0] || is_empty[1])) return;
#pragma unroll
    for (int at = 0; at < COUNT; ++at) accum[at] = is_empty[half_of(at)] ? 0 : accum[at];
  }
};

/* Weights as the A operand of the next product: a warp's accumulators have its layout already. */
template <class Element, int COUNT>
DEVICE void round_weights(const f32 *weights, uint32_t (&operand)[COUNT / 8][4]) {
#pragma unroll
  for (int at = 0; at < COUNT; at += 2)
    operand[at / 8][at / 2 % 4] = round_pair<Element>(weights[at], weights[at + 1]);
}
