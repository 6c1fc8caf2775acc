/* What attention's sm90 kernels share. sm90.cu and sm90_backward.cu add the producers of columns,
 * and the consumers. */
#pragma once

#include "kernels/attention/sm90_shared.cuh"
#include "kernels/common/cluster_reduce.cuh"
#include "kernels/common/faults.cuh"
#include "kernels/common/launch_order.cuh"
#include "kernels/common/sm90_ptx.cuh"
#include "kernels/common/wgmma.cuh"

DEVICE int warp_in_band() { return static_cast<int>(thread_index() / 32 % 4); }

/* The steps of a tile in which a band's rows see anything. */
template <int KEYS>
DEVICE covey_key_range steps_of_band(const covey_attention_table &table,
                                     const covey_attention_record &record,
                                     const covey_attention_tile &tile, int band) {
  const covey_key_range keys = covey_keys_of_tokens(
      table.mask, tile.sequence, tile.token + band * record.band_tokens, record.band_tokens);
  const int first = min(max(keys.first, tile.keys.first), tile.keys.end),
            end = max(min(keys.end, tile.keys.end), first);
  return {warp_uniform((first - tile.keys.first) / KEYS),
          warp_uniform((end - tile.keys.first + KEYS - 1) / KEYS)};
}

/* Those of a tile's bands that have any token. */
template <class Shared>
DEVICE int bands_of(const covey_attention_record &record, const covey_attention_tile &tile) {
  int bands = 1;
#pragma unroll
  for (int band = 1; band < Shared::BANDS; ++band)
    bands += tile.sequence.queries - tile.token > band * record.band_tokens;
  return bands;
}

/* Named barriers from here on are for each kernel to use as it needs. */
constexpr int FIRST_SPARE_BARRIER = 8;

/* Counts towards the barrier of sync_threads, without waiting. */
template <int THREADS>
DEVICE void arrive_at(int id) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "n"(THREADS) : "memory");
}

/* For a band's warpgroup. */
DEVICE void sync_band(int band) { sync_threads<128>(CheckMeeting::BARRIER + 1 + band); }

DEVICE uint32_t kv_split_index(const covey_attention_table &table) {
  return blockIdx.x & (table.split_kv - 1);
}

/* ---- The tile scheduler, which also loads rows and stores outputs ---- */

template <class Shared>
struct TileSource {
  static constexpr covey_attention_shape SHAPE = Shared::SHAPE;
  using Scheduler = TileScheduler<typename Shared::Tiles>;
  Scheduler scheduler;
  Balancer<COVEY_MOST_ATTENTION_WORKERS * SHAPE.blocks_per_multiprocessor> balancer = {};
  typename Scheduler::Found found = {};
  uint32_t tiles = 0;
  bool owes_second_tile = false;

  DEVICE bool next(covey_attention_tile &tile) {
    const covey_attention_table &table = scheduler.table;
    if (owes_second_tile) {
      owes_second_tile = false;
      found.at = tiles - 1 - found.at;
    } else {
      const int shift = __ffs(static_cast<int>(table.split_kv)) - 1;
      const int64_t job =
          table.schedules_by_cost ? balancer.next_job(scheduler) : balancer.next_in_turn() >> shift;
      if (!scheduler.find(job, found)) return false;
      tiles =
          covey_query_tiles(&record_of(table, found.sequence), SHAPE.bands, found.sequence.queries);
      owes_second_tile = table.pairs_tiles && 2 * found.at + 1 != tiles;
    }
    tile = Shared::Tiles::tile_at(table, found.sequence, found.set, found.at, tiles);
    if constexpr (Shared::HAS_MOD) Shared::Slot::align(operands_of(table, tile.sequence), tile);
    if (Shared::IS_FORWARD && table.split_kv > 1)
      tile.keys = covey_kv_split_of(tile.keys, SHAPE.keys, kv_split_index(table), table.split_kv);
    return true;
  }
};

