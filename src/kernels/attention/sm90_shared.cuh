/* The shared memory of attention's sm90 kernels, the barriers that guard it, and its rings. */
#pragma once

#include "kernels/attention/sm90_score_mod.cuh"
#include "kernels/attention/tile_scheduler.cuh"

using BandPanel = char[COVEY_BAND_ROWS * LINE_BYTES];

DEVICE constexpr int panels_of(int dim) { return (dim + PANEL_DIM - 1) / PANEL_DIM; }

/* Pages come in runs of 32 keys for each of two warps. Shorter steps leave room for a stage. */
DEVICE constexpr covey_attention_shape with_pages(covey_attention_shape shape) {
  if (shape.keys % 64 != 0) shape.keys = 64, ++shape.stages;
  return shape;
}

template <covey_attention_pass OWN_PASS, covey_attention_kernel KERNEL, int EXTRAS>
struct Sm90Shared {
  static constexpr covey_attention_pass PASS = OWN_PASS;
  static constexpr bool IS_FORWARD = PASS == COVEY_FORWARD, FUSES = PASS == COVEY_ALL_GRADIENTS;
  static constexpr bool HAS_MOD = covey_is_score_mod(KERNEL), HAS_EXTRAS = EXTRAS != 0;
  static constexpr bool IS_PAGED = EXTRAS == COVEY_WITH_PAGES;
  static constexpr covey_attention_shape SHAPE =
      IS_PAGED ? with_pages(covey_attention_shape_of(PASS, KERNEL))
               : covey_attention_shape_of(PASS, KERNEL);
  static constexpr int DIM = SHAPE.dim, V_DIM = SHAPE.v_dim, KEYS = SHAPE.keys, BANDS = SHAPE.bands;
  static constexpr int STAGES = SHAPE.stages, BUFFERS = SHAPE.buffers;
  static constexpr int PANELS = panels_of(DIM), V_PANELS = panels_of(V_DIM);
  static_assert(V_DIM <= DIM, "a stage or an operand's panels have room for either");
  /* The elements in each panel of the rows. QuerySums needs each half of k to start a panel. */
  static constexpr int ROW_PANEL_DIM = FUSES && DIM > PANEL_DIM ? DIM / 2 : PANEL_DIM;
  static constexpr int PIECES = covey_pieces_of(PASS, KERNEL), OPERANDS = IS_FORWARD ? 1 : 2;
  /* Whether two warpgroups share one band of keys, and find a gradient each. */
  static constexpr bool SHARES_BAND = BANDS == 1;
  static constexpr int WARPGROUPS = SHARES_BAND ? 2 : BANDS, CONSUMER_WARPS = 4 * WARPGROUPS;
  static constexpr int BIAS_SLOTS = IS_FORWARD && DIM == 128 ? 1 : 2;
  /* A block that has a multiprocessor to itself has the registers to overlap its own steps. With
   * score_mod they go to that instead. */
  static constexpr bool IS_ALONE = SHAPE.blocks_per_multiprocessor == 1,
                        OVERLAPS = IS_ALONE && !HAS_MOD;
  /* A consumer's registers for its accumulators, and for a step's scores and slopes or weights. */
  static constexpr int ACCUM_REGISTERS =
      (IS_FORWARD ? V_DIM : DIM + (covey_rows_are_keys(PASS) && !SHARES_BAND ? V_DIM : 0)) /
      PIECES / 2;
  static constexpr int STEP_REGISTERS = IS_FORWARD ? KEYS * 3 / 4 : KEYS;
  /* Consumers get the rest of the 64K, and these need all that they can get. */
  static constexpr bool IS_TIGHT =
      ACCUM_REGISTERS >= 128 || WARPGROUPS == 3 ||
      (!HAS_MOD && ACCUM_REGISTERS + STEP_REGISTERS > (IS_FORWARD ? 160 : 128));
  /* A scheduler with the extras needs more than 56, and gets them unless the steps are long too. */
  static constexpr int LOADER_REGISTERS = IS_TIGHT && (!HAS_EXTRAS || (DIM == 128 && KEYS == 64))
                                              ? 56
                                              : (IS_TIGHT || HAS_MOD ? 72 : 88);
  static constexpr int CONSUMER_REGISTERS =
      (504 + 8 * (WARPGROUPS == 3) - LOADER_REGISTERS) / WARPGROUPS;
  /* Finding a short tile takes about as long as computing it, and so does moving its rows. Where
   * there is a warp to spare, it takes the second job off the scheduler. */
  static constexpr bool HAS_PORTER = !IS_FORWARD && !FUSES;
  /* Whether the host always has the deltas worked out beforehand. */
  static constexpr bool HAS_DELTAS = FUSES || covey_is_narrow(KERNEL);
  /* Whether dropout's words of the rows wait in shared memory, for want of registers. */
  static constexpr bool PARKS_WORDS = HAS_MOD && !IS_ALONE;
  /* Where the softmax is as long as the products, the warpgroups start those in a fixed order. */
  static constexpr bool TAKES_TURNS = IS_FORWARD && OVERLAPS && DIM < 128;
  static constexpr int PAGE_LOADERS = IS_ALONE ? 2 : 1; /* Warps. */
  static constexpr int NOTICES = 2 * BUFFERS;

