/* A Hopper attention kernel's shared memory, and the barriers that guard it. */
#pragma once

#include "kernels/attention/heads_map.cuh"
#include "kernels/attention/tile_scheduler.cuh"

using BandPanel = char[COVEY_BAND_ROWS * LINE_BYTES];

template <covey_attention_pass OWN_PASS, covey_attention_kernel KERNEL>
struct Sm90Shared {
  static constexpr covey_attention_pass PASS = OWN_PASS;
  static constexpr covey_attention_shape SHAPE = covey_attention_shape_of(PASS, KERNEL);
  static constexpr bool IS_FORWARD = PASS == COVEY_FORWARD, FUSES = PASS == COVEY_ALL_GRADIENTS;
  static constexpr int DIM = SHAPE.dim, KEYS = SHAPE.keys, BANDS = SHAPE.bands;
  static constexpr int PANELS = DIM / PANEL_DIM, CONSUMER_WARPS = 4 * BANDS;
  static constexpr int PIECES = covey_pieces_of(PASS, KERNEL), OPERANDS = IS_FORWARD ? 1 : 2;
  /* As many as fit. With more buffers, a tile's rows arrive while earlier tiles run. */
  static constexpr int STAGES = DIM == 64 ? (IS_FORWARD ? 8 : 10) : (IS_FORWARD ? 5 : 6);
  static constexpr int BUFFERS = DIM == 256 || FUSES ? 1 : (DIM == 64 && !IS_FORWARD ? 4 : 2);
  /* A block that has a multiprocessor to itself must overlap its own work, and has the registers
   * to. */
  static constexpr bool OVERLAPS = SHAPE.blocks_per_multiprocessor == 1;
  /* Consumers get the rest of the 64K, and need all they can get if they have 128 sums. */
  static constexpr bool IS_TIGHT = DIM * (1 + covey_rows_are_keys(PASS)) >= 256;
  static constexpr int LOADER_REGISTERS = IS_TIGHT ? 56 : 88;
  /* Finding a short tile takes about as long as computing it, and so does moving its rows. Where
   * there is a warp to spare, it takes the second job off the scheduler. */
  static constexpr bool HAS_PORTER = !IS_FORWARD;
  static constexpr int NOTICES = 2 * BUFFERS, SLOPE_BUFFERS = 3;

  using Tiles = RowTiles<PASS, KERNEL>;
  using Step = char[PANELS][KEYS * LINE_BYTES];
  using KeyRing = Ring<STAGES>;

  Step stages[STAGES]; /* Each holds one of the two operands of some columns. */
  BandPanel bands[BUFFERS][BANDS][OPERANDS][PANELS]; /* A band's operands, and then its outputs. */
  union {
    char slopes[SLOPE_BUFFERS][BANDS][FUSES ? sizeof(BandPanel) : 16];
    float2 largest[IS_FORWARD ? 32 * CONSUMER_WARPS : 1]; /* For the blocks that share the tile. */
  };
  /* Queries' lse in bits, and their delta. */
  union {
    alignas(16) float2 columns[STAGES / 2][covey_rows_are_keys(PASS) ? KEYS : 2];
    float2 row_terms[BUFFERS][PASS == COVEY_QUERY_GRADIENT ? BANDS * COVEY_BAND_ROWS : 1];
  };
  bool has_large_lse[STAGES / 2];        /* For each step's columns. */
  covey_attention_tile notices[NOTICES]; /* No queries after the last tile. */
  /* Those that loaders arrive at, and those that each consumer warp does. */
  uint64_t posted[NOTICES], freed[NOTICES], rows_full[BUFFERS], full[STAGES];
  uint64_t out_full[BUFFERS], empty[STAGES], slopes_full;

  /* By one warp. */
  DEVICE void init() {
    constexpr int SINGLE = 2 * NOTICES + BUFFERS + STAGES, ALL = SINGLE + BUFFERS + STAGES + 1;
    auto *barriers =
        reinterpret_cast<uint64_t *>(reinterpret_cast<char *>(this) + offsetof(Sm90Shared, posted));
    for (int at = lane_index(); at < ALL; at += 32) {
      /* The loaders of terms arrive too: at each step's second stage, or at the rows. */
      int loaders = 1;
      if (covey_rows_are_keys(PASS) && at >= SINGLE - STAGES)
        loaders += (SINGLE - at) % 2 * WARP_ARRIVALS;
      if (PASS == COVEY_QUERY_GRADIENT && at >= 2 * NOTICES && at < SINGLE - STAGES)
        loaders += WARP_ARRIVALS;
      ptx::mbarrier_init(barriers + at, at < SINGLE ? loaders : CONSUMER_WARPS * WARP_ARRIVALS);
    }
    ptx::fence_proxy_async(ptx::space_shared); /* TMA signals some through the async proxy. */
  }

  /* Even a tile that sees no key takes a step, of zeros. So no warp gets far ahead of another. */
  static DEVICE int steps_of(const covey_attention_tile &tile) {
    return max((tile.keys.end - tile.keys.first + KEYS - 1) / KEYS, 1);
  }

  DEVICE KeyRing next_stage(KeyRing &ring) {
    wait(&full[ring.stage()], ring.phase());
    return ring.take();
  }

  /* For a consumer warp, and columns that none of its band's rows sees. */
  DEVICE void skip(KeyRing &ring, int steps) {
#pragma unroll 1
    for (int left = 2 * steps; left > 0; --left) {
      const KeyRing stage = next_stage(ring);
      __syncwarp(); /* No lane may still wait for this phase when the stage is filled again. */
      release(&empty[stage.stage()]);
    }
  }

  DEVICE void wait_until_empty(KeyRing ring) { wait(&empty[ring.stage()], ring.phase() ^ 1); }

  /* For the producer, once the stage is empty. */
  DEVICE void load_step(const MappedTokens &columns_of_tile, int step, KeyRing stage) {
    expect_bytes(&full[stage.stage()], sizeof(Step));
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel)
      columns_of_tile.load_keys(stages[stage.stage()][panel], panel, step * KEYS,
                                &full[stage.stage()]);
  }
};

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
DEVICE int bands_of(const covey_attention_record &record, const covey_attention_tile &tile) {
  return tile.sequence.queries - tile.token > record.band_tokens ? 2 : 1;
}

DEVICE uint32_t key_part(const covey_attention_table &table) {
  return blockIdx.x & (table.key_parts - 1);
}
