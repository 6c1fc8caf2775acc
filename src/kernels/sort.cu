/* Sorts an expert layer's choices by expert: a counting sort, which is stable because each warp
 * takes a span of neighbouring choices in order. With several chunks, a first launch only counts.
 */
#include "kernels/launch_order.cuh"
#include "kernels/offsets.cuh"
#include "schedule/layer.h"

namespace {

constexpr int WARPS = COVEY_SORT_THREADS / 32;
constexpr int BUCKETS = COVEY_SORT_BUCKETS;
/* Stand-ins for a bucket outside the block's range. */
constexpr int EARLIER = BUCKETS, LATER = BUCKETS + 1;

struct Shared {
  /* Each warp's count of a bucket; then where that warp's next row of it lies, from `starts`. */
  int of_warp[WARPS][BUCKETS + 1];
  int starts[BUCKETS];
  int warp_sums[BUCKETS / 32], earlier;
};

struct Span {
  const covey_sort_launch &launch;
  int chunk, first_bucket;
  int first, end; /* This warp's choices. */

  /* A whole warp calls this, for 32 choices from `at`. */
  DEVICE int bucket(int at, uint64_t *error_flag) const {
    const covey_choices &choices = launch.route.choices;
    const uint32_t choice = at + lane_index(), top_k = choices.top_k;
    const bool exists = choice < end;
    const int64_t expert = exists ? covey_chosen(&choices, choice / top_k, choice % top_k) : 0;
    report_first(expert < 0, error_flag, at, COVEY_FAULT_CHOICE);
    const int bucket = static_cast<int>(min(static_cast<uint64_t>(expert),
                                            static_cast<uint64_t>(choices.experts))) -
                       first_bucket;
    if (!exists || bucket >= BUCKETS) return LATER;
    return bucket < 0 ? EARLIER : bucket;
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
    const int bucket = span.bucket(at, span.launch.error_flag);
    if (bucket != LATER) atomicAdd(&own[bucket], 1);
  }
  __syncthreads();
  int sum = 0;
  for (int warp = 0; warp < WARPS && threadIdx.x <= EARLIER; ++warp) {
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
  if (launch.counts && bucket <= EARLIER) {
    const int32_t *counts =
        launch.counts + size_t{blockIdx.x - span.chunk} * (BUCKETS + 1) + bucket;
#pragma unroll 16
    for (int chunk = 0; chunk < launch.chunks; ++chunk) {
      const int count = counts[ptrdiff_t{chunk} * (BUCKETS + 1)];
      all += count;
      before += chunk < span.chunk ? count : 0;
    }
  }
  int end = running_sum(all);
  if (bucket < BUCKETS && lane_index() == 31) shared.warp_sums[bucket / 32] = end;
  if (bucket == EARLIER) shared.earlier = all;
  __syncthreads();
  if (bucket >= BUCKETS) return;
  end += shared.earlier;
  for (int warp = 0; warp < bucket / 32; ++warp) end += shared.warp_sums[warp];
  shared.starts[bucket] = end - all + before;
  const int expert = span.first_bucket + bucket;
  if (span.chunk == 0 && expert < launch.route.choices.experts) launch.route.offsets[expert] = end;
}

DEVICE void place(const Span &span, Shared &shared) {
  int *own = shared.of_warp[warp_index()];
  for (int at = span.first; at < span.end; at += 32) {
    const int bucket = span.bucket(at, nullptr), choice = at + lane_index();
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
  for (int bucket = lane_index(); bucket <= EARLIER; bucket += 32)
    shared.of_warp[threadIdx.x / 32][bucket] = 0;
  __syncwarp();
  const Span span = span_of(launch);
  begin_launch(false);

  const int count = count_buckets(span, shared);
  if (launch.only_counts) {
    if (threadIdx.x <= EARLIER) launch.counts[blockIdx.x * (BUCKETS + 1) + threadIdx.x] = count;
    return;
  }
  find_starts(span, count, shared);
  __syncthreads();
  place(span, shared);
}
