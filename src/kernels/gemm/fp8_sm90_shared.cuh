/* The shared memory of Hopper's kernel for two FP8 operands. */
#pragma once

#include "kernels/gemm/wide_notices.cuh"

constexpr int CONSUMERS = COVEY_FP8_WARPGROUPS, CONSUMER_WARPS = 4 * CONSUMERS;
constexpr int GROUP_ROWS = COVEY_FP8_GROUP_ROWS, WARP_ROWS = GROUP_ROWS / 4;
/* A pass through K multiplies by two boxes of weights, each of which has one scale in a stage. */
constexpr int BOXES = 2, PASS_COLS = BOXES * BAND;
constexpr int STAGES = 5;
constexpr int STAGING_BYTES = 1024; /* Of a consumer warp, for sums on their way out. */

struct Stage {
  char weights[BOXES][BAND * STEP], rows[CONSUMERS][GROUP_ROWS * STEP];
};

/* The length spreads neighbouring stages over the banks. */
struct alignas(32) StageScales {
  f32 of_rows[CONSUMERS * GROUP_ROWS], of_boxes[BOXES];
};

struct Shared : NoticeBoard {
  uint64_t full[STAGES], empty[STAGES];
  StageScales scales[2 * STAGES]; /* For two laps, since some arrive before their stage. */
  alignas(1024) char staging[CONSUMER_WARPS][STAGING_BYTES];
  Stage stages[STAGES];
};

static_assert(sizeof(Shared) <= COVEY_SM90_SHARED_BYTES);
static_assert(COVEY_FP8_WIDE_THREADS == 32 * (4 + CONSUMER_WARPS) &&
              2 * PASS_COLS == WARPGROUPS * BAND);

DEVICE Shared &block_memory() { return static_cast<Shared &>(notice_board()); }

/* A place in the ring of stages. */
struct StagePlace {
  uint32_t stage = 0, phase = 0;

  DEVICE uint32_t of_scales() const { return stage + STAGES * phase; }

  DEVICE void advance() {
    const bool wraps = stage == STAGES - 1;
    stage = wraps ? 0 : stage + 1, phase ^= wraps;
  }
};

/* What the scheduler asks of every `Ends` of this kernel. */
struct Fp8Tiles {
  static constexpr bool DECODES = false;
  static constexpr int ROW_STEP = GROUP_ROWS;
};

/* A whole warp calls this, and then work(notice, pass) for each pass that the block makes. */
template <class Ends, class Work>
DEVICE void for_each_pass(Work work) {
  for_each_notice([&](const Notice &notice) {
#pragma unroll 1
    for (uint32_t pass = 0; pass < Ends::PASSES; ++pass) work(notice, pass);
  });
}
