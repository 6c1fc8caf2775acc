/* The Hopper attention kernel's shared memory, and the two warps that fill and empty it. */
#pragma once

#include "kernels/attention/heads_map.cuh"
#include "kernels/attention/sequence_walk.cuh"
#include "kernels/k_parts.cuh"
#include "kernels/launch_order.cuh"

template <covey_attention_kernel KERNEL>
struct HopperShared {
  static constexpr covey_attention_shape SHAPE = covey_attention_shape_of(KERNEL);
  static constexpr int DIM = SHAPE.dim, KEYS = SHAPE.keys, BANDS = SHAPE.bands;
  static constexpr int PANELS = DIM / PANEL_DIM, CONSUMER_WARPS = 4 * BANDS;
  /* As many as fit. With two buffers, a tile's Q arrives while the last tile runs. */
  static constexpr int STAGES = DIM == 64 ? 8 : 5, BUFFERS = DIM == 256 ? 1 : 2;
  /* A block that has a multiprocessor to itself must overlap its own work, and has the registers
   * to. */
  static constexpr bool OVERLAPS = SHAPE.blocks_per_multiprocessor == 1;
  static constexpr int NOTICES = 2 * BUFFERS;

  using Step = char[PANELS][KEYS * LINE_BYTES];

  Step stages[STAGES]; /* Each holds K or V. */
  /* A band's Q, and then its output. */
  char bands[BUFFERS][BANDS][PANELS][COVEY_BAND_ROWS * LINE_BYTES];
  float2 largest[32 * CONSUMER_WARPS];   /* For the other blocks that share the tile. */
  covey_attention_tile notices[NOTICES]; /* No queries after the last tile. */
  uint64_t posted[NOTICES];
  uint64_t q_full[BUFFERS], out_full[BUFFERS];
  uint64_t full[STAGES], empty[STAGES];

  DEVICE void init() {
    for (uint64_t &barrier : posted) ptx::mbarrier_init(&barrier, 1);
    for (int buffer = 0; buffer < BUFFERS; ++buffer) {
      ptx::mbarrier_init(&q_full[buffer], 1);
      ptx::mbarrier_init(&out_full[buffer], int{CONSUMER_WARPS});
    }
    for (int stage = 0; stage < STAGES; ++stage) {
      ptx::mbarrier_init(&full[stage], 1);
      ptx::mbarrier_init(&empty[stage], int{CONSUMER_WARPS});
    }
    ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
  }

  /* Even a tile that sees no key takes a step, of zeros. So no warp gets far ahead of another. */
  static DEVICE int steps_of(const covey_attention_tile &tile) {
    return max((tile.keys.end - tile.keys.first + KEYS - 1) / KEYS, 1);
  }
};

/* Those of a tile's bands that have any token. */
DEVICE int bands_of(const covey_attention_record &record, const covey_attention_tile &tile) {
  return tile.sequence.queries - tile.token > record.band_tokens ? 2 : 1;
}

DEVICE uint32_t key_part(const covey_attention_table &table) {
  return blockIdx.x & (table.key_parts - 1);
}

/* ---- The scheduler: finds tiles, loads their Q and stores their output ---- */

template <covey_attention_kernel KERNEL>
struct TileSource {
  static constexpr covey_attention_shape SHAPE = covey_attention_shape_of(KERNEL);
  using Walk = SequenceWalk<QueryTiles<KERNEL>>;
  Walk walk;
  SequenceDealer<COVEY_MOST_ATTENTION_WORKERS * SHAPE.blocks_per_multiprocessor> dealer = {};
  typename Walk::Found found = {};
  int64_t turn = 0;
  bool owes_early_tile = false;

  DEVICE bool next(covey_attention_tile &tile) {
    const covey_attention_table &table = walk.table;
    uint32_t number = found.at;
    if (owes_early_tile) {
      owes_early_tile = false;
    } else {
      const int shift = __ffs(static_cast<int>(table.key_parts)) - 1;
      const int64_t job =
          table.deals_by_cost ? dealer.next_job(walk) : (blockIdx.x + turn++ * gridDim.x) >> shift;
      if (!walk.find(job, found)) return false;
      number = covey_query_tiles(&record_of(table, found.sequence), SHAPE.bands,
                                 found.sequence.queries) -
               1 - found.at;
      owes_early_tile = table.pairs_tiles && number != found.at;
    }
    tile = covey_attention_tile_at(&table, SHAPE.bands, found.sequence, found.set, number);
    if (table.key_parts > 1)
      tile.keys = covey_part_of_keys(tile.keys, SHAPE.keys, key_part(table), table.key_parts);
    return true;
  }
};

