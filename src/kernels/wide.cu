/* The wide kernel: Hopper, f16 and bf16, operands that TMA can load.
 *
 * A persistent block has one producer thread, which walks the source and loads A and B into a ring
 * of stages, and two consumer warpgroups, which each multiply 64 of a tile's rows by up to 256
 * columns. The two blocks of a cluster take neighbouring tiles of one product in step, and each
 * loads half of the operand that they share for both. */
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
/* The producer writes a notice at most STAGES + 1 tiles after one that a consumer still reads. */
constexpr int NOTICES = 2 * STAGES;

/* ---- Shared memory ---- */

/* What the consumers are told of a tile. It is published with the tile's first stage. */
struct Notice {
  TileOutput output;
  int steps; /* 0 when there are no more tiles. */
  bool a_k_major, b_k_major;
};

struct Stage {
  char a[A_BOXES][BOX_BYTES], b[B_BOXES][BOX_BYTES];
};

struct Shared {
  Stage stages[STAGES]; /* The swizzle repeats every 1024 bytes, so boxes are aligned to that. */
  char staging[CONSUMER_WARPS][STAGING_BYTES<f16>];
  Notice notices[NOTICES];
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

DEVICE void wait(uint64_t *barrier, uint32_t phase) {
  while (!ptx::mbarrier_try_wait_parity(barrier, phase)) {
  }
}

/* ---- Producer ---- */

DEVICE int box_count(int length) { return (length + BOX - 1) / BOX; }

template <int BOXES>
DEVICE void load_boxes(char (&boxes)[BOXES][BOX_BYTES], const WideOperand &operand, int k,
                       uint32_t member, uint64_t *full) {
#pragma unroll
  for (int box = 0; box < BOXES; ++box) {
    if (box * BOX >= operand.length) break;
    const int side = operand.first + box * BOX;
    const int32_t corner[2] = {operand.k_major ? k : side, operand.k_major ? side : k};
    if (!operand.shared) {
      ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, boxes[box], operand.map,
                                corner, full);
    } else if (box % COVEY_WIDE_CLUSTER == member) {
      constexpr uint16_t both_blocks = 0b11;
      ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, boxes[box], operand.map,
                                corner, full, both_blocks);
    }
  }
}

/* A fresh barrier counts as having completed the phase before its first, so round one passes. */
DEVICE void wait_until_empty(Shared &shared, Ring ring) {
  wait(&shared.empty[ring.stage()], ring.phase() ^ 1);
}

template <class Source>
DEVICE void produce(const Source &source, Shared &shared) {
  const uint32_t member = blockIdx.x % COVEY_WIDE_CLUSTER;
  uint32_t tiles = 0;
  Ring ring;
  for (uint32_t job = blockIdx.x / COVEY_WIDE_CLUSTER; source.has(job);
       job = source.next_wide_job(job)) {
    const auto tile = source.wide_tile(job, member);
    const WideInput input = tile.wide_input(member);
    prefetch_tensor_map(input.a.map);
    prefetch_tensor_map(input.b.map);
    shared.notices[tiles % NOTICES] = {tile.output(), box_count(input.k), input.a.k_major,
                                       input.b.k_major};
    if (tiles++ == 0) source.begin();

    /* A block without a tile loads nothing, but keeps step so that the barriers stay in phase. */
    const uint32_t bytes = (box_count(input.a.length) + box_count(input.b.length)) * BOX_BYTES;
    for (int k = 0; k < input.k; k += BOX, ++ring.count) {
      Stage &stage = shared.stages[ring.stage()];
      uint64_t *full = &shared.full[ring.stage()];
      wait_until_empty(shared, ring);
      ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, full,
                                     bytes);
      load_boxes(stage.a, input.a, k, member, full);
      load_boxes(stage.b, input.b, k, member, full);
    }
  }

  shared.notices[tiles % NOTICES].steps = 0;
  wait_until_empty(shared, ring);
  ptx::mbarrier_arrive(&shared.full[ring.stage()]);
  /* This block must live until the other's consumers have made their last arrivals in it. */
  for (int stage = 1; stage < STAGES; ++stage) wait_until_empty(shared, Ring{ring.count + stage});
  source.end();
}

/* ---- Consumers ---- */

/* Relaxed, because the wgmma wait before it has already ended this warp's reads of the stage. */
DEVICE void release(Shared &shared, uint32_t stage) {
  if (lane_index() >= COVEY_WIDE_CLUSTER) return;
  auto *empty =
      static_cast<uint64_t *>(__cluster_map_shared_rank(&shared.empty[stage], lane_index()));
  ptx::mbarrier_arrive(ptx::sem_relaxed, ptx::scope_cluster, ptx::space_cluster, empty);
}

