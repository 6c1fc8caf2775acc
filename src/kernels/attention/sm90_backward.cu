/* Attention's backward pass on sm90, in the terms of attention/backward_schedule.h.
 *
 * Each of a block's two consumer warpgroups holds one band of rows and takes it through the tile's
 * columns, for each head of columns in turn. */

#include "kernels/attention/query_terms.cuh"
#include "kernels/attention/sm90.cuh"
#include "kernels/common/second_level.cuh"

/* ---- Producers: the columns, and the queries' terms ---- */

/* Whether the roundings of an lse could put a weight noticeably off. */
DEVICE bool is_large_lse(f32 lse) {
  return !Softmax<f32>::is_modest(lse) && lse > MINUS_INFINITY<f32>;
}

/* Calls load(operands, head) for each head of a tile's columns. */
template <class Shared, class Load>
DEVICE void for_column_heads(const covey_attention_table &table, const covey_attention_tile &tile,
                             Load load) {
  const Operands operands = operands_of(table, tile.sequence);
  const int heads = operands.backward().column_heads, first = tile.kv_head / Shared::PIECES * heads;
#pragma unroll 1
  for (int head = first; head < first + heads; ++head) load(operands, head);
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
        QueryTerms<f32> terms[Shared::KEYS / 32];
        read_terms<Element, Shared::KEYS / 32>(terms, operands, true, [&](int at) {
          const int column = step * Shared::KEYS + 32 * at + lane_index();
          return Row{columns.first + column, head, column < columns.count};
        });
        ring.take();
        const auto stage = ring.take();
        shared.wait_until_empty(stage);
        bool is_large = false;
#pragma unroll
        for (int at = 0; at < Shared::KEYS / 32; ++at) {
          const float2 own = Scores::for_steps(operands, terms[at]);
          shared.columns[stage.stage() / 2][32 * at + lane_index()] = own;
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
      read_terms<Element, COUNT>(terms, operands, false, [&](int at) {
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

/* ---- How the fused kernel adds up d_q beside d_k and d_v ---- */

/* A step's part of d_q, slopes^T k, needs both bands' slopes. So they meet in shared memory, and
 * each warpgroup then takes half of k's dim. It does so a step late, which lets the two run out of
 * step. */
template <class Element, class Shared>
struct QuerySums {
  static_assert(Shared::DIM <= 2 * PANEL_DIM && Shared::KEYS == COVEY_BAND_ROWS);
  static constexpr int WIDTH = Shared::DIM / 2, ACCUMS = WIDTH / 2;
  Shared &shared;
  const covey_attention_tile &tile;
  const covey_backward_record &record;
  const int band;
  const BandPanel *const keys;         /* The first band's. */
  Ring<Shared::SLOPE_BUFFERS> &buffer; /* For the next step's slopes. */
  uint32_t &shared_steps;              /* So far, in all tiles. */
  int head = 0;
  /* The step that is owed. At first it is one without queries. */
  int owed_head = 0, owed_key = COVEY_ALL_KEYS;
  uint32_t owed_buffer = 0, latest_buffer = 0;

  DEVICE void wait_for_last_slopes() const { wait(&shared.slopes_full, (shared_steps - 1) % 2); }

  /* Whoever has shared the last step's slopes has finished with those of two steps before it. */
  DEVICE void share(const uint32_t (&slopes)[4][4]) {
    wait_for_last_slopes();
    latest_buffer = buffer.take().stage();
    stage_pairs<false>(slopes, shared_address(shared.slopes[latest_buffer][band]), warp_in_band());
    ptx::fence_proxy_async(ptx::space_shared); /* wgmma reads through the async proxy. */
    __syncwarp();
    release(&shared.slopes_full);
    ++shared_steps;
  }

  DEVICE void start(f32 *accum) const {
    const uint64_t a = wgmma_descriptor(shared_address(shared.slopes[owed_buffer]), 0);
    const uint64_t b = wgmma_descriptor(
        opaque(shared_address(keys) + band * (WIDTH == PANEL_DIM ? sizeof(BandPanel) : 2 * WIDTH)),
        0);
    wgmma_fence();
#pragma unroll
    for (int slice = 0; slice < 8; ++slice) {
      const int in_bands =
          slice / 4 * static_cast<int>(sizeof shared.bands[0][0]) / 16 + slice % 4 * LINE_BYTES;
      wgmma<Element, WIDTH, false, false>(accum, a + slice * LINE_BYTES, b + in_bands, slice > 0);
    }
    wgmma_commit();
  }

  /* Adds the owed step's part to the sums in scratch, while PENDING later groups run on. */
  template <int PENDING>
  DEVICE void finish(f32 *accum) const {
    const int lane = lane_index(), pitch = covey_q_sums_pitch(record.first.dim);
    const int query = owed_key + 16 * warp_in_band() + lane / 4;
    const int64_t row = int64_t{owed_head} * record.first.keys + tile.sequence.first_key + query;
    f32 *to = record.q_sums + row * pitch + WIDTH * band + lane % 4 * 4;
    const int queries_left = tile.keys.end - query;
    wgmma_wait<PENDING>();
    pin_registers<ACCUMS>(accum);
#pragma unroll
    for (int half = 0; half < 2; ++half, to += 8 * pitch) {
#pragma unroll
      for (int sixteen = 0; sixteen < WIDTH / 16; ++sixteen) {
        const f32 *from = accum + 8 * sixteen + 2 * half;
        add_to_global_if(8 * half < queries_left && WIDTH * band + 16 * sixteen < pitch,
                         to + 16 * sixteen, {from[0], from[1], from[4], from[5]});
      }
    }
  }

  DEVICE void owe(int key) { owed_head = head, owed_key = key, owed_buffer = latest_buffer; }
};

/* In place of QuerySums. */
struct NothingMore {
  static constexpr int ACCUMS = 1;
  template <class Slopes>
  DEVICE void share(const Slopes & /* slopes */) const {}
  DEVICE void start(f32 * /* accum */) const {}
  template <int PENDING>
  DEVICE void finish(f32 * /* accum */) const {}
  DEVICE void owe(int /* key */) const {}
};

/* What a consumer warp keeps from tile to tile, where it adds up d_q too. */
template <class Shared>
struct SlopeCounts {
  Ring<Shared::SLOPE_BUFFERS> buffer;
  uint32_t steps = 0;
};

/* ---- Consumers ---- */

template <class Element, class Shared>
struct BandGradients {
  static constexpr bool ROWS_ARE_KEYS = covey_rows_are_keys(Shared::PASS);
  static constexpr int KEYS = Shared::KEYS, SCORES = KEYS / 2;
  static constexpr int OUT_DIM = Shared::DIM / Shared::PIECES, ACCUMS = OUT_DIM / 2;
  /* Whether there are registers to start a step while the last one's products still run. */
  static constexpr bool RUNS_AHEAD = ACCUMS * (1 + ROWS_ARE_KEYS) < 128;
  using KeyRing = typename Shared::KeyRing;
  using Scores = typename Shared::template Scores<Element>;
  using Weights = uint32_t[SCORES / 8][4];

  Shared &shared;
  BandPanel *const rows; /* The first operand's panels, then the second's. */
  Scores scoring;
  const int out_panel;
  float2 own[2] = {}; /* Where the rows are queries: their lse and their delta. */
  f32 first_accum[ACCUMS] = {}, second_accum[ROWS_ARE_KEYS ? ACCUMS : 1] = {};

  DEVICE void start_products(f32 *scores, f32 *slopes, KeyRing first, KeyRing second) const {
    wgmma_fence();
    multiply_rows<Element, Shared>(scores, rows, shared.stages[first.stage()]);
    multiply_rows<Element, Shared>(slopes, rows + Shared::PANELS, shared.stages[second.stage()]);
    wgmma_commit();
  }

  /* Applies change(score, slope, lse, delta) to all of a step's. */
  template <class Change>
  DEVICE void each(f32 *scores, f32 *slopes, KeyRing stage, Change change) const {
    const auto *columns =
        reinterpret_cast<const float4 *>(shared.columns[stage.stage() / 2]) + lane_index() % 4;
#pragma unroll
    for (int four = 0; four < SCORES; four += 4) {
      const float4 pair = ROWS_ARE_KEYS ? columns[four] : float4{};
#pragma unroll
      for (int at = four; at < four + 4; ++at) {
        const float2 column = at % 2 ? float2{pair.z, pair.w} : float2{pair.x, pair.y};
        const float2 terms = ROWS_ARE_KEYS ? column : own[half_of(at)];
        change(scores[at], slopes[at], terms.x, terms.y);
      }
    }
  }

  DEVICE bool has_large_lse(KeyRing stage) const {
    return __any_sync(ALL_LANES, ROWS_ARE_KEYS ? shared.has_large_lse[stage.stage() / 2]
                                               : is_large_lse(own[0].x) || is_large_lse(own[1].x));
  }

  /* One last place of a large lse is a large factor in a weight. So each score takes the roundings
   * that the row's largest took on its way into lse and back into bits, and the two cancel. */
  DEVICE void round_as_lse(f32 *exponents, KeyRing stage) const {
    /* Volatile, so that the terms are read again: no registers are free to keep them. */
    const volatile float2 *columns = shared.columns[stage.stage() / 2] + lane_index() % 4 * 2;
#pragma unroll
    for (int at = 0; at < SCORES; ++at) {
      const f32 lse = ROWS_ARE_KEYS ? f32{columns[column_of(at)].x} : own[half_of(at)].x;
      const f32 as_stored = __fmul_rn(exponents[at] + lse, f32(1 / COVEY_LOG2_E));
      exponents[at] = at_most_zero(__fmul_rn(as_stored, f32(COVEY_LOG2_E)) - lse);
    }
  }

  DEVICE void weigh(f32 *scores, f32 *slopes, KeyRing stage, int key, bool is_large,
                    Weights &weights, Weights &rounded_slopes) {
    pin_registers<SCORES>(scores);
    pin_registers<SCORES>(slopes);
    const auto with_terms = [&](auto change) { each(scores, slopes, stage, change); };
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
    round_weights<Element, SCORES>(slopes, rounded_slopes);
  }

  DEVICE void start_accum(const Weights &weights, const Weights &slopes, KeyRing first,
                          KeyRing second) {
    wgmma_fence();
    if constexpr (ROWS_ARE_KEYS)
      multiply_weights<Element, OUT_DIM, KEYS>(second_accum, weights,
                                               shared.stages[second.stage()][out_panel]);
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
    pin_registers<ACCUMS>(first_accum);
    if constexpr (ROWS_ARE_KEYS) pin_registers<ACCUMS>(second_accum);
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
      wgmma_wait<0>();
      if (RUNS_AHEAD && step > 0) release_step(last);
      weigh(scores, slopes, first, key, is_large, weights, rounded_slopes);
      f32 more[Also::ACCUMS];
      also.share(rounded_slopes);
      also.start(more);
      start_accum(weights, rounded_slopes, first, second);
      also.template finish<1>(more);
      also.owe(key);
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
    scoring.template scale_gradient<ACCUMS>(first_accum, false);
    stage_rows<Element, ACCUMS>(first_accum, rows);
    if constexpr (ROWS_ARE_KEYS) {
      scoring.template scale_gradient<ACCUMS>(second_accum, true);
      stage_rows<Element, ACCUMS>(second_accum, rows + Shared::PANELS);
    }
  }
};

/* The second level of d_k and d_v, whose sums go on through all query heads of a KV head. It takes
 * them only between two heads, where a step's registers are free. */
template <class Band>
struct HeadTotals {
  /* A 16-bit result hides what tensor cores lose over this many columns. */
  static constexpr int RUN_STEPS = 65536 / Band::KEYS, ACCUMS = Band::ACCUMS, BATCH_BYTES = 64;
  SecondLevel<ACCUMS * sizeof(f32)> first, second;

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
      first.template take<ACCUMS, BATCH_BYTES>(work.first_accum, ACCUMS, earlier == 0);
      second.template take<ACCUMS, BATCH_BYTES>(work.second_accum, ACCUMS, earlier == 0);
    }
  }

  DEVICE void give_back(Band &work, int heads, int steps) {
    if constexpr (Band::ROWS_ARE_KEYS) {
      if (__builtin_expect(runs_before(heads - 1, steps) == 0, true)) return;
      first.template give_back<ACCUMS, BATCH_BYTES>(work.first_accum, ACCUMS);
      second.template give_back<ACCUMS, BATCH_BYTES>(work.second_accum, ACCUMS);
    }
  }
};

template <class Element, class Shared>
DEVICE void find_gradients(const covey_attention_table &table, SlopeCounts<Shared> &counts,
                           Shared &shared, typename Shared::Rings &ring,
                           const covey_attention_tile &tile, const covey_attention_record &record,
                           int band, BandPanel *rows) {
  using Band = BandGradients<Element, Shared>;
  const covey_backward_record &backward = *covey_backward_of(&record);
  const int steps = warp_uniform(Shared::steps_of(tile)),
            heads = Band::ROWS_ARE_KEYS ? backward.column_heads : 1;
  if (!Shared::FUSES && band >= warp_uniform(bands_of(record, tile))) {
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
    QuerySums<Element, Shared> d_q = {
        shared,        tile,        backward, band, rows - band * Shared::OPERANDS * Shared::PANELS,
        counts.buffer, counts.steps};
    const int first = Shared::HAS_MOD ? warp_uniform(shared.map_of(tile).next(0)) : 0;
#pragma unroll 1
    for (int head = 0; head < heads; ++head) {
      d_q.head = warp_uniform(
          static_cast<int>(work.scoring.masks.operands().scratch_head(tile.head * heads + head)));
      if constexpr (Shared::HAS_MOD) work.scoring.begin(tile.head * heads + head, first, steps);
      work.run_steps(ring, steps - first, warp_uniform(tile.keys.first) + first * Shared::KEYS,
                     d_q);
      totals.after_head(work, head, heads, steps);
    }
    f32 last[decltype(d_q)::ACCUMS];
    d_q.wait_for_last_slopes();
    d_q.start(last);
    d_q.template finish<0>(last);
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
    sync_threads<128>(1 + band); /* All four warps have finished with the rows. */
  }
  work.stage_gradients();
}

template <class Element, covey_attention_pass PASS, covey_attention_kernel KERNEL, bool HAS_EXTRAS>
DEVICE void run_attention(const covey_attention_table &table) {
  using Shared = Sm90Shared<PASS, KERNEL, HAS_EXTRAS>;
  static_assert(Shared::STAGES % 2 == 0);
  SlopeCounts<Shared> counts;
  run_block<Element, Shared>(
      table,
      [&](Shared &shared, int loader) {
        if (loader == 0) load_columns(table, shared);
        if constexpr (covey_rows_are_keys(Shared::PASS)) {
          if (loader == 1) load_column_terms<Element>(table, shared);
        } else {
          if (loader == 1) load_row_terms<Element>(table, shared);
        }
      },
      [&](auto &&...work) { find_gradients<Element>(table, counts, work...); });
}

COVEY_KERNELS(DEFINE_ATTENTION_KERNEL)