  using Tiles = RowTiles<PASS, KERNEL, IS_PAGED>;
  using Step = char[PANELS][KEYS * LINE_BYTES];
  using KeyRing = Ring<STAGES>;
  using BiasRing = Ring<BIAS_SLOTS>;
  using Slot = BiasSlot<KEYS, covey_rows_are_keys(PASS)>;
  using Map = cuda::std::conditional_t<HAS_MOD, TileMods, AllSteps>;
  template <class Element, bool LOWERS = false>
  using Scores =
      cuda::std::conditional_t<HAS_MOD, Sm90ModScores<Element, Sm90Shared>, Sm90Scores<LOWERS>>;

  struct Notice : covey_attention_tile, Map {};

  /* Where a warp is in both rings. */
  struct Rings : KeyRing {
    BiasRing slots;
  };

  static constexpr int SLOT_STAGES =
      HAS_MOD ? (BIAS_SLOTS * Slot::BYTES - 1) / sizeof(Step) + 1 : 0;

  /* Each of the ring's holds one of the two operands of some columns. The rest are the slots. */
  Step stages[STAGES + SLOT_STAGES];
  BandPanel bands[BUFFERS][BANDS][OPERANDS][PANELS]; /* A band's operands, and then its outputs. */
  union {
    struct { /* For QuerySums. */
      char slopes[2][panels_of(KEYS)][BANDS][FUSES ? sizeof(BandPanel) : 16];
      /* Each warpgroup's half of a step's part of d_q, as covey_q_sums_at lays it out. */
      float4 q_sums[BANDS][FUSES ? KEYS * DIM / 2048 : 1][FUSES ? COVEY_BAND_ROWS * 4 : 1];
    };
    float4 handed[SHARES_BAND ? KEYS / 8 : 1][SHARES_BAND ? 128 : 1]; /* Weights, by thread. */
    float2 largest[IS_FORWARD ? 32 * CONSUMER_WARPS : 1]; /* For the blocks that share the tile. */
  };
  /* Queries' lse and delta, as Scores::for_steps gives them. Columns go by place_of_column. */
  union {
    alignas(16) f32 columns[STAGES / 2][2][covey_rows_are_keys(PASS) ? KEYS : 4];
    float2 row_terms[BUFFERS][PASS == COVEY_QUERY_GRADIENT ? BANDS * COVEY_BAND_ROWS : 1];
  };
  ScoreMod<f32>::RowWords parked_words[PARKS_WORDS ? 32 * CONSUMER_WARPS : 1];
  bool has_large_lse[STAGES / 2]; /* For each step's columns. */
  Notice notices[NOTICES];        /* No queries after the last tile. */
  /* Those that loaders arrive at, and those that each consumer warp does. */
  uint64_t posted[NOTICES], freed[NOTICES], rows_full[BUFFERS], full[STAGES];
  uint64_t out_full[BUFFERS], empty[STAGES], slopes_full;
  uint64_t mapped[NOTICES], bias_full[BIAS_SLOTS], bias_empty[BIAS_SLOTS]; /* For score_mod. */
  bool copies_rows; /* Whether pages come by cp.async. */

