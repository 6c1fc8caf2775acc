/* Attention's backward pass on sm90, in the terms of attention/backward_schedule.h.
 *
 * Each of a block's two consumer warpgroups holds one band of rows and takes it through the tile's
 * columns, for each head of columns in turn. At wide dims the two share one band of keys. */

#include "kernels/attention/query_terms.cuh"
#include "kernels/attention/sm90_query_sums.cuh"
#include "kernels/common/second_level.cuh"

/* ---- Producers: the columns, and the queries' terms ---- */

/* Whether the roundings of an lse could put a weight noticeably off. */
DEVICE bool is_large_lse(f32 lse) {
  return !Softmax<f32>::is_modest(lse) && lse > MINUS_INFINITY<f32>;
}

template <class Shared>
DEVICE void load_columns(const covey_attention_table &table, Shared &shared) {
  typename Shared::Rings rings;
  produce_tiles(table, shared, [&](const covey_attention_tile &tile, auto map) {
    for_column_heads<Shared>(table, tile, [&](Operands operands, int head) {
      shared.load_steps(operands, tile, map, head, rings);
    });
  });
}

/* The warp that loads terms waits for each step's in turn, which main memory would make too slow.
 */
DEVICE void prefetch_terms(Operands operands, int head, TileKeys::Span columns) {
  const covey_backward_record &record = operands.backward();
  const covey_output &lse = record.first.lse;
  for (int at = 32 * lane_index(); at < columns.count && record.deltas; at += 32 * 32) {
    const Row query = {columns.first + at, head, true};
    prefetch_to_l2(static_cast<const f32 *>(lse.data) +
                   operands.place_in(lse, operands.strides().lse, query));
    prefetch_to_l2(static_cast<const f32 *>(record.deltas) +
                   operands.scratch_head(head) * record.first.keys + query.token);
  }
}

/* Of a step's terms in shared memory, where the four that a lane needs of each 16 lie together. */
DEVICE constexpr int place_of_column(int column) {
  return column / 16 * 16 + column % 8 / 2 * 4 + column / 8 % 2 * 2 + column % 2;
}

/* By a warp, where the columns are queries. Their terms count as part of a step's second stage. */
template <class Element, class Shared>
DEVICE void load_column_terms(const covey_attention_table &table, Shared &shared) {
  using Scores = typename Shared::template Scores<Element>;
  typename Shared::KeyRing ring;
  for (uint32_t index = 0; const covey_attention_tile *tile = posted_tile(shared, index); ++index) {
    wait_for_map(shared, index);
    const typename Shared::Map map = shared.map_of(*tile);
    const TileKeys::Span columns = TileKeys{*tile}.span();
    const int steps = Shared::steps_of(*tile);
    for_column_heads<Shared>(table, *tile, [&](Operands operands, int head) {
      prefetch_terms(operands, head, columns);
#pragma unroll 1
      for (int step = 0; (step = map.next(step)) < steps; ++step) {
        constexpr int COUNT = Shared::KEYS / 32;
        QueryTerms<f32> terms[COUNT];
        read_terms<Element, COUNT, Shared::HAS_DELTAS>(terms, operands, true, [&](int at) {
          const int column = step * Shared::KEYS + 32 * at + lane_index();
          return Row{columns.first + column, head, column < columns.count};
        });
        ring.take();
        const auto stage = ring.take();
        shared.wait_until_empty(stage);
        bool is_large = false;
#pragma unroll
        for (int at = 0; at < COUNT; ++at) {
          const float2 own = Scores::for_steps(operands, terms[at]);
          const int place = 32 * at + place_of_column(lane_index());
          shared.columns[stage.stage() / 2][0][place] = own.x;
          shared.columns[stage.stage() / 2][1][place] = own.y;
          is_large |= is_large_lse(own.x);
        }
        is_large = __any_sync(ALL_LANES, is_large);
        if (lane_index() == 0) shared.has_large_lse[stage.stage() / 2] = is_large;
        __syncwarp();
        release(&shared.full[stage.stage()]);
      }
    });
  }
}

