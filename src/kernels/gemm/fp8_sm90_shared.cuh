/* The shared memory of Hopper's kernel for two FP8 operands. */
#pragma once

#include "kernels/gemm/wide_notices.cuh"

constexpr int CONSUMERS = 2, CONSUMER_WARPS = 4 * CONSUMERS, LOADERS = 2, STAGES = 4;
/* A warpgroup has a box of columns, and takes a tile's rows in one or two waves. */
constexpr int BOX_COLS = 2 * BAND, WAVE_ROWS = 64;
constexpr int SCALE_SLOTS = 4, SLOT_STAGES = 4;

struct Stage {
  char weights[CONSUMERS][BOX_COLS * STEP], rows[MOST_ROWS * STEP];
};

/* Those of the boxes include alpha. The length spreads a slot's stages over the banks. */
struct alignas(32) StageScales {
  f32 of_rows[MOST_ROWS], of_boxes[CONSUMERS];
};

/* What each column's finished sum is multiplied by, and what is then added. */
struct ColTerms {
  f32 factors[CONSUMERS * BOX_COLS], addends[CONSUMERS * BOX_COLS];
};

/* A tile's scales start a new slot. If the product has_col_terms, one with those follows them. */
union ScaleSlot {
  StageScales stages[SLOT_STAGES];
  ColTerms cols;
};

struct Shared : NoticeBoard {
  uint64_t full[STAGES], empty[STAGES], scales_full[SCALE_SLOTS], scales_empty[SCALE_SLOTS];
  ScaleSlot slots[SCALE_SLOTS];
  alignas(1024) char staging[CONSUMER_WARPS][STAGING_BYTES];
  Stage stages[STAGES];
};

static_assert(sizeof(Shared) <= COVEY_SM90_SHARED_BYTES);
static_assert(COVEY_FP8_WIDE_THREADS == 32 * (4 + CONSUMER_WARPS) &&
              CONSUMERS * BOX_COLS == WARPGROUPS * BAND);

DEVICE Shared &block_memory() { return static_cast<Shared &>(notice_board()); }

/* What the scheduler and the others ask of every `Ends` of this kernel. */
struct Fp8Tiles {
  static constexpr bool DECODES = false;
  static constexpr int ROW_STEP = WAVE_ROWS;
};

template <class Ends>
DEVICE bool has_box(const Notice &notice, uint32_t box) {
  return Ends::NEEDS_BOTH_BOXES || notice.own_stages[2 * box] >= 0;
}
