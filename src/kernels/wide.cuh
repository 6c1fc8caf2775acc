/* The wide kernel: Hopper, f16 and bf16, operands that TMA can load.
 *
 * A block is persistent. Its scheduler thread walks the source, its producer thread loads A and B
 * into a ring of stages, and its two consumer warpgroups each multiply 64 of a tile's rows by up to
 * 256 columns. The two blocks of a cluster take neighbouring tiles of one product in step, and each
 * loads half of the operand that they share for both. */
#pragma once

#include <cuda/ptx>

#include "kernels/epilogue.cuh"
#include "kernels/hopper_ptx.cuh"
#include "kernels/list.h"
#include "kernels/table_source.cuh"

namespace ptx = cuda::ptx;

constexpr int BOX = COVEY_WIDE_BOX, BOX_BYTES = BOX * BOX * 2;
constexpr int A_BOXES = 2, B_BOXES = 4;
constexpr int STAGES = 4;
constexpr int CONSUMER_WARPS = 4 * A_BOXES;
/* Together the 64K registers of a multiprocessor, less what rounding to eights leaves. */
constexpr int PRODUCER_REGISTERS = 56, CONSUMER_REGISTERS = 224;
/* The scheduler writes a notice at most STAGES + 2 tiles after one that a consumer still reads. */
constexpr int NOTICES = 2 * STAGES;

/* ---- Shared memory ---- */

/* All that is known of a tile. Consumers may read it once the tile's first stage is full. */
struct Notice {
  WideInput input; /* k is 0 when there are no more tiles. */
  TileOutput output;
};

struct Stage {
  char a[A_BOXES][BOX_BYTES], b[B_BOXES][BOX_BYTES];
};

struct Shared {
  Stage stages[STAGES]; /* The swizzle repeats every 1024 bytes, so boxes are aligned to that. */
  char staging[CONSUMER_WARPS][STAGING_BYTES<f16>];
  Notice notices[NOTICES];
  uint64_t posted, taken; /* The scheduler has written a notice; the producer has read it. */
  uint64_t full[STAGES];  /* The producer has arrived and all boxes have landed. */
  uint64_t empty[STAGES]; /* The consumer warps of both blocks are done: a load writes to both. */
};

static_assert(sizeof(Shared) <= COVEY_WIDE_SHARED_BYTES);
static_assert(COVEY_WIDE_THREADS == 32 * (4 + CONSUMER_WARPS));

/* Counts the steps through K, over all tiles. */
struct Ring {
  uint32_t count = 0;
  DEVICE uint32_t stage() const { return count % STAGES; }
  DEVICE uint32_t phase() const { return count / STAGES % 2; }
};

/* A fresh barrier counts as having completed phase 1, so a first wait for free space passes. */
DEVICE void wait(uint64_t *barrier, uint32_t phase) {
  while (!ptx::mbarrier_try_wait_parity(barrier, phase)) {
  }
}

DEVICE int box_count(int length) { return (length + BOX - 1) / BOX; }

DEVICE uint32_t cluster_member() { return blockIdx.x % COVEY_WIDE_CLUSTER; }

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
 * them. */
template <class Source>
DEVICE void schedule(Source source, Shared &shared) {
  uint32_t tiles = 0;
  source.open();
  for (; source.next_turn(); ++tiles) {
    const auto job = source.job();
    const covey_extent extent = job.extent(job.shape(), cluster_member());
    const WideInput input = job.wide_input(extent, job.extent(job.shape(), cluster_member() ^ 1));
    fetch_map<Source::IN_DEVICE_MEMORY>(input.a.map);
    fetch_map<Source::IN_DEVICE_MEMORY>(input.b.map);
    wait(&shared.taken, (tiles + 1) % 2);
    shared.notices[tiles % NOTICES] = {input, job.output(COVEY_WIDE_128X256, extent)};
    ptx::mbarrier_arrive(&shared.posted);
  }
  wait(&shared.taken, (tiles + 1) % 2);
  shared.notices[tiles % NOTICES].input.k = 0;
  ptx::mbarrier_arrive(&shared.posted);
}

/* ---- Producer ---- */

