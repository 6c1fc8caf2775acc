/* Attention's forward pass on sm90: f16 and bf16 that TMA can load.
 *
 * A block is persistent. Each of its consumer warpgroups takes one band of a tile through the
 * tile's keys: scores = Q K^T, weights = their softmax so far, accum += weights V. */

#include "kernels/attention/sm90.cuh"
#include "kernels/attention/sm90_pages.cuh"

/* ---- Producer ---- */

/* Without score_mod, steps go from a tile's last keys to its first. */
template <class Shared>
DEVICE void load_keys(const covey_attention_table &table, Shared &shared) {
  typename Shared::Rings rings;
  produce_tiles(table, shared, [&](const covey_attention_tile tile, [[maybe_unused]] auto map) {
    const Operands operands = operands_of(table, tile.sequence);
    if constexpr (Shared::HAS_MOD) {
      shared.load_steps(operands, tile, map, tile.kv_head, rings);
    } else {
      const TileKeys::Span keys = TileKeys{tile}.span();
      const MappedKeys k(operands, COVEY_MAP_K, tile.kv_head, keys);
      const MappedKeys v(operands, COVEY_MAP_V, tile.kv_head, keys);
      /* In the order of use: overlapped steps want each K before the last step's V. */
      int step = Shared::steps_of(tile) - 1;
      if (Shared::OVERLAPS) shared.template load_step<Shared::PANELS>(k, step, rings);
#pragma unroll 1
      for (; step >= 0; --step) {
        if (step >= Shared::OVERLAPS)
          shared.template load_step<Shared::PANELS>(k, step - Shared::OVERLAPS, rings);
        shared.template load_step<Shared::V_PANELS>(v, step, rings);
      }
    }
  });
}

/* In the order of load_keys. */
template <class Shared, class Loader>
DEVICE void load_turns(Loader loader, int steps, Shared &shared, typename Shared::KeyRing &ring) {
  const auto load = [&](int turn, int which) {
    shared.wait_until_empty(ring);
    const uint32_t stage = ring.take().stage();
    __syncwarp(); /* No lane may still wait for this phase when the stage is freed again. */
    loader.load(turn, which, shared.stages[stage], &shared.full[stage]);
  };
#pragma unroll 1
  for (int turn = 0; turn < steps + Shared::OVERLAPS; ++turn) {
    if (turn < steps) load(turn, 0);
    if (turn >= Shared::OVERLAPS) load(turn - Shared::OVERLAPS, 1);
  }
}

template <class Shared>
DEVICE void load_pages(const covey_attention_table &table, Shared &shared, int loader) {
  typename Shared::KeyRing ring;
  const int box_keys = covey_box_keys_of(covey_paging_of(&table), table.mask);
  for (uint32_t index = 0; const covey_attention_tile *tile = posted_tile(shared, index); ++index) {
    const LoaderShare<Shared> share(table, *tile, loader);
    if constexpr (Shared::HAS_MOD) {
      /* Paged keys have no bias and no dropout. */
      if (loader == 0) post_mods(shared, index, {StepMap::all(false), false, 0});
    }
    const int steps = warp_uniform(share.steps);
    if (box_keys) {
      load_turns(BoxLoader<Shared>(share, box_keys), steps, shared, ring);
    } else {
      load_turns(RowLoader<Shared>(share), steps, shared, ring);
    }
  }
  commit_copies();
  wait_for_copies<0>(); /* A thread's copies must not outlive it. */
}

/* ---- Consumers ---- */

/* A warpgroup's work on one band. */
template <class Element, class Shared>
struct Band {
  static constexpr int KEYS = Shared::KEYS, SCORES = KEYS / 2, ACCUMS = Shared::V_DIM / 2;
  /* Whether the softmax takes its short cut, which needs registers for scores and weights at once.
   */
  static constexpr bool LOWERS = Shared::OVERLAPS;
  using Scores = typename Shared::template Scores<Element, LOWERS>;
  using Memory = Shared;
  using KeyRing = Ring<Shared::STAGES>;
  using Weights = uint32_t[SCORES / 8][4];

  Shared &shared;
  const int band;
  BandPanel *const rows; /* Q, and then the output. */
  Scores scoring;
  Softmax<f32> softmax = {};
  f32 accum[ACCUMS] = {};

  DEVICE void start_scores(f32 *scores, KeyRing stage) const {
    wgmma_fence();
    multiply_rows<Element, Shared>(scores, rows, shared.stages[stage.stage()]);
    wgmma_commit();
  }

  DEVICE void start_accum(const Weights &weights, KeyRing stage) {
    pin_registers<ACCUMS>(accum);
    wgmma_fence();
    multiply_weights<Element, Shared::V_DIM, Shared::KEYS>(accum, weights,
                                                           shared.stages[stage.stage()]);
    wgmma_commit();
  }

