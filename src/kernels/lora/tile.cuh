/* A tile is up to 64 tokens of one adapter, which the routing has found. Their rows of x and out
 * stay where they are, and are each read once. 16-bit products use mma.sync, and f32 ones FMAs. */
#pragma once

#include "kernels/lora/common.cuh"

constexpr int THREADS = COVEY_LORA_TILE_THREADS, ROWS = COVEY_LORA_TILE_ROWS;
constexpr int SHARED_BYTES = 48 << 10; /* The most that a kernel can declare. */
static_assert(THREADS == 2 * ROWS, "each warp of the shrink has 16 tokens");

/* Some rows of the routing. There are none if the place has no tile. */
struct Tile {
  int adapter, first, rows;

  static DEVICE Tile at(const covey_lora_work &work, int64_t place) {
    const covey_route_problem *route = &work.route;
    const int64_t adapters = work.problem.adapters;
    const auto first_place = [&](int64_t group) {
      return covey_first_lora_place(group, covey_first_row(route, group));
    };
    const int64_t group = last_not_above(place, 0, adapters + 1, first_place);
    const int64_t first = covey_first_row(route, group) + (place - first_place(group)) * ROWS;
    const int64_t end = group < adapters ? route->offsets[group] : work.problem.tokens;
    return {static_cast<int>(group), static_cast<int>(first),
            min(static_cast<int>(end - first), ROWS)};
  }

  /* Rows past the end repeat the last. */
  DEVICE int token(const covey_lora_work &work, int row) const {
    return work.route.order[first + min(row, rows - 1)];
  }
};

/* The shrink's result for a row of the routing. It is whole runs, which end in zeros. */
DEVICE f32 *sums_of(const covey_lora_work &work, int k_part, int row) {
  return in_global_memory(static_cast<f32 *>(work.rows.data)) +
         (k_part * work.problem.tokens + row) * work.rows.row_stride;
}

DEVICE f32 add_dot(f32 sum, uint4 left, uint4 right) {
  sum += __uint_as_float(left.x) * __uint_as_float(right.x);
  sum += __uint_as_float(left.y) * __uint_as_float(right.y);
  sum += __uint_as_float(left.z) * __uint_as_float(right.z);
  return sum + __uint_as_float(left.w) * __uint_as_float(right.w);
}
