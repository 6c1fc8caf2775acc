/* The sm90 kernel: Hopper, f16 and bf16, operands that TMA can load.
 *
 * A block is persistent. Its tile scheduler reads the source, its producer thread loads A and B
 * into a ring of stages, and its two consumer warpgroups each multiply 64 of a tile's rows by up to
 * 256 columns. The two blocks of a pair take neighbouring tiles of one product in step, and each
 * loads half of the operand that they share for both; or, where a cluster shares one tile, a part
 * of its K. */
#pragma once

#include "gemm/table.h"
#include "kernels/common/barrier.cuh"
#include "kernels/common/cluster_reduce.cuh"
#include "kernels/common/second_level.cuh"
#include "kernels/common/sm90_ptx.cuh"
#include "kernels/common/wgmma.cuh"
#include "kernels/gemm/epilogue.cuh"
#include "kernels/gemm/ragged_source.cuh"
#include "kernels/gemm/table_source.cuh"

/* ---- Shared memory: a ring of stages, and notices that say what they hold ---- */

constexpr int BOX = COVEY_SM90_BOX, BOX_BYTES = BOX * BOX * 2;
constexpr int STAGES = 4;
constexpr int CONSUMER_WARPS = 4 * A_BOXES;
/* The scheduler writes a notice at most STAGES + 3 tiles after one that a consumer still reads. */
constexpr int NOTICES = 2 * STAGES;

using Box = char[BOX_BYTES];

struct Shared {
  Box stages[STAGES]
            [STAGE_BOXES]; /* The swizzle repeats every 1024 bytes, so boxes are aligned to that. */
  char staging[CONSUMER_WARPS][STAGING_BYTES<f16>];
  /* Consumers may read one once its tile's first stage is full. k is 0 after the last tile. */
  Sm90Tile notices[NOTICES];
  uint64_t posted, taken;     /* The scheduler has written a notice; the producer has read it. */
  uint64_t full[STAGES];      /* The producer has arrived and all boxes have landed. */
  uint64_t untrimmed[STAGES]; /* The same, where the trimmer comes before the consumers. */
  uint64_t empty[STAGES]; /* The consumer warps of both blocks are done: a load writes to both. */
};

static_assert(sizeof(Shared) <= COVEY_SM90_SHARED_BYTES);
static_assert(COVEY_SM90_THREADS == 32 * (4 + CONSUMER_WARPS));

using StageRing = Ring<STAGES>;

/* TMA cannot gather lines. A source that sets one of these has two warps load that operand with its
 * `gather`, and brings its own epilogue: `prepare` runs before a tile's product, and `finish` after
 * it. A gathered B is K-major. Beside a gathered A, neither operand is. */
template <class Source>
constexpr bool GATHERS_A = false;
template <class Source>
constexpr bool GATHERS_B = false;
template <class Source>
constexpr bool GATHERS = GATHERS_A<Source> || GATHERS_B<Source>;

DEVICE uint32_t pair_member() { return blockIdx.x % COVEY_SM90_CLUSTER; }

/* A constant for tables, whose lists seldom have long thin tiles, and where lines are gathered. */
template <class Source>
DEVICE Packing packing_of(const Sm90Input &input) {
  return Source::IS_RAGGED && !GATHERS<Source> ? input.packing : Packing::single();
}

/* ---- Scheduler ---- */

template <bool IN_DEVICE_MEMORY>
DEVICE void fetch_map(const void *map) {
  /* Another map may have lain at this address, and TMA's cache would not notice the change.
   * A plan's come from the host, hence the scope. */
  if constexpr (IN_DEVICE_MEMORY) {
    ptx::fence_proxy_tensormap_generic(ptx::sem_acquire, ptx::scope_sys, map,
                                       ptx::n32_t<COVEY_TENSOR_MAP_BYTES>{});
  }
  prefetch_tensor_map(map);
}

/* Finding a tile takes several trips to memory, which would starve the stages if the producer made
 * them. One thread schedules from a table, and a warp from offsets. */