template <class Shared>
DEVICE void load_rows(const covey_attention_table &table, Shared &shared, uint32_t index) {
  const covey_attention_tile &tile = shared.notices[index % Shared::NOTICES];
  const covey_attention_record &record = record_of(table, tile.sequence);
  const covey_backward_record &backward = *covey_backward_of(&record);
  const int bands = Shared::FUSES ? Shared::BANDS : bands_of<Shared>(record, tile);
  /* d_q is summed over all of a tile's keys, so those that no query sees must be zeros, not NaN. */
  const int end = Shared::FUSES ? end_of_seen_rows(table, tile.sequence) : tile.sequence.queries;
  uint64_t *landed = &shared.rows_full[index % Shared::BUFFERS];
  constexpr int ALL_PANELS = Shared::PANELS + (Shared::IS_FORWARD ? 0 : Shared::V_PANELS);
  expect_bytes(landed, bands * ALL_PANELS * record.pack * record.band_tokens * LINE_BYTES);
#pragma unroll 1
  for (int operand = 0; operand < Shared::OPERANDS; ++operand) {
    const MappedTokens rows(table, operand ? backward.second_map : record.maps[COVEY_MAP_Q],
                            operands_of(table, tile.sequence).rows(operand),
                            tile.head / Shared::PIECES, tile.sequence.first_query + tile.token,
                            record.q.data ? max(end - tile.token, 0) : 0);
#pragma unroll 1
    for (int at = 0; at < bands * Shared::PANELS; ++at) {
      const int band = at / Shared::PANELS, panel = at % Shared::PANELS;
      if (operand && panel >= Shared::V_PANELS) continue;
      rows.load_band(shared.bands[index % Shared::BUFFERS][band][operand][panel],
                     panel * Shared::ROW_PANEL_DIM, band * record.band_tokens, landed);
    }
  }
}

/* Returns when the tile's buffer is free again. */
template <class Shared>
DEVICE void store_rows(const covey_attention_table &table, Shared &shared, uint32_t index) {
  constexpr int PANELS = (Shared::IS_FORWARD ? Shared::V_PANELS : Shared::PANELS) / Shared::PIECES;
  const covey_attention_tile &tile = shared.notices[index % Shared::NOTICES];
  const covey_attention_record &record = record_of(table, tile.sequence);
  const covey_backward_record &backward = *covey_backward_of(&record);
  const int bands = kv_split_index(table) == 0 ? bands_of<Shared>(record, tile) : 0;
#pragma unroll 1
  for (int output = 0; output < 1 + covey_rows_are_keys(Shared::PASS); ++output) {
    const MappedTokens rows(
        table, output ? backward.second_gradient_map : record.maps[COVEY_MAP_OUT],
        operands_of(table, tile.sequence).output(output), tile.head / Shared::PIECES,
        tile.sequence.first_query + tile.token, tile.sequence.queries - tile.token);
    wait(&shared.out_full[index % Shared::BUFFERS], index / Shared::BUFFERS % 2);
#pragma unroll 1
    for (int at = 0; at < bands * PANELS; ++at) {
      const int band = at / PANELS, panel = at % PANELS;
      if (output && panel >= Shared::V_PANELS) continue;
      rows.store_band(shared.bands[index % Shared::BUFFERS][band][output][panel],
                      tile.head % Shared::PIECES * PANELS + panel, band * record.band_tokens);
    }
  }
  ptx::cp_async_bulk_commit_group();
  wait_for_stored_boxes<0>();
}

/* By one thread: frees a buffer and loads tile `index` into it, or else stores all that is left. */
template <class Shared>
DEVICE void move_rows(const covey_attention_table &table, Shared &shared, uint32_t index,
                      bool has_tile) {
  if (index >= Shared::BUFFERS) {
    store_rows(table, shared, index - Shared::BUFFERS);
    if (Shared::HAS_PORTER)
      ptx::mbarrier_arrive(&shared.freed[(index - Shared::BUFFERS) % Shared::NOTICES]);
  }
  if (has_tile) {
    load_rows(table, shared, index);
    return;
  }
  ptx::mbarrier_arrive(&shared.rows_full[index % Shared::BUFFERS]);
#pragma unroll 1
  for (uint32_t left = min(index, Shared::BUFFERS - 1U); left > 0; --left)
    store_rows(table, shared, index - left);
  end_launch(table.follows);
}

