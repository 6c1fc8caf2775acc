/* Sorts moe's choices by expert: a counting sort, which is stable because each warp
 * takes a span of neighbouring choices in order. With several chunks, a first launch only counts.
 *
 * Very many experts take two such sorts, by the low and then the high digit of their number. */
#include "kernels/common/faults.cuh"
#include "kernels/common/launch_order.cuh"
#include "moe/schedule.h"

namespace {

constexpr int WARPS = COVEY_SORT_THREADS / 32;
constexpr int BUCKETS = COVEY_SORT_BUCKETS, COUNTS = COVEY_SORT_COUNTS;
/* Two stand-ins for a bucket outside the block's range, and the place that marks bad choices. */
constexpr int EARLIER = BUCKETS, LATER = COUNTS, BAD = BUCKETS + 1;
constexpr int DIGIT_BASE = 256;
static_assert(BUCKETS % 32 == 0 && DIGIT_BASE <= BUCKETS &&
              COVEY_MAX_EXPERTS / DIGIT_BASE < BUCKETS);
static_assert(COVEY_MOST_SORT_BLOCKS <= COVEY_SORT_THREADS);

struct Shared {
  /* Each warp's count of a bucket; then where that warp's next row of it lies, from `starts`. */
  int of_warp[WARPS][COUNTS];
  int starts[BUCKETS];
  int warp_sums[BUCKETS / 32], earlier, bad;
};

DEVICE int64_t expert_of(const covey_choices &choices, uint32_t choice) {
  const uint32_t top_k = choices.top_k;
  return covey_chosen(&choices, choice / top_k, choice % top_k);
}

/* Skipped and bad choices come after the last expert's. */
DEVICE int key_of(const covey_choices &choices, int64_t expert) {
  return static_cast<int>(
      min(static_cast<uint64_t>(expert), static_cast<uint64_t>(choices.experts)));
}

template <covey_sort_pass PASS>
struct Span {
  const covey_sort_launch &launch;
  int chunk, first_bucket;
  int first, end; /* This warp's choices. */

  /* A whole warp calls these, for 32 choices from `at`. */
  DEVICE int choice(int at) const {
    const int own = at + lane_index();
    return PASS == COVEY_SORT_BY_HIGH_DIGIT && own < end ? launch.route.rows[own] : own;
  }

  DEVICE int64_t expert(int at, int choice) const {
    return at + lane_index() < end ? expert_of(launch.route.choices, choice) : 0;
  }

  DEVICE int bucket(int at, int64_t expert) const {
    const int key = key_of(launch.route.choices, expert);
    const int digit = PASS == COVEY_SORT_BY_LOW_DIGIT ? key % DIGIT_BASE : key / DIGIT_BASE;
    const int bucket = PASS == COVEY_SORT_BY_EXPERT ? key - first_bucket : digit;
    if (at + lane_index() >= end || bucket >= BUCKETS) return LATER;
    return bucket < 0 ? EARLIER : bucket;
  }