template <class Source>
DEVICE void schedule(Source source, Shared &shared) {
  const bool posts = !Source::IS_RAGGED || lane_index() == 0;
  source.open();
  for (uint32_t tiles = 0;; ++tiles) {
    bool has_tile = source.next_turn();
    Sm90Tile &notice = shared.notices[tiles % NOTICES];
    if (has_tile) source.job().describe(notice, pair_member());
    if (has_tile && !Source::IS_RAGGED) {
      fetch_map<Source::IN_DEVICE_MEMORY>(notice.input.a.map);
      fetch_map<Source::IN_DEVICE_MEMORY>(notice.input.b.map);
    }
    if constexpr (Source::IS_RAGGED) {
      if (tiles == 0 && !source.offsets_passed()) has_tile = false;
    }
    if (posts) {
      if (!has_tile) notice.input.k = 0;
      wait(&shared.taken, (tiles + 1) % 2);
      ptx::mbarrier_arrive(&shared.posted);
    }
    if (!has_tile) return;
  }
}

template <class Source>
DEVICE void schedule_all(const Source &source, Shared &shared) {
  schedule(source, shared);
}

/* A device table has no sm90 parts, and its first tile waits for the scheduler's every step. */
DEVICE void schedule_all(const ResidentSource<true, true> &source, Shared &shared) {
  if (source.is_prepared()) {
    schedule(ResidentSource<true, false, true>(source.resident), shared);
  } else {
    schedule(source, shared);
  }
}

/* ---- Producer ---- */

/* A table's maps have two dimensions, and a ragged product's four. */
template <int RANK, int BOXES>
DEVICE void load_boxes(Box *boxes, const Sm90Operand &operand, int k, uint64_t *landed,
                       int apart = BOX) {
#pragma unroll
  for (int box = 0; box < BOXES; ++box) {
    if (box * BOX >= operand.length) break;
    const int side = operand.first + box * apart;
    int32_t corner[RANK] = {operand.k_major ? k : side, operand.k_major ? side : k};
    if constexpr (RANK == 4) corner[2] = operand.outer[0], corner[3] = operand.outer[1];
    if (!operand.shared) {
      ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, boxes[box], operand.map,
                                corner, landed);
    } else if (box % COVEY_SM90_CLUSTER == pair_member()) {
      constexpr uint16_t both_blocks = 0b11;
      ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, boxes[box], operand.map,
                                corner, landed, both_blocks);
    }
  }
}

DEVICE void wait_until_empty(Shared &shared, StageRing ring) {
  wait(&shared.empty[ring.stage()], ring.phase() ^ 1);
}

template <class Source>
DEVICE void produce(const Source &source, Shared &shared) {
  constexpr int RANK = Source::IS_RAGGED ? 4 : 2;
  constexpr bool MOVES_K = !GATHERS_B<Source> && (Source::IS_RAGGED || Source::IS_LONG);
  uint64_t *const landings = source.trims_k() ? shared.untrimmed : shared.full;
  StageRing ring;
  for (uint32_t tiles = 0;; ++tiles) {
    wait(&shared.posted, tiles % 2);
    const Sm90Input input = shared.notices[tiles % NOTICES].input;
    ptx::mbarrier_arrive(&shared.taken);
    if (input.k == 0) break;
    if (tiles == 0) source.begin();

    /* A block without a tile loads nothing, but keeps step so that the barriers stay in phase. */
    const int a_boxes = GATHERS_A<Source> ? 0 : box_count(input.a.length);
    const int b_boxes = GATHERS_B<Source> ? 0 : box_count(input.b.length);
    const uint32_t bytes = (a_boxes + b_boxes) * BOX_BYTES;
    const Packing packing = packing_of<Source>(input);
    for (int k = 0; k < input.k; ++ring.count) {
      const int steps = packing.steps == 1 ? 1 : min(packing.steps, box_count(input.k - k));
      Box *boxes = shared.stages[ring.stage()];
      uint64_t *landed = &landings[ring.stage()];
      wait_until_empty(shared, ring);
      expect_bytes(landed, steps * bytes);
#pragma unroll 1
      for (int step = 0; step < steps; ++step, k += BOX, boxes += packing.step_boxes) {
        if constexpr (GATHERS_B<Source>) {
          source.load_a(boxes, input.a, k, landed);
          continue;
        }
        if constexpr (!GATHERS_A<Source>)
          load_boxes<RANK, A_BOXES>(boxes, input.a, k + (MOVES_K ? input.a.first_k : 0), landed);
        load_boxes<RANK, B_BOXES>(boxes + packing.a_boxes, input.b,
                                  k + (MOVES_K ? input.b.first_k : 0), landed);
      }
    }
  }

  wait_until_empty(shared, ring);
  ptx::mbarrier_arrive(&landings[ring.stage()]);
  /* This block must live until the other's consumers have made their last arrivals in it. */
  for (int stage = 1; stage < STAGES; ++stage)
    wait_until_empty(shared, StageRing{ring.count + stage});
  source.end(true);
}