template <int BOXES>
DEVICE void load_boxes(char (&boxes)[BOXES][BOX_BYTES], const WideOperand &operand, int k,
                       uint64_t *full) {
#pragma unroll
  for (int box = 0; box < BOXES; ++box) {
    if (box * BOX >= operand.length) break;
    const int side = operand.first + box * BOX;
    const int32_t corner[2] = {operand.k_major ? k : side, operand.k_major ? side : k};
    if (!operand.shared) {
      ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, boxes[box], operand.map,
                                corner, full);
    } else if (box % COVEY_WIDE_CLUSTER == cluster_member()) {
      constexpr uint16_t both_blocks = 0b11;
      ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, boxes[box], operand.map,
                                corner, full, both_blocks);
    }
  }
}

DEVICE void wait_until_empty(Shared &shared, Ring ring) {
  wait(&shared.empty[ring.stage()], ring.phase() ^ 1);
}

template <class Source>
DEVICE void produce(const Source &source, Shared &shared) {
  Ring ring;
  for (uint32_t tiles = 0;; ++tiles) {
    wait(&shared.posted, tiles % 2);
    const WideInput input = shared.notices[tiles % NOTICES].input;
    ptx::mbarrier_arrive(&shared.taken);
    if (input.k == 0) break;
    if (tiles == 0) source.begin();

    /* A block without a tile loads nothing, but keeps step so that the barriers stay in phase. */
    const uint32_t bytes = (box_count(input.a.length) + box_count(input.b.length)) * BOX_BYTES;
    for (int k = 0; k < input.k; k += BOX, ++ring.count) {
      Stage &stage = shared.stages[ring.stage()];
      uint64_t *full = &shared.full[ring.stage()];
      wait_until_empty(shared, ring);
      ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, full,
                                     bytes);
      load_boxes(stage.a, input.a, k, full);
      load_boxes(stage.b, input.b, k, full);
    }
  }

  wait_until_empty(shared, ring);
  ptx::mbarrier_arrive(&shared.full[ring.stage()]);
  /* This block must live until the other's consumers have made their last arrivals in it. */
  for (int stage = 1; stage < STAGES; ++stage) wait_until_empty(shared, Ring{ring.count + stage});
  source.end(true);
}

/* ---- Consumers ---- */

/* Relaxed, because the wgmma wait before it has already ended this warp's reads of the stage. */
DEVICE void release(Shared &shared, uint32_t stage) {
  const uint32_t block = threadIdx.x % 32;
  if (block >= COVEY_WIDE_CLUSTER) return;
  auto *empty = static_cast<uint64_t *>(__cluster_map_shared_rank(&shared.empty[stage], block));
  ptx::mbarrier_arrive(ptx::sem_relaxed, ptx::scope_cluster, ptx::space_cluster, empty);
}

template <class Element, int N, bool A_K_MAJOR, bool B_K_MAJOR>
DEVICE void multiply(f32 *sums, Shared &shared, Ring &ring, int steps, int group) {
#pragma unroll 1
  for (int step = 0; step < steps; ++step, ++ring.count) {
    const Stage &stage = shared.stages[ring.stage()];
    wait(&shared.full[ring.stage()], ring.phase());
    wgmma_panels<Element, N, A_K_MAJOR, B_K_MAJOR>(sums, shared_address(stage.a[group]),
                                                   shared_address(stage.b), step > 0);
    wgmma_wait<1>(); /* This step runs on while the one before gives its stage back. */
    if (step > 0) release(shared, (ring.count - 1) % STAGES);
  }
  wgmma_wait<0>();
  release(shared, (ring.count - 1) % STAGES);
  pin_registers<N / 2>(sums);
}

template <class Element, int N>
DEVICE void multiply(f32 *sums, Shared &shared, Ring &ring, int steps, int group, int majors) {
  switch (majors) {
  case 0b11: multiply<Element, N, true, true>(sums, shared, ring, steps, group); break;
  case 0b10: multiply<Element, N, true, false>(sums, shared, ring, steps, group); break;
  case 0b01: multiply<Element, N, false, true>(sums, shared, ring, steps, group); break;
  default: multiply<Element, N, false, false>(sums, shared, ring, steps, group); break;
  }
}