  /* Each choice is read by a block for each range of buckets, in each launch. The first reports. */
  DEVICE void report(int at, bool is_bad) const {
    if (PASS == COVEY_SORT_BY_HIGH_DIGIT || first_bucket > 0 ||
        (launch.counts && !launch.only_counts))
      return;
    const int fault = launch.use == COVEY_ROUTE_FOR_CALLER ? COVEY_FAULT_ROUTE : COVEY_FAULT_CHOICE;
    report_first_lane(launch.error_flag, is_bad ? covey_fault_report(at + lane_index(), fault) : 0);
  }
};

template <covey_sort_pass PASS>
DEVICE Span<PASS> span_of(const covey_sort_launch &launch) {
  const int block = static_cast<int>(blockIdx.x), chunk = block % launch.chunks;
  const int length = launch.chunk_length / WARPS;
  const int first = chunk * launch.chunk_length + warp_index() * length;
  const auto count = static_cast<int>(covey_choice_count(&launch.route.choices));
  return {launch, chunk, block / launch.chunks * BUCKETS, first, min(first + length, count)};
}

/* Returns the block's count of this thread's bucket. */
template <covey_sort_pass PASS>
DEVICE int count_buckets(const Span<PASS> &span, Shared &shared) {
  int *own = shared.of_warp[warp_index()];
  for (int at = span.first; at < span.end; at += 32) {
    const int64_t expert = span.expert(at, span.choice(at));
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

template <covey_sort_pass PASS>
DEVICE void find_starts(const Span<PASS> &span, int own_count, Shared &shared) {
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
  if (PASS != COVEY_SORT_BY_EXPERT) return;
  const int expert = span.first_bucket + bucket;
  if (shared.bad && launch.use != COVEY_ROUTE_FOR_FORWARD) end = COVEY_SPOILED_OFFSET;
  if (span.chunk == 0 && expert < launch.route.choices.experts) launch.route.offsets[expert] = end;
}

template <covey_sort_pass PASS>
DEVICE void place(const Span<PASS> &span, Shared &shared) {
  int *own = shared.of_warp[warp_index()];
  for (int at = span.first; at < span.end; at += 32) {
    const int choice = span.choice(at), bucket = span.bucket(at, span.expert(at, choice));
    const uint32_t peers = __match_any_sync(ALL_LANES, bucket);
    const int rank = __popc(peers & ((1U << lane_index()) - 1));
    if (bucket < BUCKETS) {
      const int row = shared.starts[bucket] + own[bucket] + rank;
      const covey_route_problem &route = span.launch.route;
      (PASS == COVEY_SORT_BY_LOW_DIGIT ? route.rows : route.order)[row] = choice;
      if (PASS == COVEY_SORT_BY_EXPERT) route.rows[choice] = row;
    }
    __syncwarp(); /* All peers have read the count before one moves it on. */
    if (bucket < BUCKETS && rank == 0) own[bucket] += __popc(peers);
    __syncwarp();
  }
}

template <covey_sort_pass PASS>
DEVICE void sort(const covey_sort_launch &launch, Shared &shared) {
  for (int bucket = lane_index(); bucket < COUNTS; bucket += 32)
    shared.of_warp[threadIdx.x / 32][bucket] = 0;
  __syncwarp();
  const Span<PASS> span = span_of<PASS>(launch);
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

/* Where an expert's rows end in the sorted order. */
DEVICE int end_of_expert(const covey_route_problem &route, int expert) {
  int low = 0, high = static_cast<int>(covey_choice_count(&route.choices));
  while (low < high) {
    const int middle = (low + high) / 2;
    if (key_of(route.choices, expert_of(route.choices, route.order[middle])) <= expert) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

DEVICE void finish(const covey_sort_launch &launch) {
  const covey_route_problem &route = launch.route;
  const int chunk = static_cast<int>(threadIdx.x);
  const int thread = static_cast<int>(blockIdx.x) * COVEY_SORT_THREADS + chunk;
  const int threads = launch.blocks * COVEY_SORT_THREADS;
  begin_launch(false);
  const bool has_bad =
      __syncthreads_or(chunk < launch.chunks && launch.counts[chunk * COUNTS + BAD]);
  const bool spoils = has_bad && launch.use != COVEY_ROUTE_FOR_FORWARD;
  for (int expert = thread; expert < route.choices.experts; expert += threads)
    route.offsets[expert] = spoils ? COVEY_SPOILED_OFFSET : end_of_expert(route, expert);
  const auto count = static_cast<int>(covey_choice_count(&route.choices));
  for (int row = thread; row < count; row += threads) route.rows[route.order[row]] = row;
}

} // namespace

extern "C" __global__ void __launch_bounds__(COVEY_SORT_THREADS, 2)
    covey_sort_choices(const __grid_constant__ covey_sort_launch launch) {
  __shared__ Shared shared;
  switch (launch.pass) {
  case COVEY_SORT_BY_EXPERT: sort<COVEY_SORT_BY_EXPERT>(launch, shared); break;
  case COVEY_SORT_BY_LOW_DIGIT: sort<COVEY_SORT_BY_LOW_DIGIT>(launch, shared); break;
  case COVEY_SORT_BY_HIGH_DIGIT: sort<COVEY_SORT_BY_HIGH_DIGIT>(launch, shared); break;
  case COVEY_SORT_FINISH: finish(launch); break;
  }
}