/* By a warp, where the rows are queries. Their terms count as part of the rows. */
template <class Element, class Shared>
DEVICE void load_row_terms(const covey_attention_table &table, Shared &shared) {
  constexpr int COUNT = Shared::BANDS * COVEY_BAND_ROWS / 32;
  for (uint32_t index = 0;; ++index) {
    const covey_attention_tile *tile = posted_tile(shared, index);
    const uint32_t buffer = index % Shared::BUFFERS;
    float2 own[COUNT] = {};
    if (tile) {
      const Operands operands = operands_of(table, tile->sequence);
      QueryTerms<f32> terms[COUNT];
      read_terms<Element, COUNT, Shared::HAS_DELTAS>(terms, operands, false, [&](int at) {
        return row_in_record(operands.record, *tile, at / 2, at % 2 * 32 + lane_index());
      });
#pragma unroll
      for (int at = 0; at < COUNT; ++at)
        own[at] = Shared::template Scores<Element>::for_steps(operands, terms[at]);
    }
    wait(&shared.out_full[buffer], (index / Shared::BUFFERS + 1) % 2); /* The buffer's last tile. */
#pragma unroll
    for (int at = 0; at < COUNT; ++at) shared.row_terms[buffer][32 * at + lane_index()] = own[at];
    __syncwarp();
    release(&shared.rows_full[buffer]);
    if (!tile) return;
  }
}

/* ---- Consumers ---- */

/* Which gradients of its rows' two operands a warpgroup finds. */
enum Role { FIRST_GRADIENT = 1, SECOND_GRADIENT, BOTH_GRADIENTS };

/* Where two warpgroups share a band, each warp of the one hands its weights to the other's warp of
 * the same rows. */
template <class Shared>
struct Handover {
  static constexpr int FREE = FIRST_SPARE_BARRIER,
                       FULL = FREE + 4; /* The first of four named barriers. */
  Shared &shared;

  DEVICE void ask() const { arrive_at<64>(FREE + warp_in_band()); }

  DEVICE void give(const f32 *weights) const {
    sync_threads<64>(FREE + warp_in_band());
#pragma unroll
    for (int at = 0; at < Shared::KEYS / 2; at += 4)
      shared.handed[at / 4][thread_index() % 128] = {weights[at], weights[at + 1], weights[at + 2],
                                                     weights[at + 3]};
    arrive_at<64>(FULL + warp_in_band());
  }

  DEVICE void take(f32 *weights) const {
    sync_threads<64>(FULL + warp_in_band());
#pragma unroll
    for (int at = 0; at < Shared::KEYS / 2; at += 4) {
      const float4 four = shared.handed[at / 4][thread_index() % 128];
      weights[at] = four.x, weights[at + 1] = four.y, weights[at + 2] = four.z,
      weights[at + 3] = four.w;
    }
  }
};

template <class Element, class Shared, Role ROLE>
struct BandGradients {
  static constexpr bool HAS_FIRST = ROLE & FIRST_GRADIENT, HAS_SECOND = ROLE & SECOND_GRADIENT;
  /* The first gradient needs both products, unless the other warpgroup hands over the weights. */
  static constexpr bool FINDS_WEIGHTS = HAS_SECOND || !Shared::SHARES_BAND;
  static constexpr bool ROWS_ARE_KEYS = covey_rows_are_keys(Shared::PASS);
  static constexpr int KEYS = Shared::KEYS, SCORES = KEYS / 2;
  static constexpr int OUT_DIM = Shared::DIM / Shared::PIECES, ACCUMS = OUT_DIM / 2;
  static constexpr int SECOND_ACCUMS = ROWS_ARE_KEYS ? Shared::V_DIM / Shared::PIECES / 2 : 1;
  /* Whether there are registers and stages to start a step while the last one's products run. */
  static constexpr bool RUNS_AHEAD =
      Shared::SHARES_BAND
          ? Shared::V_DIM <= 128
          : Shared::ACCUM_REGISTERS < 128 && Shared::STAGES >= 6 && (KEYS <= 64 || !ROWS_ARE_KEYS);
  /* Whether the weights are begun while the second product still runs. */
  static constexpr bool WEIGHS_EARLY = !Shared::HAS_MOD && !Shared::SHARES_BAND;
  using KeyRing = typename Shared::KeyRing;
  using Scores = typename Shared::template Scores<Element>;
  using Weights = uint32_t[SCORES / 8][4];

  Shared &shared;
  BandPanel *const rows; /* The first operand's panels, then the second's. */
  Scores scoring;
  const int out_panel;
  float2 own[2] = {}; /* Where the rows are queries: their lse and their delta. */
  f32 first_accum[ACCUMS] = {}, second_accum[SECOND_ACCUMS] = {};