/* ---- Trimmer ---- */

/* Zeroes K from `first` up to `end` in a stage of one step. */
DEVICE void zero_k(Box *stage, const Sm90Input &input, int first, int end) {
  for (int side = lane_index(); side < STAGE_BOXES * BOX; side += 32) {
    const bool k_major = side < A_BOXES * BOX ? input.a.k_major : input.b.k_major;
    for (int k = first; k < end; ++k) {
      const int line = k_major ? side % BOX : k, element = k_major ? k : side % BOX;
      reinterpret_cast<uint16_t *>(stage[side / BOX])[line * BOX + (element ^ line % 8 * 8)] = 0;
    }
  }
  ptx::fence_proxy_async(ptx::space_shared); /* wgmma reads through the async proxy. */
}

/* TMA cannot start or stop at will inside a line. So where groups cut K-major lines, a tile's first
 * and last stages hold some of its neighbours' K, which a warp zeroes before it passes them on. */
DEVICE void trim(Shared &shared) {
  StageRing ring;
  for (uint32_t tiles = 0;; ++tiles) {
    wait(&shared.untrimmed[ring.stage()], ring.phase());
    const Sm90Input &input = shared.notices[tiles % NOTICES].input;
    const int end = input.k;
    for (int k = 0; k == 0 || k < end; k += BOX, ++ring.count) {
      wait(&shared.untrimmed[ring.stage()], ring.phase());
      Box *stage = shared.stages[ring.stage()];
      if (k == 0 && end > 0 && input.k_head > 0) zero_k(stage, input, 0, input.k_head);
      if (end - k < BOX && end % 16 != 0) zero_k(stage, input, end - k, (end - k + 15) / 16 * 16);
      __syncwarp();
      if (lane_index() == 0) ptx::mbarrier_arrive(&shared.full[ring.stage()]);
    }
    if (end == 0) return;
  }
}

/* ---- Epilogues ---- */

/* The ways to D that only ragged tiles take: through TMA, and transposed. The
 * four warps of a warpgroup share their staging memory for both. */

constexpr int BOX_ACCUMS = BOX * BOX / 128; /* Of each thread. */

/* A consumer warpgroup, as one of its warps sees it. */
struct Warpgroup {
  int index, warp;
  char *staging;

  DEVICE void sync() const { sync_threads<128>(1 + index); }
};

/* A transposed tile's bias for the two rows of accumulators that a lane has. */
struct RowBias {
  f32 values[2] = {};

  template <class Element>
  DEVICE void load(const TileOutput &out, int top) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int col = top + lane_index() / 4 + 8 * half;
      if (!out.addends.bias.data || col >= out.extent.cols) continue;
      values[half] = f32(*element_at<const Element>(out.addends.bias, out.extent, 0, col));
    }
  }
};

using RoundedBox = uint32_t[4][4];

template <class Element>
DEVICE void round_box(const f32 *accum, f32 alpha, const RowBias &bias, RoundedBox &pairs) {
#pragma unroll
  for (int at = 0; at < BOX_ACCUMS; at += 2) {
    const f32 addend = bias.values[at / 2 % 2];
    /* NOLINTNEXTLINE(*CallAndMessage): unset past the width, never stored */
    const f32 low = fmaf(alpha, accum[at], addend), high = fmaf(alpha, accum[at + 1], addend);
    pairs[at / 8][at / 2 % 4] = round_pair<Element>(low, high);
  }
}

