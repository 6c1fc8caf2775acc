/* The hooks of scores.cuh for the sm90 score_mod kernels, whose scores are in natural units. */
#pragma once

#include "kernels/attention/keys.cuh"
#include "kernels/attention/mapped_bias.cuh"
#include "kernels/attention/query_terms.cuh"

/* What the producer works out for a tile, ahead of the consumers. */
struct TileMods : StepMap {
  bool is_mapped; /* Whether TMA loads the bias of the steps that it changes. */
  uint64_t dropout_state;
};

/* After `begin`, the caller takes `step` for as long as that is below the end. It calls `prepare`
 * while the step's first products run, which is when a warp has time to spare. */
template <class Element, class Shared>
struct Sm90ModScores {
  static constexpr int SCORES = Shared::KEYS / 2;
  static constexpr bool ROWS_ARE_KEYS = covey_rows_are_keys(Shared::PASS);
  /* Drawing early costs an instruction for each weight, and pays where few warps hide latency. */
  static constexpr bool DRAWS_EARLY = Shared::IS_ALONE;

  const RowMasks masks;
  Shared &shared;
  typename Shared::BiasRing &slots;
  int column_head = 0, step = 0, end_step = 0;
  /* What the prepared step needs. Looking each up when it is needed would wait for them in turn. */
  enum Need { CAPS = 1, ALIBI = 2, DROPS = 4, IS_MAPPED = 8, IS_BIASED = 16, SHIFTS = 32 };
  int needs = 0;
  ScoreMod<f32>::RowWords own_words = {};
  uint32_t kept[(SCORES + 31) / 32] = {};

  static constexpr f32 TO_BITS = COVEY_LOG2_E;

  /* Going forward, the softmax applies the scale too, unless something must be added after that. */
  DEVICE bool shifts() const { return mod().arrays().bias.data || mod().arrays().slopes.data; }
  DEVICE f32 unit() const { return shifts() ? 1 : factor(); }
  DEVICE f32 softmax_factor() const { return unit() * TO_BITS; }

  /* For the shown steps from `first` up to `end`. */
  DEVICE void begin(int head, int first, int end) {
    needs = warp_uniform(
        (cap_scale() != 0 ? CAPS : 0) | (masks.operands().arrays().slopes.data ? ALIBI : 0) |
        (mod().drops() ? DROPS : 0) | (map().is_mapped ? IS_MAPPED : 0) | (shifts() ? SHIFTS : 0));
    column_head = head, end_step = end;
    step = warp_uniform(min(map().next(first), end));
    if (!(needs & DROPS)) return;
    if constexpr (Shared::PARKS_WORDS) {
      shared.parked_words[thread_index()] = mod().row_words(map().dropout_state);
    } else {
      own_words = mod().row_words(map().dropout_state);
    }
  }

  DEVICE void prepare(int key) {
    needs = warp_uniform((needs & ~IS_BIASED) | (map().changes(step) ? IS_BIASED : 0));
    step = warp_uniform(min(map().next(step + 1), end_step));
    if (DRAWS_EARLY && (needs & DROPS)) {
      for (uint32_t &bits : kept) bits = 0;
      mod().template draw<SCORES>(key, words(), [&](int at, bool keeps) {
        /* Opaque, or the compiler would put the draws off until their use. */
        asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p or.b32 %0, %0, %2; }"
                     : "+r"(kept[at / 32])
                     : "r"(static_cast<int>(keeps)), "r"(1U << at % 32));
      });
    }
    if (has_slot()) wait(&shared.bias_full[slots.stage()], slots.phase());
  }

  template <int COUNT>
  DEVICE void from_products(f32 *scores, int key, const Softmax<f32> & /* softmax */) {
    if (needs & CAPS) {
#pragma unroll
      for (int at = 0; at < COUNT; ++at) scores[at] = rough_tanh(scores[at] * cap_scale());
    }
    if (needs & SHIFTS) scale_and_shift(scores, key);
  }

  template <int COUNT>
  DEVICE void hide(f32 *scores, int key) const {
    masks.hide<COUNT>(scores, key);
  }

  template <int COUNT>
  DEVICE void weigh(Softmax<f32> &softmax, f32 *scores, int key) const {
    softmax.weigh<COUNT, true>(scores, needs & SHIFTS ? TO_BITS : factor() * TO_BITS);
    drop(scores, key);
  }

  template <int COUNT>
  DEVICE void normalise(Softmax<f32> &softmax, f32 *accum) const {
    for (f32 &largest : softmax.largest) largest = rounded_product(largest, unit());
    add_sinks_and_normalise<COUNT>(masks, softmax, accum, TO_BITS, mod().gain());
  }

  DEVICE void store_lse(const Softmax<f32> &softmax) const {
    ::store_lse<true>(masks, softmax, 1.F);
  }

  /* An lse in bits, which stays finite however low it is. */
  static DEVICE float2 for_steps(Operands operands, QueryTerms<f32> terms) {
    constexpr f32 LOWEST = -0x1p100F;
    const f32 lse = origin_for(terms.lse);
    return {(lse < LOWEST ? LOWEST : lse) * TO_BITS,
            terms.delta * reciprocal(static_cast<f32>(operands.arrays().dropout.gain))};
  }

  /* As in Sm90Scores. `is_large` if an lse is so large that its roundings matter. */
  template <class Each>
  DEVICE void differentiate(f32 *scores, f32 *slopes, int key, bool is_large, Each each) {
    drop(slopes, key);
    /* The usual steps take no further branch. */
    if (__builtin_expect(
            !is_large && !(needs & (CAPS | ALIBI)) && (has_slot() || !(needs & IS_BIASED)), true)) {
      const f32 to_bits = TO_BITS * (has_slot() ? 1 : factor());
      if (has_slot()) apply_slot(scores, factor());
      each([&](f32 &score, f32 &slope, f32 lse, f32 delta) {
        score = fma(score, to_bits, -lse);
        slope -= delta;
      });
      return;
    }
    each([&](f32 & /* score */, f32 &slope, f32 /* lse */, f32 delta) { slope -= delta; });
    if (needs & CAPS) {
#pragma unroll
      for (int at = 0; at < SCORES; ++at) {
        scores[at] = rough_tanh(scores[at] * cap_scale());
        slopes[at] *= fma(-scores[at], scores[at], 1.F);
      }
    }
    scale_and_shift(scores, key);
    if (is_large) {
      lower_exactly(scores, key);
    } else {
      each([&](f32 &score, f32 & /* slope */, f32 lse, f32 /* delta */) {
        score = fma(score, TO_BITS, -lse);
      });
    }
  }

  /* Clears the values whose weights are dropped. */
  DEVICE void drop(f32 *values, [[maybe_unused]] int key) const {
    if (!(needs & DROPS)) return;
    if constexpr (DRAWS_EARLY) {
#pragma unroll
      for (int at = 0; at < SCORES; ++at)
        values[at] = kept[at / 32] >> at % 32 & 1 ? values[at] : 0;
    } else {
      mod().template drop<SCORES>(values, key, words());
    }
  }

  template <int COUNT>
  DEVICE void scale_gradient(f32 *accum, bool of_values) const {
    masks.scale_or_clear<COUNT>(
        accum,
        mod().gain() * (of_values ? 1 : static_cast<f32>(covey_backward_of(&masks.record)->scale)));
  }

