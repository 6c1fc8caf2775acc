/* How a warp finds a ragged product's jobs. They are numbered through all groups, and a lane looks
 * at one group of a window of 32, which only moves forward. */
#pragma once

#include "gemm/ragged_schedule.h"
#include "kernels/common/offsets.cuh"

/* Where a window starts. */
struct GroupCursor {
  int64_t group, reached, job;
};

/* A group, and the number of its first job. */
struct GroupJobs {
  covey_group group;
  int64_t first;
};

template <bool IS_LONG>
struct RaggedTileScheduler {
  const covey_ragged_launch &launch;
  GroupCursor cursor;
  GroupJobs own;   /* This lane's. */
  int64_t own_end; /* The number after its last job's. */

  DEVICE uint32_t jobs_of(covey_group group) const {
    return IS_LONG ? covey_group_jobs(&launch.product, group)
                   : covey_unsplit_jobs(&launch.product, group);
  }

  DEVICE void read_window() {
    const covey_ragged &r = launch.product;
    if (r.cut == COVEY_CUT_NONE) return;
    own.group = clamp_groups(given_end(r.offsets, cursor.group + lane_index()), r.offsets.limit,
                             cursor.group, cursor.reached);
    const int64_t jobs = own.group.index < covey_group_count(&r) ? jobs_of(own.group) : 0;
    own_end = cursor.job + running_sum(jobs);
    own.first = own_end - jobs;
  }

  /* Moves the cursor past the windows that end before `job`. */
  DEVICE void jump(int64_t job) {
    const covey_ragged &r = launch.product;
    const int64_t *first_jobs = in_global_memory(launch.window_jobs);
    const int64_t window = last_not_above(job, cursor.group >> 5, covey_window_count(&r),
                                          [&](int64_t at) { return first_jobs[at]; });
    const int64_t reached =
        covey_index_at(in_global_memory(r.offsets.ends), r.offsets.type, 32 * window - 1);
    cursor = {32 * window, min(max(reached, cursor.reached), r.offsets.limit), first_jobs[window]};
  }

  /* Moves the window on to `job`, and returns its group's lane; or -1 past the last job. */
  DEVICE int seek(int64_t job) {
    for (;;) {
      const uint32_t lanes = __ballot_sync(ALL_LANES, job < own_end);
      if (lanes) return __ffs(static_cast<int>(lanes)) - 1;
      if (cursor.group + 32 >= covey_group_count(&launch.product)) return -1;
      cursor = {cursor.group + 32, from_lane(own.group.end, 31), from_lane(own_end, 31)};
      if (IS_LONG && launch.window_jobs) jump(job);
      read_window();
    }
  }

  /* The widest sm90 tile of the window's jobs from `first` up to `end`. */
  DEVICE int widest_tile(int64_t first, int64_t end) const {
    const bool has_any = max(own.first, first) < min(own_end, end);
    return __reduce_max_sync(
        ALL_LANES, has_any ? covey_sm90_group_extent(&launch.product, own.group, 0, 0).cols : 0);
  }

  DEVICE bool find(int64_t job, GroupJobs &found) {
    const covey_ragged &r = launch.product;
    if (r.cut == COVEY_CUT_NONE) {
      const int64_t each = jobs_of({0, 0, 0});
      if (job >= each * r.offsets.count) return false;
      const int64_t index = job / each;
      found = {{index, 0, 0}, index * each};
      return true;
    }
    const int lane = seek(job);
    if (lane < 0) return false;
    found = {
        {cursor.group + lane, from_lane(own.group.start, lane), from_lane(own.group.end, lane)},
        from_lane(own.first, lane)};
    return true;
  }
};
