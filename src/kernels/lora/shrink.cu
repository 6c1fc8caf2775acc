/* LoRA's first product for many tokens: a block multiplies a tile by its a, over a part of K. */

#include "kernels/lora/tile.cuh"

/* A stage holds a line of each of the tile's tokens, and then one of each row of a. */
constexpr int LINE_BYTES = COVEY_LORA_SHRINK_BYTES, LINE_RUNS = LINE_BYTES / 16;
constexpr int APART = THREADS / LINE_RUNS; /* Lines from one of a thread's copies to the next. */
[[maybe_unused]] constexpr int STEPS_IN_SPAN =
    16; /* After so many, the sums of f32 move to a second level. */
static_assert(LINE_RUNS == 8 && APART == 16);

/* Swizzled, so that the same run of eight neighbouring lines lies in different banks. */
DEVICE uint32_t place_in_stage(int line, int run) {
  return line * LINE_BYTES + (run ^ (line % LINE_RUNS)) * 16;
}

/* A warp multiplies 16 tokens by all of a, which zeros fill up to RANK. In f32 too, the sums lie as
 * mma leaves them. */
template <class Element, int RANK>
DEVICE void multiply(f32 (&sums)[RANK / 8][4], uint32_t stage, int first_row) {
  const int lane = lane_index();
  const uint32_t a = stage + ROWS * LINE_BYTES;
  if constexpr (is_half<Element>) {
#pragma unroll
    for (int pair = 0; pair < LINE_RUNS; pair += 2) {
      const uint32_t place = place_in_stage(lane % 16, pair + lane / 16);
      uint32_t given[4], weights[4];
      load_matrices<false>(given, stage + first_row * LINE_BYTES + place);
#pragma unroll
      for (int at = 0; at < RANK; at += 16) {
        load_matrices<false>(weights, a + at * LINE_BYTES + place);
        mma_16x8x16<Element>(sums[at / 8], given, weights[0], weights[2]);
        mma_16x8x16<Element>(sums[at / 8 + 1], given, weights[1], weights[3]);
      }
    }
  } else {
    [[maybe_unused]] constexpr int AT_ONCE = RANK < 64 ? 2 : 1; /* As registers allow. */
#pragma unroll AT_ONCE
    for (int run = 0; run < LINE_RUNS; ++run) {
      const uint32_t own = stage + place_in_stage(first_row + lane / 4, run);
      const uint4 given[] = {load_shared<uint4>(own), load_shared<uint4>(own + 8 * LINE_BYTES)};
#pragma unroll
      for (int at = 0; at < RANK; at += 8) {
#pragma unroll
        for (int col = 0; col < 2; ++col) {
          const auto weights =
              load_shared<uint4>(a + at * LINE_BYTES + place_in_stage(lane % 4 * 2 + col, run));
          sums[at / 8][col] = add_dot(sums[at / 8][col], given[0], weights);
          sums[at / 8][2 + col] = add_dot(sums[at / 8][2 + col], given[1], weights);
        }
      }
    }
  }
}