private:
  DEVICE ScoreMod<f32> mod() const { return {masks, column_head}; }
  DEVICE const TileMods &map() const { return shared.map_of(masks.tile); }
  DEVICE ScoreMod<f32>::RowWords words() const {
    if constexpr (Shared::PARKS_WORDS) return shared.parked_words[thread_index()];
    return own_words;
  }
  DEVICE f32 factor() const { return masks.record.scores.sm90.factor; }
  DEVICE f32 cap_scale() const { return masks.record.scores.sm90.cap_scale; }
  DEVICE bool has_slot() const { return (needs & IS_BIASED) && (needs & IS_MAPPED); }

  DEVICE void apply_slot(f32 *scores, f32 scale) {
    using Slot = typename Shared::Slot;
    const uint32_t slot = slots.take().stage();
    const uint32_t address = shared_address(shared.bias_slot(slot)) + masks.band * Slot::BAND_BYTES;
    if (mod().arrays().bias_dtype == COVEY_DTYPE_DEFAULT) {
      Slot::template scale_and_bias<uint8_t>(scores, scale, address, masks.top);
    } else {
      Slot::template scale_and_bias<Element>(scores, scale, address, masks.top);
    }
    __syncwarp();
    release(&shared.bias_empty[slot]);
  }

  DEVICE void scale_and_shift(f32 *scores, int key) {
    scale_products<SCORES>(scores, factor());
    if (has_slot()) apply_slot(scores, 1);
    if (Shared::IS_ALONE && (needs & IS_BIASED) && !has_slot())
      mod().template add_bias<SCORES, false>(scores, key);
    if (needs & ALIBI) mod().template add_alibi<SCORES>(scores, key);
  }

  /* Turns scores into exponents in bits, with each lse as it was stored, and its remainder. */
  DEVICE void lower_exactly(f32 *scores, int key) const {
    /* Each query has two values, or SCORES / 2. A real loop keeps this rare way short. */
#pragma unroll 1
    for (int own = 0; own < (ROWS_ARE_KEYS ? SCORES / 2 : 2); ++own) {
      const Row query = ROWS_ARE_KEYS
                            ? TileKeys{masks.tile}.row(column_head, key,
                                                       lane_index() % 4 * 2 + own / 2 * 8 + own % 2)
                            : row_in_record(masks.record, masks.tile, masks.band,
                                            masks.top + lane_index() / 4 + 8 * own);
      const QueryTerms<f32> terms = lse_terms<f32>(masks.operands(), ROWS_ARE_KEYS, query);
#pragma unroll
      for (int at = 0; at < SCORES; ++at) {
        if ((ROWS_ARE_KEYS ? at / 4 * 2 + at % 2 : half_of(at)) == own)
          scores[at] =
              at_most_zero((scores[at] - origin_for(terms.lse)) - terms.remainder) * TO_BITS;
      }
    }
  }
};