template <class Element, bool TRANSPOSED>
DEVICE void stage_box(const f32 *accum, f32 alpha, const RowBias &bias, uint32_t box, int warp) {
  RoundedBox pairs;
  round_box<Element>(accum, alpha, bias, pairs);
  stage_pairs<TRANSPOSED>(pairs, box, warp);
}

/* Half of a full tile's rounded sums, which fills the staging memory. */
struct HalfTile {
  RoundedBox boxes[2];
  int corner[4];

  template <class Element>
  DEVICE void round(const Sm90Tile &tile, const f32 *accum, int half, bool transposed, int group) {
#pragma unroll
    for (int at = 0; at < 2; ++at)
      round_box<Element>(accum + (2 * half + at) * BOX_ACCUMS, static_cast<f32>(tile.output.alpha),
                         {}, boxes[at]);
    corner[0] = tile.finish.corner[0] + BOX * (transposed ? group : 2 * half);
    corner[1] = tile.finish.corner[1] + BOX * (transposed ? 2 * half : group);
    corner[2] = 0, corner[3] = tile.finish.corner[3];
  }

  DEVICE void store(const void *map, bool transposed, Warpgroup group) const {
    const uint32_t first = shared_address(group.staging);
    if (group.warp == 0) wait_for_stored_boxes<0>();
    group.sync(); /* The half before has left this memory. */
#pragma unroll
    for (int at = 0; at < 2; ++at) {
      if (transposed) {
        stage_pairs<true>(boxes[at], first + at * BOX_BYTES, group.warp);
      } else {
        stage_pairs<false>(boxes[at], first + at * BOX_BYTES, group.warp);
      }
    }
    ptx::fence_proxy_async(ptx::space_shared); /* TMA reads through the async proxy. */
    group.sync();
    if (group.warp > 0 || !elect_one_lane()) return;
    store_box(map, corner, first);
    store_box(
        map, {corner[0] + (transposed ? 0 : BOX), corner[1] + (transposed ? BOX : 0), 0, corner[3]},
        first + BOX_BYTES);
  }
};

/* The staging memory holds two boxes, so a tile's last two leave while the next tile is multiplied.
 * `stored` counts the warpgroup's boxes. */
template <class Element, bool TRANSPOSED>
DEVICE void store_by_map(const Sm90Tile &tile, const f32 *accum, const RowBias &bias,
                         Warpgroup group, int boxes, uint32_t &stored) {
  const auto alpha = static_cast<f32>(tile.output.alpha);
#pragma unroll
  for (int at = 0; at < B_BOXES; ++at, ++stored) {
    if (at >= boxes) break;
    const uint32_t box = shared_address(group.staging) + stored % 2 * BOX_BYTES;
    if (group.warp == 0) wait_for_stored_boxes<1>();
    group.sync(); /* The box before last has left this memory. */
    stage_box<Element, TRANSPOSED>(accum + at * BOX_ACCUMS, alpha, bias, box, group.warp);
    ptx::fence_proxy_async(ptx::space_shared); /* TMA reads through the async proxy. */
    group.sync();
    if (group.warp == 0 && elect_one_lane()) {
      const int *first = tile.finish.corner;
      const int corner[4] = {first[0] + BOX * (TRANSPOSED ? group.index : at),
                             first[1] + BOX * (TRANSPOSED ? at : group.index), first[2], first[3]};
      store_box(tile.finish.map, corner, box);
    }
  }
}

/* Each box is transposed on its way into the staging memory, where a warp then finds 16 rows of D.
 */
