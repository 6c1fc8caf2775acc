/* The sm90 kernel for TF32. It has sm90.cuh's scheduler, ring and pairs of blocks, and TMA rounds
 * the operands as it loads them.
 *
 * In TF32, wgmma reads only K-major operands from shared memory, but its first operand may come
 * from registers. So an M-major A goes through registers. So does an N-major B, and the tile is
 * then computed transposed. If both are so, spare warps first transpose A where it lies. */
#include "gemm/staged.h"
#include "kernels/common/image.cuh"
#include "kernels/common/wgmma_tf32.cuh"
#include "kernels/gemm/direct_epilogue.cuh"
#include "kernels/gemm/sm90.cuh"

namespace tf32 {

/* A stage has 32 of K. It holds A's squares and then B's, each 32 swizzled lines of 128 bytes. */
constexpr int SIDE = COVEY_TF32_BOX, LINE_BYTES = SIDE * sizeof(f32);
constexpr int SQUARE_BYTES = SIDE * LINE_BYTES, B_AT = A_BOXES * BOX_BYTES;
constexpr int TRANSPOSERS = 2;

DEVICE int square_count(int length) { return (length + SIDE - 1) / SIDE; }

DEVICE uint32_t chunk_offset(int line, int chunk) {
  return line * LINE_BYTES + (chunk ^ line % 8) * 16;
}

DEVICE bool needs_transposing(const Sm90Input &input) {
  return !input.a.k_major && !input.b.k_major;
}

/* ---- Producer ---- */

template <int RANK>
DEVICE void load_squares(char *to, const Sm90Operand &operand, int k, uint64_t *landed) {
  const int apart = operand.shared ? COVEY_SM90_CLUSTER * SIDE : SIDE;
  k += operand.first_k;
#pragma unroll 1
  for (int at = operand.shared ? static_cast<int>(pair_member()) * SIDE : 0; at < operand.length;
       at += apart) {
    const int side = operand.first + at;
    int32_t corner[RANK] = {operand.k_major ? k : side, operand.k_major ? side : k};
    if constexpr (RANK == 4) corner[2] = operand.outer[0], corner[3] = operand.outer[1];
    char *square = to + at * LINE_BYTES;
    if (operand.shared) {
      constexpr uint16_t both_blocks = 0b11;
      ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, square, operand.map, corner,
                                landed, both_blocks);
    } else {
      ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, square, operand.map, corner,
                                landed);
    }
  }
}

template <class Source>
DEVICE void produce(const Source &source, Shared &shared) {
  constexpr int RANK = Source::IS_RAGGED ? 4 : 2;
  StageRing ring;
  for (uint32_t tiles = 0;; ++tiles) {
    wait(&shared.posted, tiles % 2);
    const Sm90Input input = shared.notices[tiles % NOTICES].input;
    ptx::mbarrier_arrive(&shared.taken);
    if (input.k == 0) break;
    if (tiles == 0) source.begin();

    uint64_t *landings = needs_transposing(input) ? shared.untrimmed : shared.full;
    const uint32_t bytes =
        (square_count(input.a.length) + square_count(input.b.length)) * SQUARE_BYTES;
    for (int k = 0; k < input.k; k += SIDE, ++ring.count) {
      char *stage = shared.stages[ring.stage()][0];
      uint64_t *landed = &landings[ring.stage()];
      wait_until_empty(shared, ring);
      expect_bytes(landed, bytes);
      load_squares<RANK>(stage, input.a, k, landed);
      load_squares<RANK>(stage + B_AT, input.b, k, landed);
    }
  }

  wait_until_empty(shared, ring);
  ptx::mbarrier_arrive(&shared.full[ring.stage()]);
  /* This block must live until the other's consumers have made their last arrivals in it. */
  for (int stage = 1; stage < STAGES; ++stage)
    wait_until_empty(shared, StageRing{ring.count + stage});
  source.end(true);
}

/* ---- Transposers ---- */

