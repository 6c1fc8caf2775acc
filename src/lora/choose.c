#include "lora/choose.h"

enum {
  /* Reading this many bytes of weights a second time costs as much as routing the tokens, for
   * 16-bit tiles and for the slower ways. */
  MOST_REPEATED_FOR_HALVES = 48 << 20,
  MOST_REPEATED = 192 << 20,
  /* One block reads this much of a in the time of a second launch. */
  MOST_FUSED_BYTES = 128 << 10,
  /* What a token's block loads at once. A smaller share would take no less time. */
  LEAST_SHARE_BYTES = 32 << 10,

  /* The tensor cores cut their sums off. Up to this K that stays below a 16-bit rounding. */
  MOST_TILE_K = 1 << 16,
  /* The blocks that fit a multiprocessor. */
  SHRINK_BLOCKS = 4,
  EXPAND_BLOCKS = 3,
  /* An expand's block starts slowly, but longer ones end unevenly. */
  MOST_EXPAND_STEPS = 8,
  /* The expand reads every part of K, so a token's parts should hold few sums in all. */
  MOST_SUMS = 256,
  MOST_K_PARTS = 16,
  LEAST_K_PART = 256,

  SCATTER_RUNS = 128 /* For each warp. */
};

/* Into at most `wanted` parts, each a multiple of `step`. The side is not empty. */
static covey_lora_parts cut(int64_t side, int64_t wanted, int64_t step) {
  const int64_t length = covey_ceil_div(side, (wanted > 1 ? wanted : 1) * step) * step;
  return (covey_lora_parts){(int32_t)covey_ceil_div(side, length), (int32_t)length};
}

/* The greatest up to `limit`, or 1. */
static int32_t power_of_two_within(int64_t limit) {
  int32_t power = 1;
  while (2 * (int64_t)power <= limit) power *= 2;
  return power;
}

static int64_t run_length(covey_dtype dtype) { return 16 / covey_dtype_size(dtype); }

static bool has_whole_runs(covey_input matrix, int64_t cols, covey_dtype dtype) {
  return covey_has_aligned_rows(matrix, dtype) && cols % run_length(dtype) == 0;
}

static bool stack_has_whole_runs(covey_stack_input stack, int64_t cols, covey_dtype dtype) {
  const covey_input first = {stack.data, stack.row_stride, stack.col_stride};
  return has_whole_runs(first, cols, dtype) && stack.expert_stride % run_length(dtype) == 0;
}

static covey_lora_cuts alignment_of(const covey_lora_work *work) {
  const covey_lora_problem *p = &work->problem;
  const covey_dtype dtype = work->dtype;
  return (covey_lora_cuts){.aligned_shrink = has_whole_runs(p->x, p->k, dtype) &&
                                             stack_has_whole_runs(p->lora.a, p->k, dtype),
                           .aligned_b = stack_has_whole_runs(p->lora.b, p->lora.rank, dtype),
                           .aligned_out = has_whole_runs(p->base, p->n, dtype) &&
                                          has_whole_runs(covey_input_of(p->out), p->n, dtype)};
}

static covey_lora_choice by_token(const covey_lora_work *work, int multiprocessors) {
  const covey_lora_problem *p = &work->problem;
  const int64_t rank = p->lora.rank, size = covey_dtype_size(work->dtype);
  covey_lora_choice choice = {.path = COVEY_LORA_BY_TOKEN, .cuts = alignment_of(work)};
  covey_lora_cuts *cuts = &choice.cuts;
  const int64_t blocks = multiprocessors / p->tokens; /* For each token. */
  const int64_t a_bytes = rank * p->k * size, b_bytes = rank * p->n * size;
  choice.is_fused = blocks <= 1 || a_bytes <= MOST_FUSED_BYTES;
  cuts->shrink_parts =
      cut(rank, choice.is_fused ? 1 : covey_min(blocks, a_bytes / LEAST_SHARE_BYTES), 1);
  cuts->expand_parts = cut(p->n, covey_min(blocks, b_bytes / LEAST_SHARE_BYTES), 32);
  cuts->warps_of_dot =
      power_of_two_within(COVEY_LORA_TOKEN_THREADS / 32 / cuts->shrink_parts.length);
  const int64_t runs = cuts->aligned_b ? rank / run_length(work->dtype) : rank;
  /* A lane takes two runs at a time. Neighbours should read neighbouring elements. */
  cuts->lanes_of_dot = p->lora.b.row_stride == 1 ? 1 : power_of_two_within(covey_min(runs / 2, 32));
  choice.row_stride = rank;
  choice.rows_bytes = choice.is_fused ? 0 : (size_t)(p->tokens * rank * size);
  return choice;
}

