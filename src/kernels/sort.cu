/* Sorts an expert layer's choices by expert: a counting sort, which is stable because each warp
 * takes a span of neighbouring choices in order. With several chunks, a first launch only counts.
 */
#include "kernels/faults.cuh"
#include "kernels/launch_order.cuh"
#include "schedule/layer.h"

namespace {

constexpr int WARPS = COVEY_SORT_THREADS / 32;
constexpr int BUCKETS = COVEY_SORT_BUCKETS, COUNTS = COVEY_SORT_COUNTS;
/* Two stand-ins for a bucket outside the block's range, and the place that marks bad choices. */
constexpr int EARLIER = BUCKETS, LATER = COUNTS, BAD = BUCKETS + 1;

struct Shared {
  /* Each warp's count of a bucket; then where that warp's next row of it lies, from `starts`. */
  int of_warp[WARPS][COUNTS];
  int starts[BUCKETS];
  int warp_sums[BUCKETS / 32], earlier, bad;
};

struct Span {
  const covey_sort_launch &launch;
  int chunk, first_bucket;
  int first, end; /* This warp's choices. */

  /* A whole warp calls these, for 32 choices from `at`. */
  DEVICE int64_t expert(int at) const {
    const covey_choices &choices = launch.route.choices;
    const uint32_t choice = at + lane_index(), top_k = choices.top_k;
    return choice < end ? covey_chosen(&choices, choice / top_k, choice % top_k) : 0;
  }

  DEVICE int bucket(int at, int64_t expert) const {
    const int bucket = static_cast<int>(min(static_cast<uint64_t>(expert),
                                            static_cast<uint64_t>(launch.route.choices.experts))) -
                       first_bucket;
    if (at + lane_index() >= end || bucket >= BUCKETS) return LATER;
    return bucket < 0 ? EARLIER : bucket;
  }

  /* Each choice is read by a block for each range of buckets, in each launch. The first reports. */
  DEVICE void report(int at, bool is_bad) const {
    if (first_bucket > 0 || (launch.counts && !launch.only_counts)) return;
    const int fault = launch.use == COVEY_ROUTE_FOR_CALLER ? COVEY_FAULT_ROUTE : COVEY_FAULT_CHOICE;
    report_first_lane(launch.error_flag, is_bad ? covey_fault_report(at + lane_index(), fault) : 0);
  }
};

DEVICE Span span_of(const covey_sort_launch &launch) {
  const int block = static_cast<int>(blockIdx.x), chunk = block % launch.chunks;
  const int length = launch.chunk_length / WARPS;
  const int first = chunk * launch.chunk_length + warp_index() * length;
  const auto count = static_cast<int>(covey_choice_count(&launch.route.choices));
  return {launch, chunk, block / launch.chunks * BUCKETS, first, min(first + length, count)};
}

/* Returns the block's count of this thread's bucket. */
DEVICE int count_buckets(const Span &span, Shared &shared) {
  int *own = shared.of_warp[warp_index()];
  for (int at = span.first; at < span.end; at += 32) {
    const int64_t expert = span.expert(at);
    const int bucket = span.bucket(at, expert);
    if (bucket != LATER) atomicAdd(&own[bucket], 1);
    const bool is_bad = covey_is_bad_choice(&span.launch.route.choices, expert);
    if (__any_sync(ALL_LANES, is_bad)) {
      if (lane_index() == 0) own[BAD] = 1;
      span.report(at, is_bad);
    }
  }
  __syncthreads();
  int sum = 0;
  for (int warp = 0; warp < WARPS && threadIdx.x < COUNTS; ++warp) {
    const int count = shared.of_warp[warp][threadIdx.x];
    shared.of_warp[warp][threadIdx.x] = sum;
    sum += count;
  }
  return sum;
}

DEVICE void find_starts(const Span &span, int own_count, Shared &shared) {
  const covey_sort_launch &launch = span.launch;
  const int bucket = static_cast<int>(threadIdx.x);
  int all = launch.counts ? 0 : own_count, before = 0;
  if (launch.counts && bucket < COUNTS) {
    const int32_t *counts = launch.counts + size_t{blockIdx.x - span.chunk} * COUNTS + bucket;
#pragma unroll 16
    for (int chunk = 0; chunk < launch.chunks; ++chunk) {
      const int count = counts[ptrdiff_t{chunk} * COUNTS];
      all += count;
      before += chunk < span.chunk ? count : 0;
    }
  }
  int end = running_sum(all);
  if (bucket < BUCKETS && lane_index() == 31) shared.warp_sums[bucket / 32] = end;
  if (bucket == EARLIER) shared.earlier = all;
  if (bucket == BAD) shared.bad = all;
  __syncthreads();
  if (bucket >= BUCKETS) return;
  end += shared.earlier;
  for (int warp = 0; warp < bucket / 32; ++warp) end += shared.warp_sums[warp];
  shared.starts[bucket] = end - all + before;
  const int expert = span.first_bucket + bucket;
  if (shared.bad && launch.use != COVEY_ROUTE_FOR_FORWARD) end = COVEY_SPOILED_OFFSET;
  if (span.chunk == 0 && expert < launch.route.choices.experts) launch.route.offsets[expert] = end;
}

DEVICE void place(const Span &span, Shared &shared) {
  int *own = shared.of_warp[warp_index()];
  for (int at = span.first; at < span.end; at += 32) {
    const int bucket = span.bucket(at, span.expert(at)), choice = at + lane_index();
    const uint32_t peers = __match_any_sync(ALL_LANES, bucket);
    const int rank = __popc(peers & ((1U << lane_index()) - 1));
    if (bucket < BUCKETS) {
      const int row = shared.starts[bucket] + own[bucket] + rank;
      span.launch.route.order[row] = choice;
      span.launch.route.rows[choice] = row;
    }
    __syncwarp(); /* All peers have read the count before one moves it on. */
    if (bucket < BUCKETS && rank == 0) own[bucket] += __popc(peers);
    __syncwarp();
  }
}

} // namespace

extern "C" __global__ void __launch_bounds__(COVEY_SORT_THREADS)
    covey_sort_choices(const __grid_constant__ covey_sort_launch launch) {
  __shared__ Shared shared;
  for (int bucket = lane_index(); bucket < COUNTS; bucket += 32)
    shared.of_warp[threadIdx.x / 32][bucket] = 0;
  __syncwarp();
  const Span span = span_of(launch);
  begin_launch(false);

  const int count = count_buckets(span, shared);
  if (launch.only_counts) {
    if (threadIdx.x < COUNTS) launch.counts[blockIdx.x * COUNTS + threadIdx.x] = count;
    return;
  }
  find_starts(span, count, shared);
  __syncthreads();
  place(span, shared);
}