/* By the scheduler's warp. */
template <class Shared>
DEVICE void post(const covey_attention_table &table, Shared &shared, uint32_t index,
                 const covey_attention_tile &tile) {
  const uint32_t place = index % Shared::NOTICES;
  const bool is_masked =
      Shared::HAS_EXTRAS && !Shared::FUSES && table.has_key_mask && tile.sequence.queries > 0;
  if (Shared::HAS_PORTER) wait(&shared.freed[place], (index / Shared::NOTICES + 1) % 2);
  if (Shared::HAS_PORTER) __syncwarp(); /* No lane may still wait when the place is freed again. */
  if (lane_index() == 0) {
    static_cast<covey_attention_tile &>(shared.notices[place]) = tile;
    if (!is_masked) ptx::mbarrier_arrive(&shared.posted[place]);
  }
  __syncwarp();
  if (__builtin_expect(!is_masked, true)) return;
  apply_key_mask(table, shared.notices[place], Shared::BANDS, covey_rows_are_keys(Shared::PASS));
  change_in_first_lane([&] { ptx::mbarrier_arrive(&shared.posted[place]); });
}

template <class Shared>
DEVICE void schedule(const covey_attention_table &table, Shared &shared) {
  TileSource<Shared> source = {{table}};
  /* Finding the first tile takes two microseconds, which a block that starts early has to spare. */
  source.scheduler.guesses = !Shared::IS_TIGHT && !(Shared::HAS_MOD && Shared::IS_ALONE) &&
                             !(Shared::HAS_EXTRAS && table.has_key_mask) &&
                             source.scheduler.may_guess() && !table.schedules_by_cost;
  if (!source.scheduler.guesses) begin_launch(table.follows);
  for (uint32_t index = 0;;) {
    covey_attention_tile tile = {};
    bool has_tile = source.next(tile);
    if (source.scheduler.guesses) {
      begin_launch(table.follows);
      if (!source.scheduler.confirm_guess()) {
        source.balancer.assigned = 0;
        source.owes_second_tile = false;
        continue;
      }
    }
    if (index == 0 && table.packing.queries.ends && !CheckMeeting::as_scheduler()) {
      has_tile = false;
      tile.sequence.queries = 0;
    }
    post(table, shared, index, tile);
    if (Shared::IS_FORWARD && !has_tile && index > 0 && table.split_kv > 1) {
      /* This warp outlives the consumers' merging, so its barriers count it in. */
      for (int barrier = 0; barrier < 1 + barriers_to_add(table.split_kv); ++barrier)
        sync_cluster();
    }
    if (!Shared::HAS_PORTER && elect_one_lane()) move_rows(table, shared, index, has_tile);
    __syncwarp();
    if (!has_tile) return;
    ++index;
  }
}

/* A loader's next tile, or null. */
template <class Shared>
DEVICE const covey_attention_tile *posted_tile(Shared &shared, uint32_t index) {
  wait(&shared.posted[index % Shared::NOTICES], index / Shared::NOTICES % 2);
  const covey_attention_tile &tile = shared.notices[index % Shared::NOTICES];
  return tile.sequence.queries > 0 ? &tile : nullptr;
}

template <class Shared>
DEVICE void post_mods(Shared &shared, uint32_t index, const TileMods &mods) {
  if (!elect_one_lane()) return;
  static_cast<TileMods &>(shared.notices[index % Shared::NOTICES]) = mods;
  ptx::mbarrier_arrive(&shared.mapped[index % Shared::NOTICES]);
}

/* For the producer's warp, which has more registers to spare than the scheduler's. It calls
 * load(tile, its steps' map): with score_mod in all lanes, and otherwise in one. */