  DEVICE void start_products(f32 *scores, f32 *slopes, KeyRing first, KeyRing second) const {
    wgmma_fence();
    if constexpr (FINDS_WEIGHTS)
      multiply_rows<Element, Shared>(scores, rows, shared.stages[first.stage()]);
    if constexpr (WEIGHS_EARLY) wgmma_commit();
    if constexpr (HAS_FIRST)
      multiply_rows<Element, Shared, Shared::V_DIM>(slopes, rows + Shared::PANELS,
                                                    shared.stages[second.stage()]);
    wgmma_commit();
  }

  /* One term of the queries of eight values. */
  struct alignas(16) Terms {
    f32 values[4];
    DEVICE f32 operator[](int at) const {
      return values[ROWS_ARE_KEYS ? at / 4 % 2 * 2 + at % 2 : half_of(at)];
    }
  };

  /* The lse, or with `which` 1 the delta, for the values from `eight` on. */
  DEVICE Terms terms_of(KeyRing stage, int which, int eight) const {
    if constexpr (!ROWS_ARE_KEYS)
      return {{which ? own[0].y : own[0].x, which ? own[1].y : own[1].x}};
    return reinterpret_cast<const Terms *>(
        shared.columns[stage.stage() / 2][which])[eight / 2 + lane_index() % 4];
  }

  /* Applies change(score, slope, lse, delta) to all of a step's. */
  template <class Change>
  DEVICE void each(f32 *scores, f32 *slopes, KeyRing stage, Change change) const {
#pragma unroll
    for (int eight = 0; eight < SCORES; eight += 8) {
      const Terms lses = terms_of(stage, 0, eight), deltas = terms_of(stage, 1, eight);
#pragma unroll
      for (int at = eight; at < eight + 8; ++at)
        change(scores[at], slopes[at], lses[at], deltas[at]);
    }
  }

  DEVICE bool has_large_lse(KeyRing stage) const {
    return __any_sync(ALL_LANES, ROWS_ARE_KEYS ? shared.has_large_lse[stage.stage() / 2]
                                               : is_large_lse(own[0].x) || is_large_lse(own[1].x));
  }

  /* One last place of a large lse is a large factor in a weight. So each score takes the roundings
   * that the row's largest took on its way into lse and back into bits, and the two cancel. */
  DEVICE void round_as_lse(f32 *exponents, KeyRing stage) const {
#pragma unroll
    for (int eight = 0; eight < SCORES; eight += 8) {
      __syncwarp(); /* So the terms are read again, a few at a time: no registers are free. */
      const Terms lses = terms_of(stage, 0, eight);
#pragma unroll
      for (int at = eight; at < eight + 8; ++at) {
        const f32 as_stored = __fmul_rn(exponents[at] + lses[at], f32(1 / COVEY_LOG2_E));
        exponents[at] = at_most_zero(__fmul_rn(as_stored, f32(COVEY_LOG2_E)) - lses[at]);
      }
    }
  }

  /* As weigh. A softcap changes each slope so that the steps after it need not know of it. */
  DEVICE void weigh_early(f32 *scores, f32 *slopes, KeyRing stage, int key, bool is_large,
                          Weights &weights, Weights &rounded_slopes) {
    const auto with_terms = [&](auto change) { each(scores, slopes, stage, change); };
    pin_registers<SCORES>(scores);
    if (__builtin_expect(scoring.cap_scale != 0, false)) {
      wgmma_wait<0>();
      pin_registers<SCORES>(slopes);
      with_terms([&](f32 &score, f32 &slope, f32 /* lse */, f32 delta) {
        score = rough_tanh(score * scoring.cap_scale);
        slope = fma(slope - delta, fma(-score, score, 1.F), delta);
      });
    }
    with_terms([&](f32 &score, f32 & /* slope */, f32 lse, f32 /* delta */) {
      score = fma(score, scoring.log2_factor, -lse);
    });
    if (__builtin_expect(is_large, false)) round_as_lse(scores, stage);
    if constexpr (!Shared::FUSES) scoring.template hide<SCORES>(scores, key);
#pragma unroll
    for (int at = 0; at < SCORES; ++at) scores[at] = power_of_two(scores[at]);
    /* A branch here keeps ptxas from putting off the exponentials until after the wait. That pays
     * only in the fused kernel. */
    if constexpr (Shared::FUSES) scoring.masks.template hide<SCORES>(scores, key, 0.F);
    wgmma_wait<0>();
    pin_registers<SCORES>(slopes);
    with_terms([&](f32 &weight, f32 &slope, f32 /* lse */, f32 delta) {
      slope = weight * (slope - delta);
    });
    if constexpr (HAS_SECOND) round_weights<Element, SCORES>(scores, weights);
    round_weights<Element, SCORES>(slopes, rounded_slopes);
  }