template <class Element>
DEVICE void finish_transposed(const Sm90Tile &tile, const f32 *accum, Warpgroup group, int boxes) {
  const int lane = lane_index();
  const bool whole_runs = has_whole_runs(tile.output);
  const Staging all = {group.staging, lane, false};
  const Staging own = {group.staging + group.warp * STAGING_BYTES<Element>, lane, false};
#pragma unroll 1
  for (int box = 0; box < boxes; ++box) {
#pragma unroll
    for (int fixed = 0; fixed < B_BOXES; ++fixed) {
      if (fixed != box) continue;
#pragma unroll
      for (int at = 0; at < BOX_ACCUMS; ++at) {
        const int row = lane % 4 * 2 + at % 2, col = 16 * group.warp + lane / 4 + at / 2 % 2 * 8;
        /* NOLINTNEXTLINE(*uninitialized*): unset past the width, never stored */
        staged<f32>(all, row, col)[at / 4 * 8 * STAGING_PITCH] = accum[fixed * BOX_ACCUMS + at];
      }
    }
    group.sync();
    const int top = BOX * box + BLOCK_ROWS * group.warp - tile.finish.head;
    if (whole_runs) {
      finish_block<Element, BOX, 8, 32>(tile.output, own, top, BOX * group.index);
    } else {
      finish_block<Element, BOX, 1, 32>(tile.output, own, top, BOX * group.index);
    }
    group.sync(); /* The next box overwrites this one. */
  }
}

/* ---- Consumers ---- */

constexpr int TILE_ACCUMS = B_BOXES * BOX_ACCUMS;

/* A tile's width is a multiple of this. */
template <class Source>
constexpr int LEAST_WIDTH = Source::IS_RAGGED && !GATHERS_A<Source> ? COVEY_CUT_STEP : BOX;

/* A warpgroup's way through the ring for one tile. */
struct Pass {
  Shared &shared;
  StageRing &ring;
  Packing packing;
  int k, group;
  uint32_t empty;       /* For a warp's first lanes: the barriers of that member of the pair. */
  bool carries = false; /* The accumulators start from what they hold. */
};

/* Relaxed, because the wgmma wait before it has already ended this warp's reads of the stage. */
DEVICE void release(const Pass &pass, uint32_t stage) {
  if (threadIdx.x % 32 < COVEY_SM90_CLUSTER)
    arrive_in_cluster(pass.empty + stage * sizeof(uint64_t));
}

struct NoOtherWork {
  DEVICE void operator()(int /* k */) const {}
};

/* `meanwhile` gets the K that has been started, after each step's wgmma has. */
template <class Element, class Source, int N, bool A_K_MAJOR, bool B_K_MAJOR,
          class Work = NoOtherWork>
DEVICE void multiply(f32 *accum, const Pass &pass, Work meanwhile = {}) {
  /* Narrow tiles wait for memory, so they give a stage back as soon as they can. */
  constexpr bool IS_THIN = Source::IS_RAGGED && N <= 2 * BOX;
  Shared &shared = pass.shared;
  StageRing &ring = pass.ring;
  int k = 0;
#pragma unroll 1
  do {
    const Box *boxes = shared.stages[ring.stage()];
    const int end = IS_THIN ? min(k + BOX * pass.packing.steps, pass.k) : k + 1;
    wait(&shared.full[ring.stage()], ring.phase());
    /* Gathered lines came through the generic proxy, and wgmma reads through the async one. */
    if constexpr (GATHERS<Source>) ptx::fence_proxy_async(ptx::space_shared);
#pragma unroll 1
    do {
      wgmma_panels<Element, N, A_K_MAJOR, B_K_MAJOR>(
          accum, shared_address(boxes[pass.group]), shared_address(boxes[pass.packing.a_boxes]),
          k > 0 || pass.carries, Source::IS_RAGGED ? pass.k - k : BOX);
      k += BOX;
      boxes += pass.packing.step_boxes;
    } while (IS_THIN && k < end);
    /* Otherwise this step runs on while the one before gives its stage back. */
    wgmma_wait<IS_THIN ? 0 : 1>();
    if (IS_THIN || k > BOX) release(pass, (ring.count - !IS_THIN) % STAGES);
    ++ring.count;
    meanwhile(k);
  } while (k < pass.k);
  if constexpr (!IS_THIN) {
    wgmma_wait<0>();
    release(pass, (ring.count - 1) % STAGES);
  }
  pin_registers<N / 2>(accum);
}

