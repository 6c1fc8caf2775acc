/* How the kernels apply all that attention/scores.h describes. They know only these hooks, which
 * GenericScores and Sm90Scores both have. A step's hooks get a lane's COUNT values, which belong to
 * the warp's rows and to the 2 * COUNT keys from `key` on.
 *
 *   forward:   from_products, hide and weigh in each step; then normalise
 *   backward:  differentiate and hide in each step; then scale_gradient */
#pragma once

#include "kernels/attention/softmax.cuh"
#include "kernels/common/sm90_ptx.cuh"

/* What the backward pass needs of a query. */
template <class Accum>
struct QueryTerms {
  Accum lse, delta;
};

/* ---- The mask ---- */

/* Hides keys from a warp's rows. Few steps need it, so it holds little and works out the rest. */
struct RowMasks {
  const covey_mask &mask;
  const covey_attention_record &record;
  const covey_attention_tile &tile;
  int band, top;                 /* `top` is the warp's first row in the band. */
  bool hides_spare_rows = false; /* Those past the sequence's end, which most kernels just drop. */
  bool keeps_own = false;        /* For kernels that have the registers. */
  covey_key_range own[2] = {seen_by(lane_index() / 4), seen_by(lane_index() / 4 + 8)};
  covey_key_range common = {
      from_lane(own[1].first, 31),
      min(from_lane(own[0].end, 0), hides_spare_rows ? from_lane(own[1].end, 31) : COVEY_ALL_KEYS)};

  DEVICE covey_key_range seen_by_own(int half) const {
    return keeps_own ? own[half] : seen_by(lane_index() / 4 + 8 * half);
  }

  DEVICE covey_key_range seen_by(int row) const {
    const int token = row_of(record, tile, band, top + row).token;
    const covey_key_range seen =
        covey_keys_seen(mask, tile.sequence.queries, tile.sequence.keys, token);
    return {seen.first,
            hides_spare_rows && token >= tile.sequence.queries ? 0 : min(seen.end, tile.keys.end)};
  }

  /* Multiplies accumulators; but a row that sees nothing becomes 0, even if it held NaN. */
  template <int COUNT, class Accum>
  DEVICE void scale_or_clear(Accum *accum, Accum factor) const {
    const covey_key_range seen[2] = {seen_by_own(0), seen_by_own(1)};
#pragma unroll
    for (int at = 0; at < COUNT; ++at)
      accum[at] = seen[half_of(at)].end > seen[half_of(at)].first ? factor * accum[at] : 0;
  }

  /* The scores are those of COUNT * 2 keys from `key` on. */
  template <int COUNT, class Accum>
  DEVICE void hide(Accum *scores, int key) const {
    if (key >= common.first && key + 2 * COUNT <= common.end) return;
    const int own_key = key + lane_index() % 4 * 2;
    const covey_key_range seen[2] = {seen_by_own(0), seen_by_own(1)};
#pragma unroll
    for (int at = 0; at < COUNT; ++at) {
      if (column_of(at) >= seen[half_of(at)].end - own_key) scores[at] = MINUS_INFINITY<Accum>;
    }
    if (key >= common.first) return;
#pragma unroll
    for (int at = 0; at < COUNT; ++at) {
      if (column_of(at) < seen[half_of(at)].first - own_key) scores[at] = MINUS_INFINITY<Accum>;
    }
  }
};

/* In a pass whose rows are keys, the end of those that any query sees. */
DEVICE int end_of_seen_rows(const covey_attention_table &table, const covey_sequence &sequence) {
  int end = sequence.queries;
  if (table.mask.top_left) end = min(end, sequence.keys + table.mask.left);
  return end;
}

/* ---- The generic kernels, whose scores are in natural units ---- */

/* Never fused with a sum that follows. */
DEVICE f32 rounded_product(f32 a, f32 b) { return __fmul_rn(a, b); }
DEVICE f64 rounded_product(f64 a, f64 b) { return __dmul_rn(a, b); }

template <class Accum>
struct GenericScores {
  static constexpr Accum SOFTMAX_FACTOR = COVEY_LOG2_E;
  const covey_launch_scores &launch;
  const double &scale;
  const RowMasks masks;

  /* `top` is the warp's first row. */
  DEVICE GenericScores(const covey_attention_table &table, const covey_attention_record &record,
                       const covey_attention_tile &tile, int top)
      : launch(table.scores), scale(record.scores.scale), masks{table.mask, record, tile, 0, top} {}

  DEVICE GenericScores(const covey_attention_table &table, const covey_backward_record &record,
                       const covey_attention_tile &tile, int top)
      : launch(table.scores), scale(record.scale), masks{table.mask, record.first, tile, 0, top} {}

  /* Turns q . k into scores. Both passes round them alike. */
  template <int COUNT>
  DEVICE void from_products(Accum *scores, int /* key */) const {
    const double factor = scale, softcap = launch.softcap;
    if (softcap > 0) {
      const auto inner = static_cast<Accum>(factor / softcap), outer = static_cast<Accum>(softcap);
#pragma unroll
      for (int at = 0; at < COUNT; ++at)
        scores[at] = rounded_product(outer, tanh(inner * scores[at]));
    } else {
#pragma unroll
      for (int at = 0; at < COUNT; ++at)
        scores[at] = rounded_product(scores[at], static_cast<Accum>(factor));
    }
  }