template <class Element, int N, bool A_K_MAJOR, bool B_K_MAJOR>
DEVICE void multiply(f32 *sums, Shared &shared, Ring &ring, int steps, int group) {
  /* 16 of K is 32 bytes along a K-major line, or else 16 lines. Descriptors count 16 bytes. */
  constexpr uint64_t A_ADVANCE = A_K_MAJOR ? 2 : 128, B_ADVANCE = B_K_MAJOR ? 2 : 128;
#pragma unroll 1
  for (int step = 0; step < steps; ++step, ++ring.count) {
    const Stage &stage = shared.stages[ring.stage()];
    const uint64_t a = wgmma_descriptor(shared_address(stage.a[group]), BOX_BYTES);
    const uint64_t b = wgmma_descriptor(shared_address(stage.b), BOX_BYTES);
    wait(&shared.full[ring.stage()], ring.phase());
    wgmma_fence();
#pragma unroll
    for (int slice = 0; slice < BOX / 16; ++slice) {
      wgmma<Element, N, A_K_MAJOR, B_K_MAJOR>(sums, a + slice * A_ADVANCE, b + slice * B_ADVANCE,
                                              step > 0 || slice > 0);
    }
    wgmma_commit();
#ifdef WAIT0
    wgmma_wait<0>();
    release(shared, ring.stage());
  }
#else
    wgmma_wait<1>(); /* This step runs on while the one before gives its stage back. */
    if (step > 0) release(shared, (ring.count - 1) % STAGES);
  }
  wgmma_wait<0>();
  release(shared, (ring.count - 1) % STAGES);
#endif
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

template <class Element>
DEVICE void consume(Shared &shared, int warp) {
  const int group = warp / 4;
  Ring ring;
  for (uint32_t tiles = 0;; ++tiles) {
    wait(&shared.full[ring.stage()], ring.phase());
    const Notice &notice = shared.notices[tiles % NOTICES];
    const int steps = warp_uniform(notice.steps);
    if (steps == 0) return;
    const covey_extent &extent = notice.output.extent;
    const int boxes = warp_uniform(group * BOX < extent.rows ? box_count(extent.cols) : 0);
    const int majors = warp_uniform(notice.a_k_major * 2 + notice.b_k_major);

    f32 sums[B_BOXES * BOX / 2];
    switch (boxes) {
    case 4: multiply<Element, 256>(sums, shared, ring, steps, group, majors); break;
    case 3: multiply<Element, 192>(sums, shared, ring, steps, group, majors); break;
    case 2: multiply<Element, 128>(sums, shared, ring, steps, group, majors); break;
    case 1: multiply<Element, 64>(sums, shared, ring, steps, group, majors); break;
    default: skip(shared, ring, steps); continue;
    }
    Epilogue<Element, B_BOXES, BOX, false>::run(notice.output, sums, shared.staging[warp],
                                                warp * BLOCK_ROWS, 0);
  }
}

/* ---- The kernel ---- */

/* The source has a first job for every cluster. */
template <class Element, class Source>
DEVICE void run_wide(const Source &source) {
  extern __shared__ __align__(1024) char wide_shared[];
  Shared &shared = *reinterpret_cast<Shared *>(wide_shared);
  if (threadIdx.x == 0) {
    for (int stage = 0; stage < STAGES; ++stage) {
      ptx::mbarrier_init(&shared.full[stage], 1);
      ptx::mbarrier_init(&shared.empty[stage], COVEY_WIDE_CLUSTER * CONSUMER_WARPS);
    }
    ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
  }
  /* Neither block may signal the other's barriers before they exist. */
  ptx::barrier_cluster_arrive(ptx::sem_relaxed);
  ptx::barrier_cluster_wait();

  const int warp = warp_index();
  if (warp < 4) {
    shrink_registers<PRODUCER_REGISTERS>();
    if (warp == 0 && elect_one_lane()) produce(source, shared);
  } else {
    grow_registers<CONSUMER_REGISTERS>();
    source.begin();
    consume<Element>(shared, warp - 4);
  }
}

#define DEFINE_KERNEL(family, element, dtype, size)                                                \
  extern "C" __global__ void __launch_bounds__(COVEY_WIDE_THREADS, 1)                              \
      __cluster_dims__(COVEY_WIDE_CLUSTER) covey_##family##_##element##_##size(                    \
          const __grid_constant__ TableParameter<COVEY_##size##_TABLE> table) {                    \
    run_wide<element>(TableSource{&table.header});                                                 \
  }
COVEY_WIDE_KERNELS(DEFINE_KERNEL)
