/* How a Hopper attention kernel finds its tiles, loads their rows and stores their outputs. */
#pragma once

#include "kernels/attention/balance.cuh"
#include "kernels/attention/sm90_memory.cuh"
#include "kernels/common/cluster_reduce.cuh"
#include "kernels/common/faults.cuh"
#include "kernels/common/launch_order.cuh"

template <class Shared>
struct TileSource {
  static constexpr covey_attention_shape SHAPE = Shared::SHAPE;
  using Walk = TileScheduler<typename Shared::Tiles>;
  Walk walk;
  Balancer<COVEY_MOST_ATTENTION_WORKERS * SHAPE.blocks_per_multiprocessor> dealer = {};
  typename Walk::Found found = {};
  uint32_t turn = 0, tiles = 0;
  bool owes_second_tile = false;

  DEVICE bool next(covey_attention_tile &tile) {
    const covey_attention_table &table = walk.table;
    if (owes_second_tile) {
      owes_second_tile = false;
      found.at = tiles - 1 - found.at;
    } else {
      const int shift = __ffs(static_cast<int>(table.key_parts)) - 1;
      const int64_t job = table.deals_by_cost ? dealer.next_job(walk)
                                              : (blockIdx.x + int64_t{turn++} * gridDim.x) >> shift;
      if (!walk.find(job, found)) return false;
      tiles =
          covey_query_tiles(&record_of(table, found.sequence), SHAPE.bands, found.sequence.queries);
      owes_second_tile = table.pairs_tiles && 2 * found.at + 1 != tiles;
    }
    tile = Shared::Tiles::tile_at(table, found.sequence, found.set, found.at, tiles);
    if (Shared::IS_FORWARD && table.key_parts > 1)
      tile.keys = covey_part_of_keys(tile.keys, SHAPE.keys, key_part(table), table.key_parts);
    return true;
  }
};

template <class Shared>
DEVICE void load_rows(const covey_attention_table &table, Shared &shared, uint32_t index) {
  const covey_attention_tile &tile = shared.notices[index % Shared::NOTICES];
  const covey_attention_record &record = record_of(table, tile.sequence);
  const covey_backward_record &backward = *covey_backward_of(&record);
  const int bands = Shared::FUSES ? Shared::BANDS : bands_of(record, tile);
  int end = tile.sequence.queries;
  /* d_q is summed over all of a tile's keys, so those that no query sees must be zeros, not NaN. */
  if (Shared::FUSES && table.mask.top_left) end = min(end, tile.sequence.keys + table.mask.left);
  uint64_t *landed = &shared.rows_full[index % Shared::BUFFERS];
  expect_bytes(landed, bands * Shared::OPERANDS * Shared::PANELS * record.pack *
                           record.band_tokens * LINE_BYTES);
#pragma unroll 1
  for (int operand = 0; operand < Shared::OPERANDS; ++operand) {
    const MappedTokens rows(table, operand ? backward.second_map : record.maps[COVEY_MAP_Q],
                            operand ? backward.second : record.q, tile.head / Shared::PIECES,
                            tile.sequence.first_query + tile.token,
                            record.q.data ? max(end - tile.token, 0) : 0);
#pragma unroll 1
    for (int at = 0; at < bands * Shared::PANELS; ++at) {
      const int band = at / Shared::PANELS, panel = at % Shared::PANELS;
      rows.load_band(shared.bands[index % Shared::BUFFERS][band][operand][panel], panel,
                     band * record.band_tokens, landed);
    }
  }
}

/* Returns when the tile's buffer is free again. */
template <class Shared>
DEVICE void store_rows(const covey_attention_table &table, Shared &shared, uint32_t index) {
  constexpr int PANELS = Shared::PANELS / Shared::PIECES;
  const covey_attention_tile &tile = shared.notices[index % Shared::NOTICES];
  const covey_attention_record &record = record_of(table, tile.sequence);
  const covey_backward_record &backward = *covey_backward_of(&record);
  const int bands = key_part(table) == 0 ? bands_of(record, tile) : 0;
#pragma unroll 1
  for (int output = 0; output < 1 + covey_rows_are_keys(Shared::PASS); ++output) {
    const MappedTokens rows(
        table, output ? backward.second_gradient_map : record.maps[COVEY_MAP_OUT],
        output ? backward.second_gradient : record.out, tile.head / Shared::PIECES,
        tile.sequence.first_query + tile.token, tile.sequence.queries - tile.token);
    wait(&shared.out_full[index % Shared::BUFFERS], index / Shared::BUFFERS % 2);
#pragma unroll 1
    for (int at = 0; at < bands * PANELS; ++at) {
      const int band = at / PANELS, panel = at % PANELS;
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

template <class Shared>
DEVICE void schedule(const covey_attention_table &table, Shared &shared) {
  TileSource<Shared> source = {{table}};
  /* Finding the first tile takes two microseconds, which a block that starts early has to spare. */
  source.walk.guesses = !Shared::IS_TIGHT && source.walk.may_guess() && !table.deals_by_cost;
  if (!source.walk.guesses) begin_launch(table.follows);
  for (uint32_t index = 0;;) {
    covey_attention_tile tile = {};
    bool has_tile = source.next(tile);
    if (source.walk.guesses) {
      begin_launch(table.follows);
      if (!source.walk.confirm_guess()) {
        source.turn = 0;
        source.owes_second_tile = false;
        continue;
      }
    }
    if (index == 0 && table.packing.queries.ends && !CheckMeeting::as_scheduler()) {
      has_tile = false;
      tile.sequence.queries = 0;
    }
    if (lane_index() == 0) {
      if (Shared::HAS_PORTER)
        wait(&shared.freed[index % Shared::NOTICES], (index / Shared::NOTICES + 1) % 2);
      shared.notices[index % Shared::NOTICES] = tile;
      ptx::mbarrier_arrive(&shared.posted[index % Shared::NOTICES]);
    }
    __syncwarp();
    if (Shared::IS_FORWARD && !has_tile && index > 0 && table.key_parts > 1) {
      /* This warp outlives the consumers' merging, so its barriers count it in. */
      for (int barrier = 0; barrier < 1 + barriers_to_add(table.key_parts); ++barrier)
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
DEVICE void port(const covey_attention_table &table, Shared &shared) {
  for (uint32_t index = 0, has_tile = 1; has_tile; ++index) {
    has_tile = posted_tile(shared, index) != nullptr;
    move_rows(table, shared, index, has_tile);
  }
}