/* For a warpgroup whose rows lie beyond the tile's. */
DEVICE void skip(Shared &shared, Ring &ring, int steps) {
#pragma unroll 1
  for (int step = 0; step < steps; ++step, ++ring.count) {
    wait(&shared.full[ring.stage()], ring.phase());
    __syncwarp(); /* No lane may still wait for this phase when the stage is filled again. */
    release(shared, ring.stage());
  }
}

/* Nothing overlaps a tile's epilogue, so it should not have to wait for main memory. */
DEVICE void prefetch_c(const TileOutput &out, int top) {
  const int row = top + lane_index() / 2;
  if (!out.addends.c.data || out.addends.c.col_stride != 1 || row >= out.extent.rows) return;
  const int size = is_narrow(out.out_dtype) ? 2 : 4;
  const char *line = static_cast<const char *>(out.addends.c.data) +
                     size * ((out.extent.row + row) * out.addends.c.row_stride + out.extent.col);
  for (int byte = lane_index() % 2 * 128; byte < size * out.extent.cols; byte += 256)
    prefetch_to_l2(line + byte);
}

template <class Element>
DEVICE void consume(Shared &shared, int warp) {
  const int group = warp / 4;
  Ring ring;
  for (uint32_t tiles = 0;; ++tiles) {
    wait(&shared.full[ring.stage()], ring.phase());
    const Notice &notice = shared.notices[tiles % NOTICES];
    const int steps = warp_uniform(box_count(notice.input.k));
    if (steps == 0) return;
    const covey_extent &extent = notice.output.extent;
    const int boxes = warp_uniform(group * BOX < extent.rows ? box_count(extent.cols) : 0);
    const int majors = warp_uniform(notice.input.a.k_major * 2 + notice.input.b.k_major);

    prefetch_c(notice.output, warp * BLOCK_ROWS);
    f32 sums[B_BOXES * BOX / 2];
    switch (boxes) {
    case 4: multiply<Element, 256>(sums, shared, ring, steps, group, majors); break;
    case 3: multiply<Element, 192>(sums, shared, ring, steps, group, majors); break;
    case 2: multiply<Element, 128>(sums, shared, ring, steps, group, majors); break;
    case 1: multiply<Element, 64>(sums, shared, ring, steps, group, majors); break;
    default: skip(shared, ring, steps); continue;
    }
    Epilogue<Element, B_BOXES, BOX, false>::run(
        notice.output, sums, {shared.staging[warp], lane_index(), false}, warp * BLOCK_ROWS, 0);
  }
}

/* ---- The kernel ---- */

template <class Element, class Source>
DEVICE void run_wide(const Source &source) {
  extern __shared__ __align__(1024) char wide_shared[];
  Shared &shared = *reinterpret_cast<Shared *>(wide_shared);
  if (threadIdx.x == 0) {
    for (int stage = 0; stage < STAGES; ++stage) {
      ptx::mbarrier_init(&shared.full[stage], 1);
      ptx::mbarrier_init(&shared.empty[stage], COVEY_WIDE_CLUSTER * CONSUMER_WARPS);
    }
    ptx::mbarrier_init(&shared.posted, 1);
    ptx::mbarrier_init(&shared.taken, 1);
    ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
  }
  /* Neither block may signal the other's barriers before they exist. */
  ptx::barrier_cluster_arrive(ptx::sem_relaxed);
  ptx::barrier_cluster_wait();

  const int warp = warp_index();
  if (warp < 4) {
    shrink_registers<PRODUCER_REGISTERS>();
    if (warp == 0 && elect_one_lane()) produce(source, shared);
    if (warp == 1 && elect_one_lane()) schedule(source, shared);
  } else {
    grow_registers<CONSUMER_REGISTERS>();
    source.open();
    source.begin();
    consume<Element>(shared, warp - 4);
  }
}

#define COVEY_DEFINE_WIDE_KERNEL(family, element, kind)                                            \
  extern "C" __global__ void __launch_bounds__(COVEY_WIDE_THREADS,                                 \
                                               1) __cluster_dims__(COVEY_WIDE_CLUSTER)             \
      covey_##family##_##element##_##kind(const __grid_constant__ Parameter_##kind parameter) {    \
    run_wide<element>(source_of<true>(parameter));                                                 \
  }
