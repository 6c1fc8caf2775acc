/* How the kernels apply all that attention/scores.h describes. They know only the hooks of
 * GenericScores, Sm90Scores and Sm90ModScores. A step's hooks get a lane's COUNT values, which
 * belong to the warp's rows and to the 2 * COUNT keys from `key` on.
 *
 *   forward:   from_products, hide and weigh in each step; then normalise and store_lse
 *   backward:  differentiate and hide in each step; then scale_gradient
 *
 * Dropout's gain is left out of the steps, and multiplies the results. So the backward pass divides
 * each delta by it. */
#pragma once

#include "kernels/attention/score_mod.cuh"
#include "kernels/common/sm90_ptx.cuh"

/* What the backward pass needs of a query. */
template <class Accum>
struct QueryTerms {
  Accum lse, delta, remainder;
};

/* Makes the output, of a softmax whose exponents are log2_factor * largest in bits. */
template <int COUNT, class Accum>
DEVICE void add_sinks_and_normalise(const RowMasks &rows, Softmax<Accum> &softmax, Accum *accum,
                                    Accum log2_factor, Accum gain) {
  softmax.add_up_quads();
  Accum kept[2] = {gain, gain};
  if (rows.has_extras && rows.table.arrays_at) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Accum sink =
          rows.operands().of_head(&covey_score_arrays::sinks, rows.operands().arrays().sinks_dtype,
                                  rows.own_row(half).head, MINUS_INFINITY<Accum>);
      kept[half] *= softmax.add_sink(half, sink * (Accum(COVEY_LOG2_E) / log2_factor), log2_factor);
    }
  }
  softmax.template normalise<COUNT>(accum, kept);
}

/* After normalise. Two lanes of a quad write a row each. `unit` turns a score into natural units.
 */
template <bool HAS_REMAINDER, class Accum>
DEVICE void store_lse(const RowMasks &rows, const Softmax<Accum> &softmax, Accum unit) {
  const int half = lane_index() % 4;
  const Operands operands = rows.operands();
  const covey_output &to = rows.record.lse;
  Accum *remainders = HAS_REMAINDER ? operands.own<Accum>(&covey_score_arrays::remainder) : nullptr;
  if ((!to.data && !remainders) || half > 1) return;
  const Row row =
      row_in_record(rows.record, rows.tile, rows.band, rows.top + lane_index() / 4 + 8 * half);
  const Accum largest = half ? softmax.largest[1] : softmax.largest[0];
  const Accum rest = log(half ? softmax.total[1] : softmax.total[0]), lse = largest * unit + rest;
  if (!row.exists) return;
  if (to.data)
    in_global_memory(
        static_cast<Accum *>(to.data))[operands.place_in(to, rows.table.strides.lse, row)] = lse;
  if (remainders)
    remainders[int64_t{row.head} * rows.record.queries + row.token] =
        isinf(lse) ? 0 : (largest - lse) + rest;
}

/* ---- The generic kernels, whose scores are in natural units ---- */

/* Where a step lies, and whether a bias changes it. */
struct GenericStep {
  int key;
  bool is_biased;
  int column_head = 0;
};

template <class Accum>
struct GenericScores {
  static constexpr Accum SOFTMAX_FACTOR = COVEY_LOG2_E;
  const double &softcap, &scale;
  const RowMasks masks;

  /* `top` is the warp's first row. */
  DEVICE GenericScores(const covey_attention_table &table, const covey_attention_record &record,
                       const covey_attention_tile &tile, int top)
      : softcap(table.softcap), scale(record.scores.scale), masks{table, record, tile, 0, top} {}

  DEVICE GenericScores(const covey_attention_table &table, const covey_backward_record &record,
                       const covey_attention_tile &tile, int top)
      : softcap(table.softcap), scale(record.scale),
        masks{table, record.first, tile, 0, top, true, table.rows_are_keys} {}

  /* Turns q . k into scores. Both passes round them alike. */
  template <int COUNT>
  DEVICE void from_products(Accum *scores, GenericStep step) const {
    saturate<COUNT>(scores);
    scale_and_shift<COUNT>(scores, step);
  }

  template <int COUNT>
  DEVICE void hide(Accum *scores, int key) const {
    masks.hide<COUNT>(scores, key);
  }

  /* Turns scores into the weights that multiply V. */
  template <int COUNT>
  DEVICE void weigh(Softmax<Accum> &softmax, Accum *scores, int key) const {
    softmax.template weigh<COUNT, false>(scores, SOFTMAX_FACTOR);
    drop<COUNT>(scores, key);
  }

  template <int COUNT>
  DEVICE void drop(Accum *weights, int key) const {
    const ScoreMod<Accum> mod = {masks, 0};
    if (drops())
      mod.template drop<COUNT>(weights, key, mod.row_words(dropout_state_of(masks.operands())));
  }

  /* Whether from_products only multiplies by `scale`, and nothing is dropped. */
  DEVICE bool only_scales() const {
    if (softcap > 0 || drops()) return false;
    const Operands operands = masks.operands();
    return !masks.table.arrays_at ||
           !(operands.arrays().bias.data || operands.arrays().slopes.data);
  }

  /* Once for each row, after its last step. */
  template <int COUNT>
  DEVICE void normalise(Softmax<Accum> &softmax, Accum *accum) const {
    add_sinks_and_normalise<COUNT>(masks, softmax, accum, SOFTMAX_FACTOR, gain());
  }

  DEVICE void store_lse(const Softmax<Accum> &softmax) const {
    ::store_lse<true>(masks, softmax, Accum(1));
  }