/* A lane moves two patches of 4 by 4. Eight lanes take a diagonal, which spares the banks. */
DEVICE void transpose_square(uint32_t square) {
  using Chunk = AlignedArray<f32, 4>;
  const int lane = lane_index(), across = lane % 8;
  Chunk patches[2][4];
#pragma unroll
  for (int at = 0; at < 8; ++at) {
    const int down = across ^ (lane / 8 + at / 4 * 4);
    patches[at / 4][at % 4] = load_shared<Chunk>(square + chunk_offset(4 * down + at % 4, across));
  }
  __syncwarp(); /* Other lanes have read what this one overwrites. */
#pragma unroll
  for (int at = 0; at < 8; ++at) {
    const Chunk *patch = patches[at / 4];
    const int down = across ^ (lane / 8 + at / 4 * 4), line = at % 4;
    store_shared(square + chunk_offset(4 * across + line, down),
                 Chunk{patch[0].values[line], patch[1].values[line], patch[2].values[line],
                       patch[3].values[line]});
  }
}

/* The warps take the stages in turn. */
DEVICE void transpose(Shared &shared, uint32_t transposer) {
  static_assert(STAGES % TRANSPOSERS == 0, "only one warp follows each stage's phases");
  StageRing ring;
  uint32_t phases = 0; /* A bit for each stage, since other tiles pass these barriers by. */
  for (uint32_t tiles = 0;; ++tiles) {
    wait(&shared.posted, tiles % 2);
    const Sm90Input &input = shared.notices[tiles % NOTICES].input;
    const int steps = square_count(input.k), squares = square_count(input.a.length);
    const bool is_needed = needs_transposing(input);
    __syncwarp(); /* Every lane has seen this phase. */
    if (lane_index() == 0) ptx::mbarrier_arrive(&shared.taken);
    if (steps == 0) return;
    const uint32_t end = ring.count + steps;
    for (; is_needed && ring.count != end; ++ring.count) {
      const uint32_t stage = ring.stage();
      if (stage % TRANSPOSERS != transposer) continue;
      wait(&shared.untrimmed[stage], phases >> stage & 1);
      phases ^= 1U << stage;
#pragma unroll 1
      for (int square = 0; square < squares; ++square)
        transpose_square(shared_address(shared.stages[stage]) + square * SQUARE_BYTES);
      ptx::fence_proxy_async(ptx::space_shared); /* wgmma reads through the async proxy. */
      __syncwarp();
      if (lane_index() == 0) ptx::mbarrier_arrive(&shared.full[stage]);
    }
    ring.count = end;
  }
}

/* ---- Consumers ---- */

template <int N>
DEVICE void multiply_from_shared(f32 *accum, const Pass &pass) {
  StageRing &ring = pass.ring;
  int k = 0;
#pragma unroll 1
  do {
    const uint32_t stage = shared_address(pass.shared.stages[ring.stage()]);
    wait(&pass.shared.full[ring.stage()], ring.phase());
    wgmma_tf32_lines<N>(accum, stage + pass.group * BOX_BYTES, stage + B_AT, k > 0 || pass.carries);
    wgmma_wait<1>(); /* This step runs on while the one before gives its stage back. */
    if (k > 0) release(pass, (ring.count - 1) % STAGES);
    ++ring.count;
  } while ((k += SIDE) < pass.k);
  wgmma_wait<0>();
  release(pass, (ring.count - 1) % STAGES);
  pin_registers<N / 2>(accum);
}

/* A lane's two lines of accumulators stand for two neighbours among a warpgroup's 64, so that one
 * load brings both. This is the first. Half a warp reads from both halves of the banks. */
DEVICE int first_of_pair() {
  const int warp = warp_index() % 4, pair = lane_index() / 4;
  return warp / 2 * SIDE + (pair / 2 % 2 * 4 + warp % 2 * 2 + pair / 4) * 4 + pair % 2 * 2;
}

/* BLOCKS times 64 lines of the operand at `first_at` in a stage go through registers. The other
 * warpgroup's products hide the loads. */
