/* The warp of Hopper's kernels for quantised operands that finds the block's tiles. */
#pragma once

#include "kernels/gemm/line_decoder.cuh"
#include "kernels/gemm/wide_notices.cuh"

/* 32 groups of a cut, one for each lane. Their tiles are numbered in order. */
struct GroupWindow {
  int32_t first = -32;
  uint32_t start = 0, rows = 0; /* Of the lane's group. */
  uint32_t end_tile = 0;        /* The number after its last tile's. */

  DEVICE uint32_t tiles_so_far() const { return from_lane(end_tile, 31); }

  /* False after the last. What no group covers counts as one more group. */
  DEVICE bool advance(const covey_quantized_launch &launch) {
    first += 32;
    if (first > launch.offsets.count) return false;
    const covey_group own = clamp_groups(given_end(launch.offsets, first + lane_index()),
                                         launch.offsets.limit, first, from_lane(start + rows, 31));
    const bool is_left = launch.accumulates && own.index >= launch.offsets.count;
    start = own.start, rows = is_left ? 0 : own.end - own.start;
    end_tile = tiles_so_far() + running_sum(tiles(launch));
    return true;
  }

  DEVICE uint32_t tiles(const covey_quantized_launch &launch) const {
    return row_tiles(launch, rows) * static_cast<uint32_t>(covey_products_of(&launch)->col_slots);
  }

  static DEVICE uint32_t row_tiles(const covey_quantized_launch &launch, uint32_t rows) {
    return (rows + launch.wide.rows - 1) / launch.wide.rows;
  }
};

/* What the scheduler asks of a kernel's `Ends`, for a plain product. */
struct PlainPlaces {
  static DEVICE int product_of(const Notice &notice) { return warp_uniform(notice.product); }

  DEVICE int32_t row_of_a(int32_t row) const { return row; }

  DEVICE int32_t first_col_of_box(uint32_t tile_col, uint32_t box, uint32_t box_cols) const {
    return static_cast<int32_t>(tile_col + box * box_cols);
  }
};

template <class Ends>
struct Scheduler {
  const covey_quantized_launch &launch;
  const Ends &ends;
  Ring<NOTICES> ring = {};

  /* The blocks take the tiles in rounds. If the last round has few, it shares out their bands. */
  DEVICE void run() {
    if (launch.offsets_are == COVEY_OFFSETS_GOOD) wait_for_previous_kernel();
    /* As a check would, this spares each window a trip to L2. */
    if (launch.offsets_are != COVEY_OFFSETS_UNCHECKED && 32 * lane_index() < launch.offsets.count)
      prefetch_to_l1(static_cast<const int32_t *>(launch.offsets.ends) + 32 * lane_index());
    GroupWindow window;
    uint32_t all = UINT32_MAX;
#pragma unroll 1
    for (uint32_t round = 0; round < all; round += gridDim.x) {
      if (round == gridDim.x) all = count_tiles(); /* The first tile does not wait for this. */
      if (round >= all) break;
      const uint32_t left = all - round;
      const uint32_t shift =
          min(left <= gridDim.x / 4 ? 2U : left <= gridDim.x / 2, launch.wide.most_sharing_shift);
      const uint32_t tile = round + (blockIdx.x >> shift);
      if (tile >= all) break;
      const uint32_t each = WARPGROUPS >> launch.wide.k_shift >> shift;
      const uint32_t bands = ((1 << each) - 1) << (blockIdx.x & ((1 << shift) - 1)) * each;
      if (!find_and_post(window, tile, bands)) break;
    }
    next_notice().rows = 0;
    publish();
  }

private:
  /* Tiles that run together share so many tiles of A's rows, which lets L2 hold both operands. */
  static constexpr uint32_t ROW_TILES_TOGETHER = 16;

  DEVICE uint32_t count_tiles() const {
    if (launch.cut == COVEY_CUT_NONE) return launch.jobs;
    GroupWindow window;
    while (window.advance(launch)) {
    }
    return window.tiles_so_far();
  }

  /* The host has numbered the tiles of lists and of batches. */
  DEVICE bool find_and_post(GroupWindow &window, uint32_t tile, uint32_t bands) {
    const covey_quantized_product &p = product_of_job(launch, tile);
    uint32_t group = 0, start = 0, rows = p.m;
    if (launch.cut == COVEY_CUT_NONE) {
      const uint32_t in_group = p.row_slots * p.col_slots;
      tile -= p.first_job, group = tile / in_group, tile %= in_group;
    } else {
      while (tile >= window.tiles_so_far()) {
        if (!window.advance(launch)) return false;
      }
      const int lane = __popc(__ballot_sync(ALL_LANES, window.end_tile <= tile));
      group = window.first + lane, start = from_lane(window.start, lane),
      rows = from_lane(window.rows, lane);
      tile -= from_lane(window.end_tile - window.tiles(launch), lane);
    }
    post(p, group, start, rows, tile, bands);
    return true;
  }

  DEVICE Notice &next_notice() const {
    wait(&notice_board().taken[ring.stage()], ring.phase() ^ 1);
    return notice_board().notices[ring.stage()];
  }

  DEVICE void publish() { ptx::mbarrier_arrive(&notice_board().posted[ring.take().stage()]); }

