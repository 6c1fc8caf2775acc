/* The wide kernel's shared memory: a ring of stages, and the notices that say what they hold. */
#pragma once

#include "kernels/common/barrier.cuh"
#include "kernels/common/sm90_ptx.cuh"
#include "kernels/gemm/epilogue.cuh"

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

DEVICE uint32_t pair_member() { return blockIdx.x % COVEY_SM90_CLUSTER; }

/* A constant for tables, whose lists seldom have long thin tiles. */
template <class Source>
DEVICE Packing packing_of(const Sm90Input &input) {
  return Source::IS_RAGGED ? input.packing : Packing::single();
}