static covey_lora_choice by_tiles(const covey_lora_work *work, int multiprocessors) {
  const covey_lora_problem *p = &work->problem;
  const int64_t rank = p->lora.rank, size = covey_dtype_size(work->dtype);
  covey_lora_choice choice = {.path = COVEY_LORA_TILES, .cuts = alignment_of(work)};
  covey_lora_cuts *cuts = &choice.cuts;
  /* A guess: every other adapter adds a tile that is not full. */
  const int64_t tiles = covey_ceil_div(p->tokens, COVEY_LORA_TILE_ROWS) + p->adapters / 2;
  const int64_t most_parts =
      covey_min(covey_min(MOST_K_PARTS, p->k / LEAST_K_PART), MOST_SUMS / rank);
  const int64_t parts = ((int64_t)SHRINK_BLOCKS * multiprocessors + tiles / 2) / tiles;
  cuts->shrink_parts = cut(p->k, covey_min(parts, most_parts), COVEY_LORA_SHRINK_BYTES / size);
  const int64_t step = COVEY_LORA_EXPAND_BYTES / size, steps = covey_ceil_div(p->n, step);
  const int64_t in_block = covey_ceil_div(tiles * steps, (int64_t)EXPAND_BLOCKS * multiprocessors);
  cuts->expand_parts =
      cut(p->n, covey_ceil_div(steps, covey_min(in_block, MOST_EXPAND_STEPS)), step);
  choice.row_stride = covey_ceil_div(rank, 8) * 8;
  choice.rows_bytes =
      (size_t)(cuts->shrink_parts.count * p->tokens * choice.row_stride) * sizeof(float);
  return choice;
}

covey_lora_choice covey_choose_lora(const covey_lora_work *work, int multiprocessors) {
  const covey_lora_problem *p = &work->problem;
  const covey_lora_choice composed = {.path = COVEY_LORA_COMPOSED};
  const int64_t rank = p->lora.rank;
  if (p->adapters == 0 || rank == 0 || p->k == 0 || p->scale == 0) return composed;
  const covey_lora_cuts aligned = alignment_of(work);
  const bool suits_tiles = work->dtype != COVEY_F64 &&
                           rank * covey_dtype_size(work->dtype) <= COVEY_LORA_TILE_RANK_BYTES &&
                           p->k <= MOST_TILE_K && aligned.aligned_shrink && aligned.aligned_out &&
                           (rank == 1 || p->lora.b.col_stride == 1);
  /* In doubles, since this can pass 64 bits. */
  const double repeated = (double)(p->tokens - p->adapters) * (double)(rank * (p->k + p->n)) *
                          covey_dtype_size(work->dtype);
  const bool has_fast_tiles = suits_tiles && covey_dtype_is_half(work->dtype);
  if (rank <= COVEY_LORA_TOKEN_RANK &&
      repeated <= (has_fast_tiles ? MOST_REPEATED_FOR_HALVES : MOST_REPEATED))
    return by_token(work, multiprocessors);
  return suits_tiles ? by_tiles(work, multiprocessors) : composed;
}

covey_lora_cuts covey_scatter_cuts(const covey_lora_work *work) {
  covey_lora_cuts cuts = alignment_of(work);
  const int64_t length = SCATTER_RUNS * (cuts.aligned_out ? run_length(work->dtype) : 1);
  cuts.expand_parts = cut(work->problem.n, covey_ceil_div(work->problem.n, length), length);
  return cuts;
}