  DEVICE void weigh(f32 *scores, f32 *slopes, KeyRing stage, int key, bool is_large,
                    Weights &weights, Weights &rounded_slopes) {
    if constexpr (FINDS_WEIGHTS) pin_registers<SCORES>(scores);
    if constexpr (HAS_FIRST) pin_registers<SCORES>(slopes);
    if constexpr (!FINDS_WEIGHTS) {
      Handover<Shared>{shared}.take(scores);
      each(scores, slopes, stage, [](f32 &weight, f32 &slope, f32 /* lse */, f32 delta) {
        slope = weight * (slope - delta);
      });
      round_weights<Element, SCORES>(slopes, rounded_slopes);
      return;
    }
    /* Without the second product, a slope becomes what the other warpgroup's is multiplied by. */
    const auto with_terms = [&](auto change) {
      each(scores, slopes, stage, [&](f32 &score, f32 &slope, f32 lse, f32 delta) {
        if constexpr (!HAS_FIRST) slope = 1, delta = 0;
        change(score, slope, lse, delta);
      });
    };
    if constexpr (Shared::HAS_MOD) {
      scoring.differentiate(scores, slopes, key, is_large, with_terms);
    } else {
      scoring.differentiate(key, with_terms);
      if (__builtin_expect(is_large, false)) round_as_lse(scores, stage);
    }
    scoring.template hide<SCORES>(scores, key);
#pragma unroll
    for (int at = 0; at < SCORES; ++at) {
      scores[at] = power_of_two(scores[at]);
      slopes[at] *= scores[at];
    }
    if constexpr (Shared::HAS_MOD && ROWS_ARE_KEYS) scoring.drop(scores, key);
    if constexpr (ROWS_ARE_KEYS) round_weights<Element, SCORES>(scores, weights);
    if constexpr (HAS_FIRST) {
      round_weights<Element, SCORES>(slopes, rounded_slopes);
    } else {
      Handover<Shared>{shared}.give(slopes);
    }
  }

  DEVICE void start_accum(const Weights &weights, const Weights &slopes, KeyRing first,
                          KeyRing second) {
    wgmma_fence();
    if constexpr (HAS_SECOND)
      multiply_weights<Element, 2 * SECOND_ACCUMS, KEYS>(second_accum, weights,
                                                         shared.stages[second.stage()][out_panel]);
    if constexpr (HAS_FIRST)
      multiply_weights<Element, OUT_DIM, KEYS>(first_accum, slopes,
                                               shared.stages[first.stage()][out_panel]);
    wgmma_commit();
  }

  /* A step's two stages follow each other, and the first is even. */
  DEVICE void release_step(KeyRing first) const {
    release(&shared.empty[first.stage()]);
    release(&shared.empty[first.stage() + 1]);
  }

  DEVICE void finish_accum(KeyRing first) {
    wgmma_wait<0>();
    if constexpr (HAS_FIRST) pin_registers<ACCUMS>(first_accum);
    if constexpr (HAS_SECOND) pin_registers<SECOND_ACCUMS>(second_accum);
    release_step(first);
  }