template <class Shared>
DEVICE void load_q(const covey_attention_table &table, Shared &shared, uint32_t index) {
  const covey_attention_tile &tile = shared.notices[index % Shared::NOTICES];
  const covey_attention_record &record = record_of(table, tile.sequence);
  const MappedTokens q(table, record.maps[COVEY_MAP_Q], record.q, tile.head,
                       tile.sequence.first_query + tile.token,
                       record.q.data ? tile.sequence.queries - tile.token : 0);
  const int bands = bands_of(record, tile);
  uint64_t *landed = &shared.q_full[index % Shared::BUFFERS];
  expect_bytes(landed, bands * Shared::PANELS * record.pack * record.band_tokens * LINE_BYTES);
#pragma unroll 1
  for (int band = 0; band < bands; ++band) {
#pragma unroll 1
    for (int panel = 0; panel < Shared::PANELS; ++panel)
      q.load_band(shared.bands[index % Shared::BUFFERS][band][panel], panel,
                  band * record.band_tokens, landed);
  }
}

/* Returns when the tile's buffer is free again. */
template <class Shared>
DEVICE void store_output(const covey_attention_table &table, Shared &shared, uint32_t index) {
  const covey_attention_tile &tile = shared.notices[index % Shared::NOTICES];
  const covey_attention_record &record = record_of(table, tile.sequence);
  const MappedTokens out(table, record.maps[COVEY_MAP_OUT], record.out, tile.head,
                         tile.sequence.first_query + tile.token,
                         tile.sequence.queries - tile.token);
  const int bands = key_part(table) == 0 ? bands_of(record, tile) : 0;
  wait(&shared.out_full[index % Shared::BUFFERS], index / Shared::BUFFERS % 2);
#pragma unroll 1
  for (int band = 0; band < bands; ++band) {
#pragma unroll 1
    for (int panel = 0; panel < Shared::PANELS; ++panel)
      out.store_band(shared.bands[index % Shared::BUFFERS][band][panel], panel,
                     band * record.band_tokens);
  }
  ptx::cp_async_bulk_commit_group();
  wait_for_stored_boxes<0>();
}

template <covey_attention_kernel KERNEL>
DEVICE void schedule(const covey_attention_table &table, HopperShared<KERNEL> &shared) {
  using Shared = HopperShared<KERNEL>;
  TileSource<KERNEL> source = {{table}};
  begin_launch(table.follows);
  for (uint32_t index = 0;; ++index) {
    covey_attention_tile tile = {};
    const bool has_tile = source.next(tile);
    if (lane_index() == 0) {
      shared.notices[index % Shared::NOTICES] = tile;
      ptx::mbarrier_arrive(&shared.posted[index % Shared::NOTICES]);
    }
    __syncwarp();
    if (!has_tile && index > 0 && table.key_parts > 1) {
      /* This warp outlives the consumers' merging, so its barriers count it in. */
      for (int barrier = 0; barrier < 1 + barriers_to_add(table.key_parts); ++barrier)
        sync_cluster();
    }
    if (elect_one_lane()) {
      if (index >= Shared::BUFFERS) store_output(table, shared, index - Shared::BUFFERS);
      if (has_tile) {
        load_q(table, shared, index);
      } else {
        ptx::mbarrier_arrive(&shared.q_full[index % Shared::BUFFERS]);
        if (Shared::BUFFERS > 1 && index > 0) store_output(table, shared, index - 1);
        end_launch(table.follows);
      }
    }
    __syncwarp();
    if (!has_tile) return;
  }
}

/* ---- The producer: loads K and V, from a tile's last keys to its first ---- */

template <class Shared>
DEVICE void load_step(const MappedTokens &keys, int step, Shared &shared,
                      Ring<Shared::STAGES> &ring) {
  uint64_t *landed = &shared.full[ring.stage()];
  wait(&shared.empty[ring.stage()], ring.phase() ^ 1);
  expect_bytes(landed, sizeof(typename Shared::Step));
#pragma unroll
  for (int panel = 0; panel < Shared::PANELS; ++panel)
    keys.load_keys(shared.stages[ring.stage()][panel], panel, step * Shared::KEYS, landed);
  ring.take();
}

/* The maps end at the tile's last key, so the zeros after it keep other rows' NaN out. */
template <class Shared>
DEVICE void produce(const covey_attention_table &table, Shared &shared) {
  Ring<Shared::STAGES> ring;
  for (uint32_t index = 0;; ++index) {
    wait(&shared.posted[index % Shared::NOTICES], index / Shared::NOTICES % 2);
    const covey_attention_tile tile = shared.notices[index % Shared::NOTICES];
    if (tile.sequence.queries == 0) return;
    const covey_attention_record &record = record_of(table, tile.sequence);
    const int first = tile.sequence.first_key + tile.keys.first,
              count = tile.keys.end - tile.keys.first;
    const MappedTokens k(table, record.maps[COVEY_MAP_K], record.k, tile.kv_head, first, count);
    const MappedTokens v(table, record.maps[COVEY_MAP_V], record.v, tile.kv_head, first, count);
    /* In the order of use: overlapped steps want each K before the last step's V. */
    int step = Shared::steps_of(tile) - 1;
    if (Shared::OVERLAPS) load_step(k, step, shared, ring);
#pragma unroll 1
    for (; step >= 0; --step) {
      if (step >= Shared::OVERLAPS) load_step(k, step - Shared::OVERLAPS, shared, ring);
      load_step(v, step, shared, ring);
    }
  }
}