/* Finds the loop for `cols` columns among the widths from LEAST to MOST. */
template <class Element, class Source, int LEAST, int MOST>
DEVICE void multiply(f32 *accum, const Pass &pass, int cols, int majors) {
  constexpr int STEP = LEAST_WIDTH<Source>;
  constexpr int MIDDLE = (LEAST + MOST) / 2 / STEP * STEP;
  if constexpr (LEAST == MOST && GATHERS_A<Source>) {
    multiply<Element, Source, MOST, false, false>(accum, pass);
  } else if constexpr (LEAST == MOST && GATHERS_B<Source>) {
    if (majors == 0b11) {
      multiply<Element, Source, MOST, true, true>(accum, pass);
    } else {
      multiply<Element, Source, MOST, false, true>(accum, pass);
    }
  } else if constexpr (LEAST == MOST) {
    switch (majors) {
    case 0b11: multiply<Element, Source, MOST, true, true>(accum, pass); break;
    case 0b10: multiply<Element, Source, MOST, true, false>(accum, pass); break;
    case 0b01: multiply<Element, Source, MOST, false, true>(accum, pass); break;
    default: multiply<Element, Source, MOST, false, false>(accum, pass); break;
    }
  } else if (cols > MIDDLE) {
    multiply<Element, Source, MIDDLE + STEP, MOST>(accum, pass, cols, majors);
  } else {
    multiply<Element, Source, LEAST, MIDDLE>(accum, pass, cols, majors);
  }
}

/* Goes through K a span at a time. */
template <class Element, class Source>
DEVICE void multiply_in_spans(f32 *accum, Pass pass, int span, int cols, int majors) {
  constexpr int BATCH = 128;
  SecondLevel<TILE_ACCUMS * sizeof(f32)> upper;
#pragma unroll 1
  for (int left = pass.k;; left -= span) {
    pass.k = min(left, span);
    multiply<Element, Source, LEAST_WIDTH<Source>, B_BOXES * BOX>(accum, pass, cols, majors);
    if (__builtin_expect(left <= span, true)) break;
    upper.template take<TILE_ACCUMS, BATCH>(accum, (cols + 1) / 2, !pass.carries);
    pass.carries = true;
  }
  if (pass.carries) upper.template give_back<TILE_ACCUMS, BATCH>(accum, (cols + 1) / 2);
}

/* A device table's K is not known when its kernel is chosen, nor is a gathered one. So those kinds
 * have the short way too. */
template <class Source>
DEVICE bool takes_spans(int k, const Sm90Input &input) {
  if constexpr (!cuda::std::is_same_v<Source, ResidentSource<true, true>> && !GATHERS_A<Source>)
    return Source::IS_LONG;
  return __builtin_expect(k > warp_uniform(input.span), false);
}

/* For a warpgroup whose rows lie beyond the tile's. */
DEVICE void skip(const Pass &pass) {
#pragma unroll 1
  for (int k = 0; k < pass.k; k += BOX * pass.packing.steps, ++pass.ring.count) {
    wait(&pass.shared.full[pass.ring.stage()], pass.ring.phase());
    __syncwarp(); /* No lane may still wait for this phase when the stage is filled again. */
    release(pass, pass.ring.stage());
  }
}

/* Nothing overlaps a tile's epilogue, so it should not have to wait for main memory. */
DEVICE void prefetch_c(const TileOutput &out, int warp) {
  if (!out.addends.c.data || out.addends.c.col_stride != 1) return;
  const int size = is_half_dtype(out.out_dtype) ? 2 : 4;
  for (int row = warp * BLOCK_ROWS + lane_index() / 2; row < out.extent.rows;
       row += CONSUMER_WARPS * BLOCK_ROWS) {
    const char *line = static_cast<const char *>(out.addends.c.data) +
                       size * ((out.extent.row + row) * out.addends.c.row_stride + out.extent.col);
    for (int byte = lane_index() % 2 * 128; byte < size * out.extent.cols; byte += 256)
      prefetch_to_l2(line + byte);
  }
}

/* Whether a tile is one of a weight gradient's usual ones: as wide as can be, with neither operand
 * K-major, and stored through a map with no bias. */
template <class Source>
DEVICE bool is_gradient_tile(const Source &source, const Sm90Tile &tile) {
  const Sm90Input &input = tile.input;
  const covey_ragged &r = source.launch.product;
  return warp_uniform(r.cut == COVEY_CUT_K && r.stores_by_map && !r.cuts_lines && !r.packs_steps &&
                      input.k > 0 && input.a.length > BOX && input.b.length > (B_BOXES - 1) * BOX &&
                      !(Source::IS_LONG && input.k > input.span));
}