  template <int COUNT>
  DEVICE void hide(Accum *scores, int key) const {
    masks.hide<COUNT>(scores, key);
  }

  /* Turns scores into the weights that multiply V. */
  template <int COUNT>
  DEVICE void weigh(Softmax<Accum> &softmax, Accum *scores, int /* key */) const {
    softmax.template weigh<COUNT, false>(scores, SOFTMAX_FACTOR);
  }

  /* Once for each row, after its last step. */
  template <int COUNT>
  DEVICE void normalise(Softmax<Accum> &softmax, Accum *accum) const {
    softmax.template normalise<COUNT>(accum);
  }

  /* Turns q . k into the weights' exponents, and d_out . v into what a weight multiplies to give
   * its product's gradient, but for the scale. terms(at) are the QueryTerms of value `at`. */
  template <int COUNT, class Terms>
  DEVICE void differentiate(Accum *scores, Accum *slopes, int key, Terms terms) const {
    from_products<COUNT>(scores, key);
    const auto inverse_cap = static_cast<Accum>(launch.softcap > 0 ? 1 / launch.softcap : 0);
#pragma unroll
    for (int at = 0; at < COUNT; ++at) {
      const Accum bend = launch.softcap > 0 ? scores[at] * inverse_cap : 0;
      slopes[at] = (slopes[at] - terms(at).delta) * (1 - bend * bend);
      scores[at] = at_most_zero(scores[at] - terms(at).lse);
    }
  }

  /* Finishes d_q or d_k; or, if `of_values`, d_v. */
  template <int COUNT>
  DEVICE void scale_gradient(Accum *accum, bool of_values) const {
    masks.scale_or_clear<COUNT>(accum, of_values ? Accum(1) : static_cast<Accum>(scale));
  }
};

/* ---- The sm90 kernels, whose exponents are in bits ---- */

/* LOWERS is for the softmax's short cut, which wants scores scaled and lowered before it sees them.
 * Otherwise the softmax scales them, in an instruction that it needs anyway. */
template <bool LOWERS = false>
struct Sm90Scores {
  const RowMasks masks;
  const f32 log2_factor = masks.record.scores.sm90.log2_factor;
  const f32 cap_scale = masks.record.scores.sm90.cap_scale; /* 0 without a softcap. */

  /* What a score is multiplied by on its way into an exponent. */
  DEVICE f32 softmax_factor() const { return LOWERS ? 1 : log2_factor; }

  template <int COUNT>
  DEVICE void from_products(f32 *scores, int /* key */, const Softmax<f32> &softmax) const {
    const bool caps = cap_scale != 0;
    const f32 lowering[2] = {softmax.lowering(0), softmax.lowering(1)};
    if constexpr (LOWERS) {
      const f32 factor = caps ? cap_scale : log2_factor;
      const f32 addends[2] = {caps ? 0 : -lowering[0], caps ? 0 : -lowering[1]};
#pragma unroll
      for (int at = 0; at < COUNT; ++at) scores[at] = fma(scores[at], factor, addends[half_of(at)]);
    }
    if (!caps) return;
#pragma unroll
    for (int at = 0; at < COUNT; ++at) {
      scores[at] = LOWERS ? fma(rough_tanh(scores[at]), log2_factor, -lowering[half_of(at)])
                          : rough_tanh(scores[at] * cap_scale);
    }
  }

  template <int COUNT>
  DEVICE void hide(f32 *scores, int key) const {
    masks.hide<COUNT>(scores, key);
  }

  /* A step that takes the short cut does not come here. */
  template <int COUNT>
  DEVICE void weigh(Softmax<f32> &softmax, f32 *scores, int /* key */) const {
    softmax.weigh<COUNT, !LOWERS>(scores, softmax_factor());
  }

  template <int COUNT>
  DEVICE void normalise(Softmax<f32> &softmax, f32 *accum) const {
    softmax.normalise<COUNT>(accum);
  }

  /* each(change) calls change(score, slope, lse in bits, delta) for all of the step's values. */
  template <class Each>
  DEVICE void differentiate(int /* key */, Each each) const {
    if (cap_scale == 0) {
      each([&](f32 &score, f32 &slope, f32 lse, f32 delta) {
        score = fma(score, log2_factor, -lse);
        slope -= delta;
      });
    } else {
      each([&](f32 &score, f32 &slope, f32 lse, f32 delta) {
        const f32 bend = rough_tanh(score * cap_scale);
        score = fma(bend, log2_factor, -lse);
        slope = (slope - delta) * fma(-bend, bend, 1.F);
      });
    }
  }

  template <int COUNT>
  DEVICE void scale_gradient(f32 *accum, bool of_values) const {
    masks.scale_or_clear<COUNT>(
        accum, of_values ? 1 : static_cast<f32>(covey_backward_of(&masks.record)->scale));
  }
};