  /* For steps > 0, of which the first is loaded. `also` is a QuerySums, or does nothing. */
  template <class Also>
  DEVICE void run_steps(KeyRing &ring, int steps, int key, Also &also) {
    KeyRing last = ring;
    int step = 0;
#pragma unroll 1
    do {
      f32 scores[SCORES], slopes[SCORES];
      Weights weights, rounded_slopes;
      const KeyRing first = shared.next_stage(ring), second = shared.next_stage(ring);
      start_products(scores, slopes, first, second);
      const bool is_large = has_large_lse(first);
      if constexpr (Shared::HAS_MOD) scoring.prepare(key);
      if constexpr (!FINDS_WEIGHTS) Handover<Shared>{shared}.ask();
      wgmma_wait<Shared::HAS_MOD ? 0 : 1>();
      if (RUNS_AHEAD && step > 0) release_step(last);
      if constexpr (Shared::SHARES_BAND) wgmma_wait<0>();
      if constexpr (WEIGHS_EARLY) {
        weigh_early(scores, slopes, first, key, is_large, weights, rounded_slopes);
      } else {
        weigh(scores, slopes, first, key, is_large, weights, rounded_slopes);
      }
      f32 more[Also::ACCUMS];
      also.start(more);
      also.share(rounded_slopes);
      start_accum(weights, rounded_slopes, first, second);
      also.finish(more);
      if constexpr (!RUNS_AHEAD) finish_accum(first);
      last = first;
      int advance = 1;
      if constexpr (Shared::HAS_MOD) advance = steps - step - (scoring.end_step - scoring.step);
      key += advance * KEYS;
      step += advance;
    } while (step < steps);
    if constexpr (RUNS_AHEAD) finish_accum(last);
  }

  DEVICE void stage_gradients() {
    if constexpr (HAS_FIRST) {
      scoring.template scale_gradient<ACCUMS>(first_accum, false);
      stage_rows<Element, ACCUMS>(first_accum, rows);
    }
    if constexpr (HAS_SECOND) {
      scoring.template scale_gradient<SECOND_ACCUMS>(second_accum, true);
      stage_rows<Element, SECOND_ACCUMS>(second_accum, rows + Shared::PANELS);
    }
  }
};

/* The second level of d_k and d_v, whose sums go on through all query heads of a KV head. It takes
 * them only between two heads, where a step's registers are free. */
template <class Band>
struct HeadTotals {
  /* A 16-bit result hides what tensor cores lose over this many columns. */
  static constexpr int RUN_STEPS = 65536 / Band::KEYS, ACCUMS = Band::ACCUMS, BATCH_BYTES = 64;
  static constexpr int SECOND_ACCUMS = Band::SECOND_ACCUMS;
  SecondLevel<ACCUMS * sizeof(f32)> first;
  SecondLevel<SECOND_ACCUMS * sizeof(f32)> second;

  /* Each head has `steps`. */
  static DEVICE int runs_before(int head, int steps) {
    return static_cast<int>(static_cast<uint32_t>(head * steps) / RUN_STEPS);
  }

  /* It must follow run_steps in the same branch, or ptxas serialises the products. */
  DEVICE void after_head(Band &work, int head, int heads, int steps) {
    if constexpr (Band::ROWS_ARE_KEYS) {
      const int earlier = runs_before(head, steps);
      if (__builtin_expect(head + 1 == heads || runs_before(head + 1, steps) == earlier, true))
        return;
      if constexpr (Band::HAS_FIRST)
        first.template take<ACCUMS, BATCH_BYTES>(work.first_accum, ACCUMS, earlier == 0);
      if constexpr (Band::HAS_SECOND)
        second.template take<SECOND_ACCUMS, BATCH_BYTES>(work.second_accum, SECOND_ACCUMS,
                                                         earlier == 0);
    }
  }

  DEVICE void give_back(Band &work, int heads, int steps) {
    if constexpr (Band::ROWS_ARE_KEYS) {
      if (__builtin_expect(runs_before(heads - 1, steps) == 0, true)) return;
      if constexpr (Band::HAS_FIRST)
        first.template give_back<ACCUMS, BATCH_BYTES>(work.first_accum, ACCUMS);
      if constexpr (Band::HAS_SECOND)
        second.template give_back<SECOND_ACCUMS, BATCH_BYTES>(work.second_accum, SECOND_ACCUMS);
    }
  }
};