/* Such a tile has a short K, so waiting for the first half of its sums to leave the staging memory
 * would take a large share of its time. Instead the second half waits in registers until the next
 * tile's product is under way. This takes tiles until one is of another kind. */
template <class Element, class Source>
DEVICE void consume_gradient_tiles(const Source &source, Pass pass, Warpgroup group,
                                   uint32_t &tiles, f32 *accum) {
  const void *map = source.launch.d_map;
  const bool transposed = GATHERS_A<Source> && source.launch.product.whole.d.col_stride != 1;
  constexpr int LEAVING_K = 2 * BOX; /* By then the first half has left. */
  HalfTile held = {}; /* Unset, it would take registers from the kernel's start on. */
  bool holds = false;
  const Sm90Tile *tile = &pass.shared.notices[tiles % NOTICES];
  do {
    pass.k = warp_uniform(tile->input.k);
    multiply<Element, Source, B_BOXES * BOX, false, false>(accum, pass, [&](int k) {
      if (!holds || k < min(LEAVING_K, pass.k)) return;
      held.store(map, transposed, group);
      holds = false;
    });
    held.round<Element>(*tile, accum, 0, transposed, group.index);
    held.store(map, transposed, group);
    held.round<Element>(*tile, accum, 1, transposed, group.index);
    holds = true;
    wait(&pass.shared.full[pass.ring.stage()], pass.ring.phase());
    tile = &pass.shared.notices[++tiles % NOTICES];
  } while (is_gradient_tile(source, *tile));
  held.store(map, transposed, group);
  /* The other epilogues count the boxes in their own way. */
  if (group.warp == 0) wait_for_stored_boxes<0>();
}

/* What a tile's epilogue asks of memory before the product. */
template <class Element, class Source>
DEVICE auto prepare(const Source &source, const Sm90Tile &tile, Warpgroup group, bool has_map) {
  if constexpr (GATHERS<Source>) {
    return source.prepare(tile, group);
  } else {
    const int warp = 4 * group.index + group.warp;
    RowBias bias;
    if (has_map) bias.load<Element>(tile.output, warp * BLOCK_ROWS);
    prefetch_c(tile.output, warp);
    return bias;
  }
}

template <class Element, class Source>
DEVICE void consume(const Source &source, Shared &shared, int warp) {
  constexpr bool IS_RAGGED = Source::IS_RAGGED;
  const Warpgroup group = {warp / 4, warp % 4, shared.staging[warp / 4 * 4]};
  const uint32_t pair = IS_RAGGED ? __clusterRelativeBlockRank() & ~1U : 0;
  const uint32_t empty = address_in_block(shared.empty, pair + threadIdx.x % COVEY_SM90_CLUSTER);
  StageRing ring;
  uint32_t stored = 0;
  for (uint32_t tiles = 0;; ++tiles) {
    wait(&shared.full[ring.stage()], ring.phase());
    f32 accum[TILE_ACCUMS]; /* For both ways below: with two arrays, ptxas keeps both alive. */
    if constexpr (IS_RAGGED && !GATHERS_B<Source>) {
      if (is_gradient_tile(source, shared.notices[tiles % NOTICES]))
        consume_gradient_tiles<Element>(
            source, {shared, ring, Packing::single(), 0, group.index, empty}, group, tiles, accum);
    }
    const Sm90Tile &tile = shared.notices[tiles % NOTICES];
    const Sm90Input &input = tile.input;
    const Packing packing = packing_of<Source>(input);
    const Pass pass = {
        shared,      ring, IS_RAGGED ? packing.uniform() : packing, warp_uniform(input.k),
        group.index, empty};
    if (pass.k == 0) break;
    const int cols = warp_uniform(group.index * BOX < input.a.length ? input.b.length : 0);
    const int majors = warp_uniform(input.a.k_major * 2 + input.b.k_major);
    const bool has_map = IS_RAGGED && warp_uniform(tile.finish.map != nullptr);
    const bool transposed = IS_RAGGED && warp_uniform(tile.finish.transposed);

    auto prepared = prepare<Element>(source, tile, group, has_map);
    if (cols > 0) {
      const int width = IS_RAGGED ? warp_uniform(input.width) : cols;
      if (takes_spans<Source>(pass.k, input)) {
        multiply_in_spans<Element, Source>(accum, pass, warp_uniform(input.span), width, majors);
      } else {
        multiply<Element, Source, LEAST_WIDTH<Source>, B_BOXES * BOX>(accum, pass, width, majors);
      }
    } else {
      skip(pass);
    }
    const int boxes = box_count(cols);
    if (source.split_k() > 1 &&
        !reduce_in_cluster<TILE_ACCUMS, 32 * CONSUMER_WARPS>(
            accum, (cols + 7) / 8 * 4, source.split_k(), shared.stages, 32 * warp + lane_index())) {
      continue;
    }
    if (cols == 0) continue;

    if constexpr (GATHERS<Source>) {
      source.finish(tile, accum, prepared, group, cols, stored);
    } else if (has_map && transposed) {
      store_by_map<Element, true>(tile, accum, prepared, group, boxes, stored);
    } else if (has_map) {
      store_by_map<Element, false>(tile, accum, prepared, group, boxes, stored);
    } else if (transposed) {
      finish_transposed<Element>(tile, accum, group, boxes);
    } else {
      Epilogue<Element, B_BOXES, BOX, false>::run(
          tile.output, accum, {shared.staging[warp], lane_index(), false}, warp * BLOCK_ROWS,
          IS_RAGGED ? -tile.finish.head : 0);
    }
  }
  if (IS_RAGGED) wait_for_stored_boxes<0>(); /* Shared memory must outlast them. */
}