template <int BLOCKS, int N>
DEVICE void multiply_from_registers(f32 *accum, const Pass &pass, int first_at, int second_at) {
  StageRing &ring = pass.ring;
  const int side = first_of_pair();
  const auto offset_of = [&](int k) {
    return first_at + pass.group * BLOCKS * BOX_BYTES + side / SIDE * SQUARE_BYTES +
           chunk_offset(k, side % SIDE / 4) + side % 4 * 4;
  };
  const uint32_t offsets[2] = {offset_of(lane_index() % 4), offset_of(lane_index() % 4 + 4)};
  int k = 0;
#pragma unroll 1
  do {
    const uint32_t stage = shared_address(pass.shared.stages[ring.stage()]);
    wait(&pass.shared.full[ring.stage()], ring.phase());
    f32 fragments[4 * BLOCKS][4];
#pragma unroll
    for (int at = 0; at < 8 * BLOCKS; ++at) {
      const int slice = at / 2 / BLOCKS, block = at / 2 % BLOCKS;
      const auto pair =
          load_shared<float2>(stage + offsets[at % 2] + block * BOX_BYTES + slice * 8 * LINE_BYTES);
      fragments[at / 2][at % 2 * 2] = pair.x, fragments[at / 2][at % 2 * 2 + 1] = pair.y;
    }
    pin_registers<16 * BLOCKS>(fragments[0]);
    const uint64_t second = wgmma_descriptor(stage + second_at, 0);
    wgmma_fence();
#pragma unroll
    for (int at = 0; at < 4 * BLOCKS; ++at) {
      wgmma_tf32<N>(accum + at % BLOCKS * N / 2, fragments[at], second + at / BLOCKS * 2,
                    k > 0 || pass.carries || at >= BLOCKS);
    }
    wgmma_commit();
    wgmma_wait<0>();
    release(pass, ring.stage());
    ++ring.count;
  } while ((k += SIDE) < pass.k);
  pin_registers<BLOCKS * N / 2>(accum);
}

using Upper = SecondLevel<TILE_ACCUMS * sizeof(f32)>;

/* Calls `multiply` with each span of K. */
template <class Multiply>
DEVICE void multiply_in_spans(f32 *accum, Pass pass, Upper &upper, Multiply multiply) {
  constexpr int BATCH = 64;
#pragma unroll 1
  for (int left = pass.k;; left -= TF32_SPAN) {
    pass.k = min(left, TF32_SPAN);
    multiply(pass);
    if (__builtin_expect(left <= TF32_SPAN, true)) break;
    upper.take<TILE_ACCUMS, BATCH>(accum, TILE_ACCUMS, !pass.carries);
    pass.carries = true;
  }
  if (pass.carries) upper.give_back<TILE_ACCUMS, BATCH>(accum, TILE_ACCUMS);
}

/* Finds the loop for `boxes` of the second operand. The first lies at `first_at` in a stage. */
template <int MOST = B_BOXES>
DEVICE void multiply_by_columns(f32 *accum, const Pass &pass, int boxes, bool first_k_major,
                                int first_at) {
  if (MOST > 1 && boxes < MOST) {
    if constexpr (MOST > 1)
      multiply_by_columns<MOST - 1>(accum, pass, boxes, first_k_major, first_at);
  } else if (first_k_major) {
    multiply_from_shared<MOST * BOX>(accum, pass);
  } else {
    multiply_from_registers<1, MOST * BOX>(accum, pass, first_at, B_AT - first_at);
  }
}

using Finish = DirectEpilogue<f32>;
static_assert(Finish::COLS == BOX);

/* Each warpgroup takes BLOCKS boxes of wgmma's first operand, which is B if the tile `swaps` its
 * operands. `transposed` says that A's lines are the output's columns. ptxas serialises wgmma
 * unless each value of BLOCKS has accumulators of its own, and those start out set. */
template <int BLOCKS>
DEVICE void run_tile(const Sm90Tile &tile, const Pass &pass, bool swaps, bool transposed,
                     Upper &upper) {
  const bool a_k_major = warp_uniform(tile.input.a.k_major);
  const int boxes = swaps ? BLOCKS * A_BOXES : warp_uniform(box_count(tile.input.b.length));
  f32 accum[TILE_ACCUMS] = {};
  multiply_in_spans(accum, pass, upper, [&](const Pass &span) {
    if constexpr (BLOCKS == 2) {
      multiply_from_registers<2, A_BOXES * BOX>(accum, span, B_AT, 0);
    } else {
      multiply_by_columns(accum, span, boxes, a_k_major && !swaps, swaps ? B_AT : 0);
    }
  });
  LanePlace place = LanePlace::in_block(warp_index() % 4 * BLOCK_ROWS, 0, transposed != swaps);
  if (swaps || !a_k_major) place.line = first_of_pair(), place.line_step = 1;
  place.line += pass.group * BLOCKS * BOX;
  Finish::run<B_BOXES>(tile.output, accum, boxes, [&](int box) {
    return swaps ? place.moved(box / A_BOXES * BOX, box % A_BOXES * BOX)
                 : place.moved(0, box * BOX);
  });
}

