/* The block of the generic kernels for quantised operands: its jobs, and their way out.
 *
 * A `Tile` is a WarpPlace that has ROWS, and multiply(stretch of K, part, parts, sums). */
#pragma once

#include "kernels/common/launch_order.cuh"
#include "kernels/gemm/decode.cuh"
#include "kernels/gemm/quantized_tile_scheduler.cuh"

static_assert(COVEY_QUANTIZED_COLS == 8 * PATCH_COLS, "a warp's lanes are 4 along K by 8 along n");

/* One warp's sums. For each eight rows of D a lane has two of them, by its patch's columns. The
 * instruction's rows r and r + 8 are two neighbouring columns of the patch. */
template <int ROWS>
struct WarpSums {
  static constexpr int EIGHTS = ROWS / 8, IN_EIGHT = 2 * PATCH_COLS, COUNT = EIGHTS * IN_EIGHT;
  f32 accum[COUNT] = {};

  static DEVICE int row_of(int at) { return at / IN_EIGHT * 8 + lane_index() % 4 * 2 + at % 2; }

  static DEVICE int patch_col_of(int at) { return at % IN_EIGHT / 2; }
};

struct WarpPlace {
  const covey_quantized_launch &launch;
  const covey_quantized_product &p;
  int64_t group, first_row;
  int rows;
  int32_t col, end_col; /* The first is the lane's own. */
};

/* A block's sums on their way to D. Going through shared memory lets warps add up a split K, and
 * puts a warp's stores along a row. The odd pitch spreads a column over the banks. */
template <int ROWS>
using StagedSums = f32[COVEY_QUANTIZED_WARPS][ROWS][COVEY_QUANTIZED_COLS + 1];

template <class Tile, int ROWS = Tile::ROWS>
DEVICE void run_tile(const covey_quantized_launch &launch, const covey_quantized_product &p,
                     const QuantizedTile &tile, StagedSums<ROWS> &staged) {
  using Sums = WarpSums<ROWS>;
  const bool has_bias = p.bias.data && tile.group < launch.offsets.count;
  if (launch.accumulates && tile.k.is_empty() && !has_bias) return;
  const int warp = warp_index(), lane = lane_index();
  const int parts = launch.splits_k ? COVEY_QUANTIZED_WARPS : 1, part = launch.splits_k ? warp : 0;
  const auto first_col =
      static_cast<int32_t>(tile.cols.start) + (warp - part) * COVEY_QUANTIZED_COLS;
  const WarpPlace own = {launch,
                         p,
                         tile.group,
                         tile.rows.start,
                         static_cast<int>(tile.rows.end - tile.rows.start),
                         first_col + lane / 4 * PATCH_COLS,
                         static_cast<int32_t>(tile.cols.end)};
  Sums sums;
  if (first_col < own.end_col && !tile.k.is_empty()) Tile{own}.multiply(tile.k, part, parts, sums);

  __syncthreads(); /* The block's last job has read its sums. */
#pragma unroll
  for (int at = 0; at < Sums::COUNT; ++at)
    staged[warp][Sums::row_of(at)][lane / 4 * PATCH_COLS + Sums::patch_col_of(at)] = sums.accum[at];
  __syncthreads();
  if (first_col + lane >= own.end_col) return;
  const f32 alpha =
      tile.k.is_empty() ? 0 : p.alpha; /* An infinite one must not meet an empty sum. */
#pragma unroll 1
  for (int row = part; row < own.rows; row += parts) {
    f32 sum = 0;
    for (int from = 0; from < parts; ++from) sum += staged[warp - part + from][row][lane];
    write_product(launch, p, tile.group, own.first_row + row, first_col + lane, alpha * sum,
                  has_bias);
  }
}

template <class Tile, int ROWS = Tile::ROWS>
DEVICE void run_quantized(const covey_quantized_launch &launch) {
  __shared__ StagedSums<ROWS> staged;
  begin_launch(false);
  if (launch.offsets.ends && !block_passes_check<COVEY_QUANTIZED_THREADS>(QuantizedCheck{launch}))
    return;
#pragma unroll 1
  for (int64_t job = blockIdx.x; job < launch.jobs; job += gridDim.x) {
    const covey_quantized_product &p = product_of_job(launch, job);
    const QuantizedTile tile = tile_of_job<ROWS>(launch, p, job);
    if (!tile.rows.is_empty() && !tile.cols.is_empty()) run_tile<Tile>(launch, p, tile, staged);
    __syncwarp(); /* Lanes past the last column left early. */
  }
}