  /* Of a group that has `rows` rows from `start` on, which its tiles share about evenly. */
  DEVICE void post(const covey_quantized_product &p, uint32_t group, uint32_t start, uint32_t rows,
                   uint32_t tile, uint32_t bands) {
    const uint32_t tiles = GroupWindow::row_tiles(launch, rows);
    uint32_t first = start, count = rows, col_tile = tile;
    if (tiles > 1) {
      const uint32_t steps = (rows + Ends::ROW_STEP - 1) / Ends::ROW_STEP;
      const uint32_t each = steps / tiles, taller = steps % tiles;
      const uint32_t in_strip = ROW_TILES_TOGETHER * p.col_slots, own = tile % in_strip;
      const uint32_t strip = tile / in_strip * ROW_TILES_TOGETHER;
      const uint32_t height = min(ROW_TILES_TOGETHER, tiles - strip);
      const uint32_t above = strip + own % height;
      const uint32_t skipped = (above * each + min(above, taller)) * Ends::ROW_STEP;
      first += skipped, col_tile = own / height;
      count = min((each + (above < taller)) * Ends::ROW_STEP, rows - skipped);
    }
    const uint32_t col = col_tile * covey_wide_tile_cols(&launch.wide);
    const bool has_k = group < launch.offsets.count;
    Notice &notice = next_notice();
    const uint32_t k = has_k ? p.k : 0, shift = launch.wide.k_shift, lane = lane_index();
    if (lane < WARPGROUPS) {
      const bool has_cols = (bands >> (lane >> shift) & 1) && col + BAND * (lane >> shift) < p.n;
      notice.own_stages[lane] =
          has_cols ? stages_of(launch.wide, k, lane & ((1 << shift) - 1)) : -1;
    }
    if (lane == 0) {
      const auto index = [](auto value) { return static_cast<int32_t>(value); };
      notice.product = index(&p - covey_products_of(&launch)), notice.group = index(group);
      notice.first_row = index(first), notice.rows = index(count), notice.col = index(col),
      notice.k = index(k);
      notice.stages = stages_of(launch.wide, k, 0);
      notice.is_read_once = tiles == 1 && bands + 1 == 1 << (WARPGROUPS >> shift);
      notice.is_rehearsal = false;
      notice.scales = p.b.scales.data + group * p.b.scales.group_bytes;
      notice.d =
          static_cast<char *>(p.d.data) + group * launch.strides.d + 2 * (first * p.d.row_stride);
    }
    if constexpr (Ends::DECODES) {
      if (has_k) list_rows_of_a(first, count);
    }
    publish();
    if (has_k && Ends::DECODES) prefetch_scales(p, group, col);
    if (has_k && ring.count == 1 && launch.offsets_are == COVEY_OFFSETS_SETTLED)
      prefetch_weights(p, group, col);
    __syncwarp();
  }

  DEVICE void list_rows_of_a(uint32_t first, uint32_t count) const {
#pragma unroll
    for (uint32_t line = lane_index(); line < COVEY_WIDE_ROWS; line += 32) {
      if (line / 32 * 32 >= count) break;
      Ends::rows_of_a(ring.stage())[line % 4][line / 4] =
          ends.row_of_a(first + min(line, count - 1));
    }
  }

  /* The consumers ask for a scale only one stage ahead, which is too late for main memory. */
  DEVICE void prefetch_scales(const covey_quantized_product &p, uint32_t group,
                              uint32_t col) const {
    const covey_scale_grid &grid = p.b.scales;
    const uint32_t last = block_of(grid.rows, p.k - 1) * static_cast<uint32_t>(grid.row_bytes);
    const uint32_t box_cols = covey_wide_tile_cols(&launch.wide) / 2;
    const uint32_t apart = max(32U, static_cast<uint32_t>(grid.row_bytes));
#pragma unroll 1
    for (uint32_t at = lane_index(); at < 2 * box_cols; at += 32) {
      const uint32_t own =
          ends.first_col_of_box(col, at >= box_cols, box_cols) + (at & (box_cols - 1));
      const char *first =
          first_scale_of(grid, grid.data + group * grid.group_bytes, min(own, p.n - 1U));
#pragma unroll 1
      for (uint32_t offset = 0; offset < last; offset += apart) prefetch_to_l2(first + offset);
      prefetch_to_l2(first + last);
    }
  }

  /* While the kernel before this one ends, main memory would be nearly idle. */
  DEVICE void prefetch_weights(const covey_quantized_product &p, uint32_t group,
                               uint32_t col) const {
    constexpr int MOST_BYTES = 512; /* Of a line. L2 holds that much for all blocks. */
    const uint32_t box_cols = covey_wide_box_cols(&launch), pairs = p.b.pairs_rows;
    if (!elect_one_lane()) return;
#pragma unroll 1
    for (int at = 0; at < min(p.k >> pairs, MOST_BYTES); at += STEP >> pairs) {
#pragma unroll
      for (int box = 0; box < 2; ++box)
        prefetch_box(covey_weights_map_of(&launch, 0),
                     {at, ends.first_col_of_box(col, box, box_cols),
                      launch.strides.b ? static_cast<int>(group) : 0});
    }
  }
};