template <class Source>
DEVICE void consume(Shared &shared, int warp) {
  const uint32_t empty = address_in_block(shared.empty, threadIdx.x % COVEY_SM90_CLUSTER);
  StageRing ring;
  Upper upper;
  for (uint32_t tiles = 0;; ++tiles) {
    wait(&shared.full[ring.stage()], ring.phase());
    const Sm90Tile &tile = shared.notices[tiles % NOTICES];
    const Sm90Input &input = tile.input;
    Pass pass = {shared, ring, Packing::single(), warp_uniform(input.k), warp / 4, empty};
    if (pass.k == 0) break;
    const bool swaps = !warp_uniform(input.b.k_major);
    const bool transposed = Source::IS_RAGGED && warp_uniform(tile.finish.transposed);
    const int lines = warp_uniform(swaps ? input.b.length : input.a.length);
    const int blocks = lines > 2 * BOX ? 2 : 1;
    prefetch_c(tile.output, warp);
    if (pass.group * blocks * BOX >= lines) {
      pass.k = square_count(pass.k) * BOX; /* As many of sm90.cuh's steps. */
      skip(pass);
    } else if (blocks == 2) {
      run_tile<2>(tile, pass, true, transposed, upper);
    } else {
      run_tile<1>(tile, pass, swaps, transposed, upper);
    }
  }
}

/* ---- The block ---- */

template <class Source>
DEVICE void run(const Source &source) {
  constexpr int SPARE_REGISTERS = 88;
  extern __shared__ __align__(1024) char tf32_shared[];
  Shared &shared = *reinterpret_cast<Shared *>(tf32_shared);
  if constexpr (Source::IS_RAGGED) {
    if (threadIdx.x / 32 == 1) source.prefetch();
  }
  if (threadIdx.x == 0) {
    for (int stage = 0; stage < STAGES; ++stage) {
      ptx::mbarrier_init(&shared.full[stage], 1);
      ptx::mbarrier_init(&shared.untrimmed[stage], 1);
      ptx::mbarrier_init(&shared.empty[stage], COVEY_SM90_CLUSTER * CONSUMER_WARPS);
    }
    ptx::mbarrier_init(&shared.posted, 1);
    ptx::mbarrier_init(&shared.taken, 1 + TRANSPOSERS);
    ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
  }
  /* Neither block may signal the other's barriers before they exist. */
  ptx::barrier_cluster_arrive(ptx::sem_relaxed);
  ptx::barrier_cluster_wait();

  const int warp = warp_index();
  if (warp < 4) {
    shrink_registers<SPARE_REGISTERS>();
    if (warp == 0 && elect_one_lane()) tf32::produce(source, shared);
    if (warp == 1 && (Source::IS_RAGGED || elect_one_lane())) schedule(source, shared);
    if (warp >= 2) transpose(shared, warp - 2);
  } else {
    grow_registers<(504 - SPARE_REGISTERS) / 2>();
    if constexpr (Source::IS_RAGGED) {
      if (!source.consumers_check_offsets(thread_index() - 128)) return;
    } else {
      source.open();
    }
    source.begin();
    consume<Source>(shared, warp - 4);
  }
}

} // namespace tf32

/* A ragged product's launch gives its cluster's size. */
#define CLUSTER_SMALL __cluster_dims__(COVEY_SM90_CLUSTER)
#define CLUSTER_LARGE CLUSTER_SMALL
#define CLUSTER_RESIDENT CLUSTER_SMALL
#define CLUSTER_RAGGED

#define DEFINE_KERNEL(family, variant, threads, shared, bytes, ...)                                \
  static_assert(sizeof(Parameter_##variant) == (bytes), "the registry has its size");              \
  extern "C" __global__ void __launch_bounds__(threads, 1) CLUSTER_##variant COVEY_SYMBOL(         \
      family, variant)(const __grid_constant__ Parameter_##variant parameter) {                    \
    tf32::run(source_of<true, true, COVEY_ELEMENT>(parameter));                                    \
  }

COVEY_KERNELS(DEFINE_KERNEL)