  /* By one warp. */
  DEVICE void init() {
    constexpr int SINGLE = 2 * NOTICES + BUFFERS + STAGES, ALL = SINGLE + BUFFERS + STAGES + 1;
    auto *barriers = static_cast<uint64_t *>(__cvta_shared_to_generic(shared_address(posted)));
    if (const int at = lane_index(); HAS_MOD && at < NOTICES + 2 * BIAS_SLOTS)
      ptx::mbarrier_init(barriers + ALL + at,
                         at < NOTICES + BIAS_SLOTS ? 1 : CONSUMER_WARPS * WARP_ARRIVALS);
    for (int at = lane_index(); at < ALL; at += 32) {
      /* The loaders of terms arrive too: at each step's second stage, or at the rows. */
      int loaders = HAS_MOD && at >= SINGLE - STAGES ? WARP_ARRIVALS : 1;
      if (IS_PAGED && at >= SINGLE - STAGES) loaders = 32 * PAGE_LOADERS;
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
    return max(::steps_of<KEYS>(tile), 1);
  }

  static DEVICE const Map &map_of(const covey_attention_tile &notice) {
    return static_cast<const Notice &>(notice);
  }

  DEVICE char *bias_slot(uint32_t slot) {
    return reinterpret_cast<char *>(stages[STAGES * HAS_MOD]) + slot * Slot::BYTES;
  }

  /* A consumer warp's. */
  template <class Own>
  DEVICE Own scores_for(const RowMasks &masks, [[maybe_unused]] Rings &rings) {
    if constexpr (HAS_MOD) {
      return {masks, *this, rings.slots};
    } else {
      return {masks};
    }
  }

  DEVICE KeyRing next_stage(KeyRing &ring) {
    const bool fences = IS_PAGED && copies_rows;
    wait(&full[ring.stage()], ring.phase());
    /* cp.async writes through the generic proxy, and wgmma reads through the async one. */
    if (fences) ptx::fence_proxy_async(ptx::space_shared);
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

  /* The same for those of a tile's steps from `first` up to `end` that are loaded. */
  DEVICE void skip(Rings &rings, const covey_attention_tile &tile, int first, int end) {
    if constexpr (HAS_MOD) {
      const Map &map = map_of(tile);
#pragma unroll 1
      for (int step = first; (step = warp_uniform(map.next(step))) < end; ++step) {
        if (warp_uniform(map.is_mapped && map.changes(step))) {
          wait(&bias_full[rings.slots.stage()], rings.slots.phase());
          __syncwarp();
          release(&bias_empty[rings.slots.take().stage()]);
        }
        skip(rings, 1);
      }
    } else {
      skip(rings, end - first);
    }
  }

  DEVICE void wait_until_empty(KeyRing ring) { wait(&empty[ring.stage()], ring.phase() ^ 1); }

  /* For the producer, which with score_mod is a whole warp. */
  template <int OWN_PANELS>
  DEVICE void load_step(const MappedKeys &keys, int step, KeyRing &ring) {
    wait_until_empty(ring);
    const uint32_t stage = ring.take().stage();
    if (HAS_MOD) __syncwarp(); /* All lanes have read the notice before the step can free it. */
    if (HAS_MOD && !elect_one_lane()) {
      if (WARP_ARRIVALS > 1) release(&full[stage]);
      return;
    }
    expect_bytes(&full[stage], OWN_PANELS * sizeof stages[0][0]);
#pragma unroll
    for (int panel = 0; panel < OWN_PANELS; ++panel)
      keys.load(stages[stage][panel], panel, step * KEYS, &full[stage]);
  }

  /* Loads the steps that `map` shows, first to last, for one head of a tile's columns. */
  DEVICE void load_steps(Operands operands, const covey_attention_tile &tile, const Map &map,
                         int head, Rings &rings) {
    const TileKeys::Span columns = TileKeys{tile}.span();
    const MappedKeys first(operands, COVEY_MAP_K, head, columns),
        second(operands, COVEY_MAP_V, head, columns);
    const int steps = steps_of(tile);
    [[maybe_unused]] const typename Slot::Source bias(operands, tile,
                                                      covey_rows_are_keys(PASS) ? head : tile.head);
#pragma unroll 1
    for (int step = 0; (step = map.next(step)) < steps; ++step) {
      load_step<PANELS>(first, step, rings);
      if constexpr (HAS_MOD) {
        if (map.is_mapped && map.changes(step)) {
          wait(&bias_empty[rings.slots.stage()], rings.slots.phase() ^ 1);
          const uint32_t slot = rings.slots.take().stage();
          if (elect_one_lane()) bias.load(bias_slot(slot), step, &bias_full[slot]);
        }
      }
      load_step<V_PANELS>(second, step, rings);
    }
  }
};