  template <int PENDING>
  DEVICE void finish_scores(f32 *scores, KeyRing stage) {
    wgmma_wait<PENDING>();
    pin_registers<SCORES>(scores);
    release(&shared.empty[stage.stage()]);
  }

  DEVICE void finish_accum(KeyRing stage) {
    wgmma_wait<0>();
    pin_registers<ACCUMS>(accum);
    release(&shared.empty[stage.stage()]);
  }

  DEVICE void weigh(f32 *scores, Weights &weights, int key) {
    scoring.template weigh<SCORES>(softmax, scores, key);
    round_weights<Element, SCORES>(scores, weights);
  }

  /* One step after the other, where other warpgroups fill the gaps. */
  DEVICE void step(KeyRing &ring, int key) {
    f32 scores[SCORES];
    Weights weights;
    const KeyRing k = shared.next_stage(ring);
    start_scores(scores, k);
    if constexpr (Shared::HAS_MOD) scoring.prepare(key);
    finish_scores<0>(scores, k);
    scoring.template from_products<SCORES>(scores, key, softmax);
    scoring.template hide<SCORES>(scores, key);
    weigh(scores, weights, key);
    softmax.shrink_accum<ACCUMS>(accum);
    const KeyRing v = shared.next_stage(ring);
    start_accum(weights, v);
    finish_accum(v);
  }

  /* A step's first product starts together with the last step's second. The other warpgroups'
   * products then run beside this one's softmax. Returns whether that took its short cut.
   * IS_PLAIN if there is no softcap, and the step hides nothing. */
  template <bool IS_PLAIN>
  DEVICE bool overlapped_step(KeyRing &ring, f32 *scores, Weights &weights, int key, int rows_left,
                              bool takes_turns) {
    const KeyRing k = shared.next_stage(ring);
    KeyRing v;
    if (IS_PLAIN) v = shared.next_stage(ring);
    if (takes_turns) sync_threads<256>(FIRST_SPARE_BARRIER + band);
    start_scores(scores, k);
    if (!IS_PLAIN) v = shared.next_stage(ring);
    start_accum(weights, v);
    if (takes_turns)
      arrive_at<256>(FIRST_SPARE_BARRIER + (band + 1 == Shared::BANDS ? 0 : band + 1));
    finish_scores<1>(scores, k);
    scoring.template from_products<SCORES, IS_PLAIN>(scores, key, softmax);
    finish_accum(v);
    /* Its branch also keeps ptxas from putting off V's release until after the exponentials. */
    if (!IS_PLAIN) scoring.template hide<SCORES>(scores, key);
    return softmax.weigh_lowered<Element, SCORES>(scores, weights, rows_left);
  }

  /* From the step at `key` down to the one at `first_key`. */
  DEVICE void overlapped_steps(KeyRing &ring, int first_key, int key, bool takes_turns) {
    f32 scores[SCORES];
    Weights weights;
    const RowMasks &masks = scoring.masks;
    const int rows_left =
        masks.record.pack * masks.record.band_tokens - masks.top - lane_index() / 4;
    const auto weigh_again = [&] {
      softmax.undo_lowering<SCORES>(scores);
      weigh(scores, weights, key);
      softmax.shrink_accum<ACCUMS>(accum);
    };
    /* A warpgroup's warps must all take the same wgmma, and so the same loop below. */
    if constexpr (Shared::DIM < 128) scoring.masks.keep_common_to_band();
    const KeyRing k = shared.next_stage(ring);
    start_scores(scores, k);
    finish_scores<0>(scores, k);
    scoring.template from_products<SCORES>(scores, key, softmax);
    scoring.template hide<SCORES>(scores, key);
    weigh(scores, weights, key);
#pragma unroll 1
    while (key > first_key) {
      /* A loop of its own saves the branches over rare code, a tenth of a short step's time. */
      if (Shared::DIM < 128 && scoring.is_plain(key - KEYS, KEYS)) {
        const int last = max(first_key, masks.common.first) + KEYS;
#pragma unroll 1
        do {
          const bool is_weighed =
              overlapped_step<true>(ring, scores, weights, key -= KEYS, rows_left, takes_turns);
          if (__builtin_expect(!is_weighed, false)) weigh_again();
        } while (key >= last);
        /* All later steps lie below this one, so the loop needs no register for the true end. */
        scoring.masks.common.end = key;
      } else {
        const bool is_weighed =
            overlapped_step<false>(ring, scores, weights, key -= KEYS, rows_left, takes_turns);
        if (!is_weighed) weigh_again();
      }
    }
    const KeyRing v = shared.next_stage(ring);
    start_accum(weights, v);
    finish_accum(v);
  }