/* ---- The block ---- */

/* Together the 64K registers of a multiprocessor, less what rounding to eights leaves. Scheduling
 * from offsets takes more than from a table. */
template <class Source>
constexpr int PRODUCER_REGISTERS = Source::IS_RAGGED ? 88 : 56;
template <class Source>
constexpr int CONSUMER_REGISTERS = (504 - PRODUCER_REGISTERS<Source>) / 2;

template <class Element, class Source>
DEVICE void run_sm90(const Source &source) {
  extern __shared__ __align__(1024) char sm90_shared[];
  Shared &shared = *reinterpret_cast<Shared *>(sm90_shared);
  if constexpr (Source::IS_RAGGED) {
    if (threadIdx.x / 32 == 1) source.prefetch();
  }
  if (threadIdx.x == 0) {
    constexpr int LOADERS = GATHERS<Source> ? 1 + 64 : 1; /* The producer, and two warps. */
    for (int stage = 0; stage < STAGES; ++stage) {
      ptx::mbarrier_init(&shared.full[stage], LOADERS);
      if (Source::IS_RAGGED) ptx::mbarrier_init(&shared.untrimmed[stage], 1);
      ptx::mbarrier_init(&shared.empty[stage], COVEY_SM90_CLUSTER * CONSUMER_WARPS);
    }
    ptx::mbarrier_init(&shared.posted, 1);
    ptx::mbarrier_init(&shared.taken, LOADERS);
    ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
  }
  /* Neither block may signal the other's barriers before they exist. */
  ptx::barrier_cluster_arrive(ptx::sem_relaxed);
  ptx::barrier_cluster_wait();

  const int warp = warp_index();
  if (warp < 4) {
    shrink_registers<PRODUCER_REGISTERS<Source>>();
    if (warp == 0 && elect_one_lane()) produce(source, shared);
    if (warp == 1 && (Source::IS_RAGGED || elect_one_lane())) schedule_all(source, shared);
    if constexpr (GATHERS<Source>) {
      if (warp >= 2) source.gather(shared, warp - 2);
    } else {
      if (warp == 2 && source.trims_k()) trim(shared);
    }
  } else {
    grow_registers<CONSUMER_REGISTERS<Source>>();
    if constexpr (Source::IS_RAGGED) {
      static_assert(32 * CONSUMER_WARPS == CheckMeeting::CONSUMERS);
      if (!source.consumers_check_offsets(thread_index() - 128)) return;
    } else {
      source.open();
    }
    source.begin();
    consume<Element>(source, shared, warp - 4);
  }
}
