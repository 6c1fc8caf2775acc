/* The ways to D that only the wide kernel's ragged tiles take: through TMA, and transposed. The
 * four warps of a warpgroup share their staging memory for both. */
#pragma once

#include "kernels/gemm/sm90_ring.cuh"

constexpr int BOX_SUMS = BOX * BOX / 128; /* Of each thread. */

/* A consumer warpgroup, as one of its warps sees it. */
struct Warpgroup {
  int index, warp;
  char *staging;

  DEVICE void sync() const { sync_threads<128>(1 + index); }
};

/* A transposed tile's bias for the two rows of sums that a lane has. */
struct RowBias {
  f32 values[2] = {};

  template <class Element>
  DEVICE void load(const TileOutput &out, int top) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int col = top + lane_index() / 4 + 8 * half;
      if (!out.addends.bias.data || col >= out.extent.cols) continue;
      values[half] = f32(*element_at<const Element>(out.addends.bias, out.extent, 0, col));
    }
  }
};

template <class Element, bool TRANSPOSED>
DEVICE void stage_box(const f32 *sums, f32 alpha, const RowBias &bias, uint32_t box, int warp) {
  uint32_t pairs[4][4];
#pragma unroll
  for (int at = 0; at < BOX_SUMS; at += 2) {
    const f32 addend = bias.values[at / 2 % 2];
    pairs[at / 8][at / 2 % 4] =
        round_pair<Element>(fmaf(alpha, sums[at], addend), fmaf(alpha, sums[at + 1], addend));
  }
  stage_pairs<TRANSPOSED>(pairs, box, warp);
}

/* The staging memory holds two boxes, so a tile's last two leave while the next tile is multiplied.
 * `stored` counts the warpgroup's boxes. */
template <class Element, bool TRANSPOSED>
DEVICE void store_by_map(const Sm90Tile &tile, const f32 *sums, const RowBias &bias,
                         Warpgroup group, int boxes, uint32_t &stored) {
  const auto alpha = static_cast<f32>(tile.output.alpha);
#pragma unroll
  for (int at = 0; at < B_BOXES; ++at, ++stored) {
    if (at >= boxes) break;
    const uint32_t box = shared_address(group.staging) + stored % 2 * BOX_BYTES;
    if (group.warp == 0) wait_for_stored_boxes<1>();
    group.sync(); /* The box before last has left this memory. */
    stage_box<Element, TRANSPOSED>(sums + at * BOX_SUMS, alpha, bias, box, group.warp);
    ptx::fence_proxy_async(ptx::space_shared); /* TMA reads through the async proxy. */
    group.sync();
    if (group.warp == 0 && elect_one_lane()) {
      const int *first = tile.finish.corner;
      const int corner[4] = {first[0] + BOX * (TRANSPOSED ? group.index : at),
                             first[1] + BOX * (TRANSPOSED ? at : group.index), first[2], first[3]};
      store_box(tile.finish.map, corner, box);
    }
  }
}

/* Each box is transposed on its way into the staging memory, where a warp then finds 16 rows of D.
 */
template <class Element>
DEVICE void finish_transposed(const Sm90Tile &tile, const f32 *sums, Warpgroup group, int boxes) {
  const int lane = lane_index();
  const bool whole_runs = has_whole_runs(tile.output);
  const Staging all = {group.staging, lane, false};
  const Staging own = {group.staging + group.warp * STAGING_BYTES<Element>, lane, false};
#pragma unroll 1
  for (int box = 0; box < boxes; ++box) {
#pragma unroll
    for (int fixed = 0; fixed < B_BOXES; ++fixed) {
      if (fixed != box) continue;
#pragma unroll
      for (int at = 0; at < BOX_SUMS; ++at) {
        const int row = lane % 4 * 2 + at % 2, col = 16 * group.warp + lane / 4 + at / 2 % 2 * 8;
        /* NOLINTNEXTLINE(*uninitialized*): unset past the width, never stored */
        staged<f32>(all, row, col)[at / 4 * 8 * STAGING_PITCH] = sums[fixed * BOX_SUMS + at];
      }
    }
    group.sync();
    const int top = BOX * box + BLOCK_ROWS * group.warp - tile.finish.head;
    if (whole_runs) {
      finish_block<Element, BOX, 8, 32>(tile.output, own, top, BOX * group.index);
    } else {
      finish_block<Element, BOX, 1, 32>(tile.output, own, top, BOX * group.index);
    }
    group.sync(); /* The next box overwrites this one. */
  }
}