template <class Element, int RANK>
DEVICE void shrink_tile(const covey_lora_launch &launch, Tile tile, int k_part, uint32_t memory) {
  constexpr int STAGE_BYTES = (ROWS + RANK) * LINE_BYTES, STAGES = SHARED_BYTES / STAGE_BYTES;
  constexpr int RUN = ALIGNED_RUN<Element>, STEP = LINE_RUNS * RUN;
  static_assert(STAGES >= 2);
  const covey_lora_problem &p = launch.work.problem;
  const int rank = static_cast<int>(p.lora.rank), first = k_part * launch.cuts.shrink_parts.length;
  const int end = min(first + launch.cuts.shrink_parts.length, static_cast<int>(p.k));
  const int line = static_cast<int>(threadIdx.x) / LINE_RUNS, run = lane_index() % LINE_RUNS;
  const int first_row = 16 * warp_index();

  const Element *tokens[ROWS / APART];
#pragma unroll
  for (int at = 0; at < ROWS / APART; ++at)
    tokens[at] = static_cast<const Element *>(p.x.data) +
                 tile.token(launch.work, line + APART * at) * p.x.row_stride;
  const auto *a = static_cast<const Element *>(factor_of<Element>(p.lora.a, tile.adapter).data) +
                  min(line, rank - 1) * p.lora.a.row_stride;
  const auto load = [&](int step) {
    const int start = first + step * STEP;
    const bool is_inside = start + run * RUN < end;
    const int col = is_inside ? start + run * RUN : first;
    const uint32_t to = memory + step % STAGES * STAGE_BYTES + place_in_stage(line, run);
    if (start < end) {
#pragma unroll
      for (int at = 0; at < ROWS; at += APART)
        copy_async_if<16>(is_inside && line + at < tile.rows, to + at * LINE_BYTES,
                          tokens[at / APART] + col);
      const Element *from = a + col;
#pragma unroll
      for (int at = 0; at < RANK; at += APART) {
        copy_async_if<16>(is_inside && line + at < rank, to + (ROWS + at) * LINE_BYTES, from);
        if (line + at + APART < rank) from += APART * p.lora.a.row_stride;
      }
    }
    commit_copies();
  };

  f32 sums[RANK / 8][4] = {}, totals[RANK / 8][4] = {};
#pragma unroll 1
  for (int step = 0; step < STAGES - 1; ++step) load(step);
#pragma unroll 1
  for (int step = 0; first + step * STEP < end; ++step) {
    wait_for_copies<STAGES - 2>();
    __syncthreads(); /* This step's stage is whole, and no warp still reads the last one's. */
    load(step + STAGES - 1);
    if (first_row >= tile.rows) continue;
    multiply<Element, RANK>(sums, memory + step % STAGES * STAGE_BYTES, first_row);
    if constexpr (!is_half<Element>) {
      if (step % STEPS_IN_SPAN < STEPS_IN_SPAN - 1) continue;
#pragma unroll
      for (int at = 0; at < RANK / 2; ++at) hand_over(sums[at / 4][at % 4], totals[at / 4][at % 4]);
    }
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = first_row + 8 * half + lane_index() / 4;
    if (row >= tile.rows) continue;
    f32 *to = sums_of(launch.work, k_part, tile.first + row) + lane_index() % 4 * 2;
#pragma unroll
    for (int at = 0; at < RANK; at += 8) {
      const f32 *sum = &sums[at / 8][2 * half], *total = &totals[at / 8][2 * half];
      /* Past the rank, an infinity in x has left NaN. */
      const int col = at + lane_index() % 4 * 2;
      if (at < rank)
        *reinterpret_cast<AlignedArray<f32, 2> *>(to + at) = {
            {col < rank ? total[0] + sum[0] : 0, col + 1 < rank ? total[1] + sum[1] : 0}};
    }
  }
}

template <class Element>
DEVICE void shrink(const covey_lora_launch &launch) {
  __shared__ uint4 memory[SHARED_BYTES / sizeof(uint4)];
  const uint32_t parts = launch.cuts.shrink_parts.count;
  const int k_part = static_cast<int>(blockIdx.x % parts);
  const int64_t rank = launch.work.problem.lora.rank;
  begin_launch(false);
  const Tile tile = Tile::at(launch.work, blockIdx.x / parts);
  if (tile.rows <= 0 || tile.adapter == launch.work.problem.adapters) return;
  /* A lower rank leaves room for more stages. */
  constexpr int MOST_RANK = COVEY_LORA_TILE_RANK_BYTES / sizeof(Element);
  if (rank <= 16) {
    shrink_tile<Element, 16>(launch, tile, k_part, shared_address(memory));
  } else if (rank <= 32) {
    shrink_tile<Element, 32>(launch, tile, k_part, shared_address(memory));
  } else if (rank <= 64 || MOST_RANK == 64) {
    shrink_tile<Element, 64>(launch, tile, k_part, shared_address(memory));
  } else {
    shrink_tile<Element, MOST_RANK>(launch, tile, k_part, shared_address(memory));
  }
}

COVEY_KERNELS(DEFINE_LORA_KERNEL)