  /* Brings all parts to the same largest scores, and adds them up. True in the block that ends up
   * with the whole. */
  DEVICE bool merge_kv_splits(uint32_t parts, bool has_rows) {
    shared.largest[thread_index()] = {softmax.largest[0], softmax.largest[1]};
    sync_cluster();
    float2 peak = shared.largest[thread_index()];
#pragma unroll 1
    for (uint32_t part = 0; part < parts; ++part) {
      const float2 other =
          *static_cast<float2 *>(__cluster_map_shared_rank(&shared.largest[thread_index()], part));
      peak = {fmax(peak.x, other.x), fmax(peak.y, other.y)};
    }
    softmax.raise_largest(0, peak.x, scoring.softmax_factor());
    softmax.raise_largest(1, peak.y, scoring.softmax_factor());
    softmax.shrink_accum<ACCUMS>(accum);
    f32 all[4 + ACCUMS] = {softmax.total[0], softmax.total[1]};
#pragma unroll
    for (int at = 0; at < ACCUMS; ++at) all[4 + at] = accum[at];
    static_assert(sizeof all * 32 * Shared::CONSUMER_WARPS <= sizeof shared.stages);
    const bool has_whole = reduce_in_cluster<4 + ACCUMS, 32 * Shared::CONSUMER_WARPS>(
        all, has_rows ? 4 + ACCUMS : 0, parts, shared.stages, thread_index());
    softmax.total[0] = all[0];
    softmax.total[1] = all[1];
#pragma unroll
    for (int at = 0; at < ACCUMS; ++at) accum[at] = all[4 + at];
    return has_whole;
  }

  DEVICE void stage_output() {
    scoring.template normalise<ACCUMS>(softmax, accum);
    sync_band(band); /* All four warps have finished with Q. */
    stage_rows<Element, ACCUMS>(accum, rows);
  }
};

/* It reads the tile again, so that nothing of it takes registers through the steps. */
template <class Band>
DEVICE void finish_band(const covey_attention_table &table, const covey_attention_tile &tile,
                        Band &work) {
  const covey_attention_record &record = record_of(table, tile.sequence);
  const bool has_rows = work.band < warp_uniform(bands_of<typename Band::Memory>(record, tile));
  const bool has_whole = table.split_kv == 1 || work.merge_kv_splits(table.split_kv, has_rows);
  if (!has_whole || !has_rows) return;
  work.stage_output();
  work.scoring.store_lse(work.softmax);
}

template <class Element, class Shared>
DEVICE void attend(const covey_attention_table &table, Shared &shared, typename Shared::Rings &ring,
                   const covey_attention_tile &tile, const covey_attention_record &record, int band,
                   BandPanel *rows) {
  const int steps = warp_uniform(Shared::steps_of(tile));
  using Work = Band<Element, Shared>;
  Work work = {
      shared, band, rows,
      shared.template scores_for<typename Work::Scores>(
          {table, record, tile, band, warp_uniform(16 * warp_in_band()), Shared::HAS_EXTRAS},
          ring)};
  const int bands = warp_uniform(bands_of<Shared>(record, tile));
  if (band >= bands) {
    shared.skip(ring, tile, 0, steps);
  } else if constexpr (Shared::HAS_MOD) {
    const covey_key_range own = steps_of_band<Shared::KEYS>(table, record, tile, band);
    work.scoring.begin(0, own.first, own.end);
    shared.skip(ring, tile, 0, own.first);
#pragma unroll 1
    while (work.scoring.step < own.end)
      work.step(ring, warp_uniform(tile.keys.first) + work.scoring.step * Shared::KEYS);
    shared.skip(ring, tile, own.end, steps);
  } else if constexpr (Shared::OVERLAPS) {
    const int first_key = warp_uniform(tile.keys.first);
    work.overlapped_steps(ring, first_key, first_key + (steps - 1) * Shared::KEYS,
                          Shared::TAKES_TURNS && bands == Shared::BANDS);
  } else {
    const covey_key_range own = steps_of_band<Shared::KEYS>(table, record, tile, band);
    int key = warp_uniform(tile.keys.first) + (own.end - 1) * Shared::KEYS;
    shared.skip(ring, steps - own.end);
#pragma unroll 1
    for (int step = own.end; step > own.first; --step, key -= Shared::KEYS) work.step(ring, key);
    shared.skip(ring, own.first);
  }
  finish_band(table, tile, work);
}

template <class Element, covey_attention_pass PASS, covey_attention_kernel KERNEL, int EXTRAS>
DEVICE void run_attention(const covey_attention_table &table) {
  using Shared = Sm90Shared<PASS, KERNEL, EXTRAS>;
  run_block<Element, Shared>(
      table,
      [&](Shared &shared, int loader) {
        if constexpr (Shared::IS_PAGED) {
          if (loader < Shared::PAGE_LOADERS) load_pages(table, shared, loader);
        } else if (loader == 0) {
          load_keys(table, shared);
        }
      },
      [&](auto &&...work) { attend<Element>(table, work...); });
}

COVEY_KERNELS(DEFINE_ATTENTION_KERNEL)
