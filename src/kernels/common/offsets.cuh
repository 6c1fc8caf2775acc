/* How a warp reads offsets, 32 groups at a time. */
#pragma once

#include "core/offsets.h"
#include "kernels/common/ptx.cuh"

constexpr uint32_t ALL_LANES = ~0U;

template <class T>
DEVICE T from_lane(T value, int lane) {
  return __shfl_sync(ALL_LANES, value, lane);
}

/* Over this lane and those before it. */
template <class T>
DEVICE T running_sum(T value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const T before = __shfl_up_sync(ALL_LANES, value, distance);
    if (lane_index() >= distance) value += before;
  }
  return value;
}

/* The last index from `first` up to `end` whose value is not above `bound`, where values rise and
 * the first counts as low. The whole warp searches, 32 ways at a time. */
template <class ValueAt>
DEVICE int64_t last_not_above(int64_t bound, int64_t first, int64_t end, ValueAt value_at) {
#pragma unroll 1
  while (end - first > 1) {
    const int64_t apart = static_cast<int64_t>(static_cast<uint64_t>(end - first + 31) / 32);
    const int64_t own = first + apart * lane_index();
    const bool is_low = lane_index() == 0 || (own < end && value_at(own) <= bound);
    first += apart * (31 - __clz(static_cast<int>(__ballot_sync(ALL_LANES, is_low))));
    end = min(end, first + apart);
  }
  return first;
}

/* L2 is coherent, so this may come before the previous kernel has finished. */
DEVICE void prefetch_offsets(const covey_offsets &offsets, int64_t index) {
  if (!offsets.ends || index >= offsets.count) return;
  prefetch_to_l2(static_cast<const char *>(offsets.ends) + index * covey_index_size(offsets.type));
}

/* Groups after the last end at the limit. */
DEVICE int64_t given_end(const covey_offsets &offsets, int64_t index) {
  prefetch_offsets(offsets, index + 128);
  return index < offsets.count ? covey_index_at(in_global_memory(offsets.ends), offsets.type, index)
                               : offsets.limit;
}

/* Lane l's group is `first` + l, where group `first` starts at `reached`. Ends are clamped to their
 * running maximum and the limit, so that no offset leads outside an array, whenever it changes. */
DEVICE covey_group clamp_groups(int64_t given, int64_t limit, int64_t first, int64_t reached) {
  int64_t end = min(max(given, reached), limit);
  if (__any_sync(ALL_LANES, __shfl_up_sync(ALL_LANES, end, 1) > end)) {
#pragma unroll 1
    for (int distance = 1; distance < 32; distance *= 2)
      end = max(end, __shfl_up_sync(ALL_LANES, end, distance));
  }
  const int64_t before = __shfl_up_sync(ALL_LANES, end, 1);
  return {first + lane_index(), lane_index() == 0 ? reached : before, end};
}