  enum Wanted { OF_PRODUCTS, OF_VALUES, OF_BIAS };

  /* Turns q . k into the weights' exponents, and d_out . v into what a weight multiplies on its way
   * into the wanted gradient. terms(at) are the QueryTerms of value `at`. */
  template <int COUNT, class Terms>
  DEVICE void differentiate(Accum *scores, Accum *slopes, GenericStep step, Wanted wanted,
                            Terms terms) const {
    const ScoreMod<Accum> mod = {masks, step.column_head};
    const Accum share = wanted == OF_VALUES ? 0 : reciprocal(gain());
    if (wanted == OF_VALUES) {
#pragma unroll
      for (int at = 0; at < COUNT; ++at) slopes[at] = 1;
    }
    if (drops())
      mod.template drop<COUNT>(slopes, step.key, mod.row_words(dropout_state_of(masks.operands())));
    saturate<COUNT>(scores);
    if (wanted != OF_VALUES) {
      const bool bends = softcap > 0 && wanted == OF_PRODUCTS;
#pragma unroll
      for (int at = 0; at < COUNT; ++at) {
        const Accum bend = bends ? scores[at] : 0;
        slopes[at] = (slopes[at] - share * terms(at).delta) * (1 - bend * bend);
      }
    }
    scale_and_shift<COUNT>(scores, step);
#pragma unroll
    for (int at = 0; at < COUNT; ++at) {
      const QueryTerms<Accum> own = terms(at);
      scores[at] = at_most_zero((scores[at] - origin_for(own.lse)) - own.remainder);
    }
  }

  /* Finishes d_q or d_k; or, if `of_values`, d_v. */
  template <int COUNT>
  DEVICE void scale_gradient(Accum *accum, bool of_values) const {
    masks.scale_or_clear<COUNT>(accum, gain() * (of_values ? Accum(1) : static_cast<Accum>(scale)));
  }

  DEVICE Accum gain() const { return drops() ? ScoreMod<Accum>{masks, 0}.gain() : 1; }

private:
  DEVICE bool drops() const { return masks.table.arrays_at && ScoreMod<Accum>{masks, 0}.drops(); }

  template <int COUNT>
  DEVICE void saturate(Accum *scores) const {
    if (!(softcap > 0)) return;
    const auto inner = static_cast<Accum>(scale / softcap);
#pragma unroll
    for (int at = 0; at < COUNT; ++at) scores[at] = tanh(inner * scores[at]);
  }

  template <int COUNT>
  DEVICE void scale_and_shift(Accum *scores, GenericStep step) const {
    const ScoreMod<Accum> mod = {masks, step.column_head};
    const auto factor = static_cast<Accum>(softcap > 0 ? softcap : scale);
    scale_products<COUNT>(scores, factor);
    if (step.is_biased) mod.template add_bias<COUNT>(scores, step.key);
    if (masks.table.arrays_at && masks.operands().arrays().slopes.data)
      mod.template add_alibi<COUNT>(scores, step.key);
  }
};

/* ---- The plain sm90 kernels, whose exponents are in bits ---- */

/* LOWERS is for the softmax's short cut, which wants scores scaled and lowered before it sees them.
 * Otherwise the softmax scales them, in an instruction that it needs anyway. */
template <bool LOWERS = false>
struct Sm90Scores {
  RowMasks masks;
  const f32 log2_factor = masks.record.scores.sm90.factor;
  const f32 cap_scale = masks.record.scores.sm90.cap_scale; /* 0 without a softcap. */

  /* What a score is multiplied by on its way into an exponent. */
  DEVICE f32 softmax_factor() const { return LOWERS ? 1 : log2_factor; }

  /* Whether a step of `count` keys has nothing for the warp to cap or hide. */
  DEVICE bool is_plain(int key, int count) const {
    return cap_scale == 0 && masks.all_see(key, count);
  }

  template <int COUNT, bool IS_PLAIN = false>
  DEVICE void from_products(f32 *scores, int /* key */, const Softmax<f32> &softmax) const {
    const bool caps = !IS_PLAIN && cap_scale != 0;
    const f32 lowering[2] = {softmax.lowering(0), softmax.lowering(1)};
    if constexpr (LOWERS) {
      const f32 factor = caps ? cap_scale : log2_factor;
      const f32 addends[2] = {caps ? 0 : -lowering[0], caps ? 0 : -lowering[1]};
#pragma unroll
      for (int at = 0; at < COUNT; ++at) scores[at] = fma(scores[at], factor, addends[half_of(at)]);
    }
    if (caps) cap<COUNT>(scores, lowering);
  }

  template <int COUNT>
  DEVICE void cap(f32 *scores, const f32 (&lowering)[2]) const {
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

  /* The backward pass repeats the roundings of `largest` on its way into lse: see round_as_lse. */
  template <int COUNT>
  DEVICE void normalise(Softmax<f32> &softmax, f32 *accum) const {
    for (f32 &largest : softmax.largest) largest = rounded_product(largest, softmax_factor());
    add_sinks_and_normalise<COUNT>(masks, softmax, accum, 1.F, 1.F);
  }

  DEVICE void store_lse(const Softmax<f32> &softmax) const {
    ::store_lse<false>(masks, softmax, f32(1 / COVEY_LOG2_E));
  }

  static DEVICE float2 for_steps(Operands /* operands */, QueryTerms<f32> terms) {
    return {terms.lse * f32(COVEY_LOG2_E), terms.delta};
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