template <class Shared, class Load>
DEVICE void produce_tiles(const covey_attention_table &table, Shared &shared, Load load) {
  if constexpr (Shared::HAS_MOD) {
    for (uint32_t index = 0; const covey_attention_tile *tile = posted_tile(shared, index);
         ++index) {
      const Operands operands = operands_of(table, tile->sequence);
      const uint64_t dropout_state =
          operands.arrays().dropout.threshold ? dropout_state_of(operands) : 0;
      const TileMods map = {map_steps<Shared::KEYS, Shared::PIECES>(
                                table, *tile, Shared::BANDS, covey_rows_are_keys(Shared::PASS)),
                            Shared::Slot::serves(operands, *tile), dropout_state};
      post_mods(shared, index, map);
      load(*tile, map);
    }
  } else if (elect_one_lane()) {
    for (uint32_t index = 0; const covey_attention_tile *tile = posted_tile(shared, index); ++index)
      load(*tile, AllSteps());
  }
}

/* Calls use(operands, head) for each head of a tile's columns. */
template <class Shared, class Use>
DEVICE void for_column_heads(const covey_attention_table &table, const covey_attention_tile &tile,
                             Use use) {
  const Operands operands = operands_of(table, tile.sequence);
  const int heads = operands.backward().column_heads, first = tile.kv_head / Shared::PIECES * heads;
#pragma unroll 1
  for (int head = first; head < first + heads; ++head) use(operands, head);
}

template <class Shared>
DEVICE void wait_for_map(Shared &shared, uint32_t index) {
  if constexpr (Shared::HAS_MOD)
    wait(&shared.mapped[index % Shared::NOTICES], index / Shared::NOTICES % 2);
}

template <class Shared>
DEVICE void port(const covey_attention_table &table, Shared &shared) {
  for (uint32_t index = 0, has_tile = 1; has_tile; ++index) {
    has_tile = posted_tile(shared, index) != nullptr;
    move_rows(table, shared, index, has_tile);
  }
}

/* ---- A consumer warpgroup's products ---- */

/* Rounds a warp's accumulators into its band's panels, for the scheduler to store. */
template <class Element, int COUNT>
DEVICE void stage_rows(const f32 *accum, BandPanel *panels) {
#pragma unroll
  for (int panel = 0; panel < panels_of(2 * COUNT); ++panel) {
    uint32_t pairs[4][4] = {};
#pragma unroll
    for (int at = 32 * panel; at < min(32 * panel + 32, COUNT); at += 2)
      pairs[at / 8 % 4][at / 2 % 4] = round_pair<Element>(accum[at], accum[at + 1]);
    stage_pairs<false>(pairs, shared_address(panels[panel]), warp_in_band());
  }
  ptx::fence_proxy_async(ptx::space_shared); /* TMA reads through the async proxy. */
}

/* Where 16 elements of each row start among panels of `lines` rows. Descriptors count 16 bytes. */
DEVICE constexpr int slice_at(int slice, int lines, int panel_dim) {
  return 16 * slice / panel_dim * lines * LINE_BYTES / 16 + 16 * slice % panel_dim / 8;
}

/* Starts scores = a band's rows times a stage's columns, as part of a group. Holding the rows in
 * registers would gain 2%, but ptxas 13.0 may then overwrite them while later steps need them. */
template <class Element, class Shared, int DIM = Shared::DIM>
DEVICE void multiply_rows(f32 *scores, const BandPanel *rows,
                          const typename Shared::Step &columns) {
  const uint64_t a = wgmma_descriptor(opaque(shared_address(rows)), 0),
                 b = wgmma_descriptor(shared_address(columns), 0);
#pragma unroll
  for (int slice = 0; slice < DIM / 16; ++slice) {
    wgmma<Element, Shared::KEYS, true, true>(
        scores, a + slice_at(slice, COVEY_BAND_ROWS, Shared::ROW_PANEL_DIM),
        b + slice_at(slice, Shared::KEYS, PANEL_DIM), slice > 0);
  }
}

