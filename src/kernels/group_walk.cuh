/* How a warp finds a ragged product's jobs. They are numbered through all groups, and a lane looks
 * at one group of a window of 32, which only moves forward. */
#pragma once

#include "base/fault.h"
#include "kernels/offsets.cuh"
#include "schedule/ragged.h"

/* Where a window starts. */
struct GroupCursor {
  int64_t group, reached, job;
};

/* A group, and the numbers of its jobs. */
struct GroupJobs {
  covey_group group;
  int64_t first, end;
};

struct GroupWalk {
  const covey_ragged_launch &launch;
  GroupCursor cursor;
  GroupJobs own; /* This lane's. */

  DEVICE void read_window() {
    const covey_ragged &r = launch.product;
    if (r.cut == COVEY_CUT_NONE) return;
    own.group = clamp_groups(given_end(r.offsets, cursor.group + lane_index()), r.offsets.limit,
                             cursor.group, cursor.reached,
                             blockIdx.x == 0 ? launch.error_flag : nullptr, COVEY_FAULT_OFFSET);
    const int64_t jobs =
        own.group.index < covey_group_count(&r) ? covey_group_jobs(&r, own.group) : 0;
    own.end = cursor.job + running_sum(jobs);
    own.first = own.end - jobs;
  }

  /* Moves the window on to `job`, and returns its group's lane; or -1 past the last job. */
  DEVICE int seek(int64_t job) {
    for (;;) {
      const uint32_t lanes = __ballot_sync(ALL_LANES, job < own.end);
      if (lanes) return __ffs(static_cast<int>(lanes)) - 1;
      if (cursor.group + 32 >= covey_group_count(&launch.product)) return -1;
      cursor = {cursor.group + 32, from_lane(own.group.end, 31), from_lane(own.end, 31)};
      read_window();
    }
  }

  DEVICE bool find(int64_t job, GroupJobs &found) {
    const covey_ragged &r = launch.product;
    if (r.cut == COVEY_CUT_NONE) {
      const int64_t each = covey_group_jobs(&r, {0, 0, 0});
      if (job >= each * r.offsets.count) return false;
      const int64_t index = job / each;
      found = {{index, 0, 0}, index * each, (index + 1) * each};
      return true;
    }
    const int lane = seek(job);
    if (lane < 0) return false;
    found = {
        {cursor.group + lane, from_lane(own.group.start, lane), from_lane(own.group.end, lane)},
        from_lane(own.first, lane),
        from_lane(own.end, lane)};
    return true;
  }
};

/* Gives each job to the cluster that should be free first. Every cluster's scheduler plays through
 * the same model for all clusters, so they agree without a counter in memory. Neighbouring jobs
 * then also start together, and find each other's operands in L2. */
struct Dealer {
  static constexpr int PER_LANE = COVEY_MOST_DEALT / 32, CLUSTER_BITS = 7;
  static constexpr uint32_t CLUSTER_MASK = (1U << CLUSTER_BITS) - 1, NEVER = UINT32_MAX;
  /* A cluster's number, under when it is free, in 64s of cycles since this one's last job began. */
  uint32_t clocks[PER_LANE];
  uint32_t cost;  /* Of a job of this lane's group. */
  int64_t costed; /* The window that `cost` belongs to. */

  DEVICE void start(uint32_t clusters) {
#pragma unroll
    for (int at = 0; at < PER_LANE; ++at) {
      const uint32_t cluster = 32 * at + lane_index();
      clocks[at] = cluster < clusters ? cluster : NEVER;
    }
    costed = -1;
  }

  /* The first job from `job` on that goes to `cluster`, or a number past the last job. */
  DEVICE int64_t next_job(GroupWalk &walk, int64_t job, uint32_t cluster) {
    for (int lane; (lane = walk.seek(job)) >= 0;) {
      if (costed != walk.cursor.group) {
        const float cycles = covey_group_job_cycles(&walk.launch.product, walk.own.group);
        cost = static_cast<uint32_t>(min(cycles / 64, 0x1p22F)) << CLUSTER_BITS;
        costed = walk.cursor.group;
      }
      const uint32_t each = from_lane(cost, lane);
      const auto left = static_cast<uint32_t>(from_lane(walk.own.end, lane) - job);
      for (uint32_t at = 0; at < left; ++at) {
        const uint32_t first =
            __reduce_min_sync(ALL_LANES, min(min(clocks[0], clocks[1]), clocks[2]));
#pragma unroll
        for (uint32_t &clock : clocks) clock += clock == first ? each : 0;
        if ((first & CLUSTER_MASK) != cluster) continue;
#pragma unroll
        for (uint32_t &clock : clocks) clock -= clock == NEVER ? 0 : first - cluster;
        return job + at;
      }
      job += left;
    }
    return job;
  }
};