template <class Element, Role ROLE, class Shared>
DEVICE void find_gradients(const covey_attention_table &table, uint32_t &shared_steps,
                           Shared &shared, typename Shared::Rings &ring,
                           const covey_attention_tile &tile, const covey_attention_record &record,
                           int band, BandPanel *rows) {
  using Band = BandGradients<Element, Shared, ROLE>;
  const covey_backward_record &backward = *covey_backward_of(&record);
  const int steps = warp_uniform(Shared::steps_of(tile)),
            heads = Band::ROWS_ARE_KEYS ? backward.column_heads : 1;
  if (!Shared::FUSES && band >= warp_uniform(bands_of<Shared>(record, tile))) {
#pragma unroll 1
    for (int head = 0; head < heads; ++head) shared.skip(ring, tile, 0, steps);
    return;
  }
  Band work = {shared, rows,
               shared.template scores_for<typename Band::Scores>(
                   {table, record, tile, band, warp_uniform(16 * warp_in_band()),
                    Shared::HAS_EXTRAS, Band::ROWS_ARE_KEYS, Shared::FUSES, Band::RUNS_AHEAD},
                   ring),
               warp_uniform(tile.head % Shared::PIECES * Band::OUT_DIM / PANEL_DIM)};
  if constexpr (!Band::ROWS_ARE_KEYS) {
#pragma unroll
    for (int half = 0; half < 2; ++half)
      work.own[half] =
          shared.row_terms[(&static_cast<const typename Shared::Notice &>(tile) - shared.notices) %
                           Shared::BUFFERS][COVEY_BAND_ROWS * band + work.scoring.masks.top +
                                            lane_index() / 4 + 8 * half];
  }

  HeadTotals<Band> totals;
  if constexpr (Shared::FUSES) {
    const QuerySums<Element, Shared> d_q = {
        shared, band, rows - band * Shared::OPERANDS * Shared::PANELS, shared_steps};
    const int first = Shared::HAS_MOD ? warp_uniform(shared.map_of(tile).next(0)) : 0;
#pragma unroll 1
    for (int head = 0; head < heads; ++head) {
      if constexpr (Shared::HAS_MOD) work.scoring.begin(tile.head * heads + head, first, steps);
      work.run_steps(ring, steps - first, warp_uniform(tile.keys.first) + first * Shared::KEYS,
                     d_q);
      totals.after_head(work, head, heads, steps);
    }
    d_q.add_last();
    totals.give_back(work, heads, steps);
    sync_threads<256>(1); /* Both warpgroups have finished with k. */
  } else {
    covey_key_range own = steps_of_band<Shared::KEYS>(table, record, tile, band);
    if constexpr (Shared::HAS_MOD)
      own.first = warp_uniform(min(shared.map_of(tile).next(own.first), own.end));
    const NothingMore nothing;
#pragma unroll 1
    for (int head = 0; head < heads; ++head) {
      if constexpr (Shared::HAS_MOD)
        work.scoring.begin(tile.kv_head / Shared::PIECES * heads + head, own.first, own.end);
      shared.skip(ring, tile, 0, own.first);
      if (own.end > own.first) {
        work.run_steps(ring, own.end - own.first,
                       warp_uniform(tile.keys.first) + own.first * Shared::KEYS, nothing);
        totals.after_head(work, head, heads, own.end - own.first);
      }
      shared.skip(ring, tile, own.end, steps);
    }
    totals.give_back(work, heads, max(own.end - own.first, 0));
    if (Shared::SHARES_BAND)
      sync_threads<256>(1);
    else
      sync_band(band); /* All four warps have finished with the rows. */
  }
  work.stage_gradients();
}

template <class Element, covey_attention_pass PASS, covey_attention_kernel KERNEL, bool HAS_EXTRAS>
DEVICE void run_attention(const covey_attention_table &table) {
  using Shared = Sm90Shared<PASS, KERNEL, HAS_EXTRAS>;
  static_assert(Shared::STAGES % 2 == 0);
  uint32_t shared_steps = 0; /* As in QuerySums. */
  run_block<Element, Shared>(
      table,
      [&](Shared &shared, int loader) {
        if (loader == 0) load_columns(table, shared);
        if constexpr (Shared::FUSES) {
          if (loader == 2) add_query_sums(table, shared);
        }
        if constexpr (covey_rows_are_keys(Shared::PASS)) {
          if (loader == 1) load_column_terms<Element>(table, shared);
        } else {
          if (loader == 1) load_row_terms<Element>(table, shared);
        }
      },
      [&](auto &&...work) {
        if constexpr (!Shared::SHARES_BAND) {
          find_gradients<Element, covey_rows_are_keys(PASS) ? BOTH_GRADIENTS : FIRST_GRADIENT>(
              table, shared_steps, work...);
        } else if (warp_index() < 4) {
          find_gradients<Element, SECOND_GRADIENT>(table, shared_steps, work...);
        } else {
          find_gradients<Element, FIRST_GRADIENT>(table, shared_steps, work...);
        }
      });
}

COVEY_KERNELS(DEFINE_ATTENTION_KERNEL)
