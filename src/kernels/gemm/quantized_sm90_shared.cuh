/* The shared memory of Hopper's kernel for a quantised B, and its ring of stages. */
#pragma once

#include "kernels/gemm/wide_notices.cuh"

constexpr int CONSUMER_WARPS = 4 * WARPGROUPS, PERMUTERS = 2;
constexpr int MOST_ROWS = COVEY_WIDE_ROWS, ACCUMS = MOST_ROWS / 2;
constexpr int STAGING_BYTES = 2048; /* Of a consumer warp, for sums on their way out. */

/* The stages follow. For each part of K they have a line for each column of B, in two boxes. Then
 * for each part come two panels of A, which hold 64 of K each. */
struct alignas(1024) Shared : NoticeBoard {
  Notice rehearsals[2];
  /* A tile's row r is at [r % 4][r / 4]. The last is repeated up to a multiple of 32. */
  alignas(16) int32_t rows_of_a[NOTICES][4][MOST_ROWS / 4];
  alignas(128) char staging[CONSUMER_WARPS][STAGING_BYTES];
  uint64_t landed[COVEY_MOST_WIDE_STAGES + 1]; /* The loads have arrived. */
  uint64_t full[COVEY_MOST_WIDE_STAGES + 1];   /* A has been permuted. */
  uint64_t empty[COVEY_MOST_WIDE_STAGES + 1];  /* The last of each is the rehearsal's. */
};

static_assert(sizeof(Shared) + COVEY_WIDE_STAGES_BYTES <= COVEY_SM90_SHARED_BYTES);
static_assert(COVEY_WIDE_THREADS == 32 * (4 + CONSUMER_WARPS));

DEVICE Shared &block_memory() { return static_cast<Shared &>(notice_board()); }

/* What the scheduler asks of every `Ends` of this kernel. */
struct DecodedTiles {
  static constexpr bool DECODES = true;
  static constexpr int ROW_STEP = 16;

  static DEVICE auto &rows_of_a(uint32_t notice) { return block_memory().rows_of_a[notice]; }
};

/* A place in a ring whose shape the launch gives. */
struct StageRing {
  const covey_wide_shape &shape;
  uint32_t stage = 0, phase = 0, address = shared_address(&block_memory() + 1);

  DEVICE uint32_t weights() const { return address; }

  DEVICE uint32_t panel(int index) const {
    return weights() + shape.weights_bytes + index * shape.rows * 128;
  }

  DEVICE void restart() { stage = phase = 0, address = shared_address(&block_memory() + 1); }

  DEVICE void advance() {
    address += shape.stage_bytes;
    if (++stage == shape.stages)
      stage = 0, phase ^= 1, address = shared_address(&block_memory() + 1);
  }
};
