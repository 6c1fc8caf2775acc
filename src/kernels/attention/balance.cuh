/* Gives a sequence's jobs to the blocks that should be free first. Every block plays through the
 * same model for all blocks, so they agree without a counter in memory. */
#pragma once

#include "kernels/common/offsets.cuh"

template <int MOST_WORKERS>
struct Balancer {
  static constexpr int PER_LANE = MOST_WORKERS / 32;
  static constexpr uint32_t NEVER = UINT32_MAX;
  uint32_t clocks[PER_LANE]; /* When each block is free, from the earliest. */
  int64_t dealt = 0;

  DEVICE Balancer() {
#pragma unroll
    for (int at = 0; at < PER_LANE; ++at)
      clocks[at] = 32U * at + lane_index() < gridDim.x ? 0 : NEVER;
  }

  /* This block's next job, or a number past the last. In a round, each block that is free soon
   * after the earliest gets one. */
  template <class Walk>
  DEVICE int64_t next_job(Walk &walk) {
    for (int lane; (lane = walk.seek(dealt)) >= 0;) {
      const uint32_t cost = from_lane(walk.jobs.cost, lane);
      const auto left = static_cast<uint32_t>(from_lane(walk.end, lane) - dealt);
      const uint32_t soon = cost / 4 + 1;
      uint32_t earliest = NEVER, given = 0, own = NEVER;
#pragma unroll
      for (const uint32_t clock : clocks) earliest = min(earliest, clock);
      earliest = __reduce_min_sync(ALL_LANES, earliest);
#pragma unroll
      for (int at = 0; at < PER_LANE; ++at) {
        if (clocks[at] != NEVER) clocks[at] -= earliest;
        const uint32_t free = __ballot_sync(ALL_LANES, clocks[at] < soon);
        const uint32_t rank = given + __popc(free & ((1U << lane_index()) - 1));
        if (clocks[at] < soon && rank < left) {
          clocks[at] += cost;
          if (32U * at + lane_index() == blockIdx.x) own = rank;
        }
        given += __popc(free);
      }
      own = from_lane(own, static_cast<int>(blockIdx.x % 32));
      const int64_t first = dealt;
      dealt += min(given, left);
      if (own != NEVER) return first + own;
    }
    return dealt;
  }
};
