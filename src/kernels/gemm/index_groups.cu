/* Comes before a ragged product with very many groups. One block checks the offsets and numbers
 * each window's first job, so that the product's workers need not each pass over all groups. */
#include <cub/block/block_scan.cuh>

#include "gemm/ragged_schedule.h"
#include "kernels/common/launch_order.cuh"
#include "kernels/common/offsets.cuh"

namespace {

/* Of the group that this lane has in a window. Bad offsets are only kept from doing harm. */
DEVICE int64_t jobs_in(const covey_ragged &r, int64_t window, bool &has_fault) {
  const covey_offsets &offsets = r.offsets;
  const int64_t index = 32 * window + lane_index();
  const int64_t start = index == 0 ? 0 : given_end(offsets, index - 1);
  const int64_t end = given_end(offsets, index);
  const bool is_bad = start < 0 || end < start || end > offsets.limit;
  has_fault |= is_bad;
  return is_bad || index >= covey_group_count(&r) ? 0 : covey_group_jobs(&r, {index, start, end});
}

} // namespace

extern "C" __global__ void __launch_bounds__(COVEY_INDEX_THREADS, 1)
    covey_index_groups(const __grid_constant__ covey_ragged_launch launch) {
  using Scan = cub::BlockScan<int64_t, COVEY_INDEX_THREADS, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage scan;
  const covey_ragged &r = launch.product;
  const int64_t windows = covey_window_count(&r);
  begin_launch(false);

  bool has_fault = false;
  int64_t earlier = 0;
  for (int64_t first = 0; first < windows; first += COVEY_INDEX_THREADS) {
    /* A warp takes 32 windows in turn, and each lane keeps one's total. */
    int64_t own = 0;
#pragma unroll 4
    for (int lane = 0; lane < 32; ++lane) {
      const int64_t jobs = jobs_in(r, first + threadIdx.x / 32 * 32 + lane, has_fault);
      const int64_t total = from_lane(running_sum(jobs), 31);
      if (lane == lane_index()) own = total;
    }
    int64_t before = 0, all = 0;
    Scan(scan).ExclusiveSum(own, before, all);
    if (first + threadIdx.x < windows) launch.window_jobs[first + threadIdx.x] = earlier + before;
    earlier += all;
    __syncthreads(); /* The next scan reuses the memory. */
  }
  has_fault = __syncthreads_or(has_fault);
  if (threadIdx.x == 0) launch.window_jobs[windows] = has_fault;
}