/* Starts accum += weights times DIM elements of a stage's columns, from `panel` on. */
template <class Element, int DIM, int KEYS>
DEVICE void multiply_weights(f32 *accum, const uint32_t (&weights)[KEYS / 16][4],
                             const void *panel) {
  const uint64_t b = wgmma_descriptor(shared_address(panel), KEYS * LINE_BYTES);
#pragma unroll
  for (int slice = 0; slice < KEYS / 16; ++slice) {
    constexpr int FIRST = DIM == 256 || DIM < 128 ? DIM : 128;
    wgmma_from_registers<Element, FIRST, false>(accum, weights[slice], b + slice * LINE_BYTES,
                                                true);
    if constexpr (FIRST < DIM)
      wgmma_from_registers<Element, DIM - FIRST, false>(
          accum + FIRST / 2, weights[slice],
          b + slice * LINE_BYTES + slice_at(FIRST / 16, KEYS, PANEL_DIM), true);
  }
}

/* ---- The block: which warp does what ---- */

/* The spare warps call produce(shared, their number). For each tile, each consumer warp calls
 * consume(shared, ring, tile, record, band, that band's memory). */
template <class Element, class Shared, class Produce, class Consume>
DEVICE void run_block(const covey_attention_table &table, Produce produce, Consume consume) {
  static_assert(sizeof(Shared) <= Shared::SHAPE.shared_bytes);
  extern __shared__ __align__(1024) char attention_shared[];
  Shared &shared = *reinterpret_cast<Shared *>(attention_shared);
  const int warp = warp_index();
  if (warp == 0) shared.init();
  if (warp == 1) prefetch_packing(table.packing);
  if (warp == 2 && lane_index() < COVEY_ATTENTION_MAPS) {
    prefetch_tensor_map(map_of(table, covey_attention_record_at(&table, 0)->maps[lane_index()]));
  }
  if (Shared::IS_PAGED && threadIdx.x == 32 * 3)
    shared.copies_rows = !covey_box_keys_of(covey_paging_of(&table), table.mask);
  __syncthreads();

  if (warp >= Shared::CONSUMER_WARPS) {
    if constexpr (Shared::IS_ALONE) shrink_registers<Shared::LOADER_REGISTERS>();
    if (warp == Shared::CONSUMER_WARPS) schedule(table, shared);
    if (Shared::HAS_PORTER && warp == Shared::CONSUMER_WARPS + 3 && elect_one_lane())
      port(table, shared);
    if (warp > Shared::CONSUMER_WARPS) produce(shared, warp - Shared::CONSUMER_WARPS - 1);
  } else {
    if constexpr (Shared::IS_ALONE) grow_registers<Shared::CONSUMER_REGISTERS>();
    if (Shared::TAKES_TURNS && warp / 4 == Shared::BANDS - 1) arrive_at<256>(FIRST_SPARE_BARRIER);
    /* A third warpgroup learns of bad offsets from the scheduler, which then posts no tile. */
    if (table.packing.queries.ends &&
        (Shared::WARPGROUPS == 2 || 32 * warp < CheckMeeting::CONSUMERS)) {
      begin_launch(table.follows);
      drop_cached_data(); /* The scheduler's guess may have cached earlier offsets. */
      const PackingCheck<Element, Shared::IS_FORWARD, Shared::PIECES, Shared::HAS_MOD,
                         Shared::IS_PAGED>
          check = {table};
      if (!CheckMeeting::as_consumer(check, thread_index())) return;
    }
    typename Shared::Rings ring;
    const int band = Shared::SHARES_BAND ? 0 : warp / 4;
    for (uint32_t index = 0;; ++index) {
      const uint32_t buffer = index % Shared::BUFFERS;
      wait(&shared.rows_full[buffer], index / Shared::BUFFERS % 2);
      const covey_attention_tile &tile = shared.notices[index % Shared::NOTICES];
      if (warp_uniform(tile.sequence.queries) == 0) return;
      wait_for_map(shared, index);
      consume(shared, ring, tile,
              *covey_attention_record_at(&table, warp_uniform(tile.sequence.number)), band,
              shared.bands[buffer][band][0]);
      __syncwarp();
      release(&shared.out_full[buffer]);
    }
  }
}
