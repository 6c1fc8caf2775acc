/* What a kernel does about bad arguments that only it can see: it tells the host, and writes NaN
 * where the results would have gone. */
#pragma once

#include "core/fault.h"
#include "kernels/common/offsets.cuh"

/* An earlier report stays, since later faults often follow from it. Host memory takes no atomics,
 * so of reports that race, any one stays. */
DEVICE void report_fault(uint64_t *error_flag, uint64_t report) {
  volatile uint64_t *flag = error_flag;
  if (flag && *flag == 0) *flag = report;
}

/* Makes the report of the first lane that has one, and returns whether any has. */
DEVICE bool report_first_lane(uint64_t *error_flag, uint64_t report) {
  const uint32_t lanes = __ballot_sync(ALL_LANES, report != 0);
  if (lane_index() == __ffs(static_cast<int>(lanes)) - 1) report_fault(error_flag, report);
  return lanes != 0;
}

/* One of the grid's warps, which share out the rows of the arrays that they fill. */
struct NanFiller {
  struct Side {
    int64_t length, bytes; /* The second is its stride. */
  };
  uint32_t warp, warps;

  /* All-ones bits are a NaN in every dtype. It divides nothing, because a division calls a
   * function, and a call keeps a kernel's products from overlapping. */
  DEVICE void fill(void *data, int element_bytes, Side matrices, Side rows, Side cols) const {
    if (!data) return;
    int64_t row = warp;
#pragma unroll 1
    for (int64_t matrix = 0; matrix < matrices.length; ++matrix, row -= rows.length) {
#pragma unroll 1
      for (; row < rows.length; row += warps) {
        char *start = static_cast<char *>(data) + matrix * matrices.bytes + row * rows.bytes;
#pragma unroll 1
        for (int64_t col = lane_index(); col < cols.length; col += 32) {
          auto *element = reinterpret_cast<uint16_t *>(start + col * cols.bytes);
#pragma unroll 1
          for (int part = 0; part < element_bytes / 2; ++part) element[part] = UINT16_MAX;
        }
      }
    }
  }
};

/* Whether a call's offsets are all good. If not, its outputs become NaN and block 0 reports.
 *
 * THREADS threads of every block call this, and `in_any` is their barrier, which says whether any
 * passed it true, by a vote that the compiler knows to be the same in all lanes. A `Check` has
 * count(); report_at(index), which is 0 for a good one; error_flag(); and spoil_outputs(filler).
 *
 * Warps stay whole unless it returns false, and then they should exit: after a loop in which lanes
 * part, the compiler keeps less in a warp's uniform registers, and the main loops spill. */
template <int THREADS, class Check, class InAny>
DEVICE bool passes_check(const Check &check, uint32_t thread, InAny in_any) {
  bool has_fault = false;
#pragma unroll 1
  for (int64_t first = 0; first < check.count(); first += THREADS)
    has_fault |= check.report_at(min(first + thread, check.count() - 1)) != 0;
  if (__builtin_expect(!in_any(has_fault), true)) return true;

  if (blockIdx.x == 0 && thread < 32) {
#pragma unroll 1
    for (int64_t first = 0; first < check.count(); first += 32) {
      const int64_t index = min(first + thread, check.count() - 1);
      if (report_first_lane(check.error_flag(), check.report_at(index))) break;
    }
  }
  constexpr uint32_t WARPS = THREADS / 32;
  check.spoil_outputs(NanFiller{blockIdx.x * WARPS + thread / 32, gridDim.x * WARPS});
  return false;
}

/* For a whole block. */
template <int THREADS, class Check>
DEVICE bool block_passes_check(const Check &check) {
  return passes_check<THREADS>(
      check, thread_index(), [](bool own) { return __any_sync(ALL_LANES, __syncthreads_or(own)); });
}

/* In the sm90 kernels the consumer warps check while the scheduler warp finds the first tile, so
 * the check takes no time. They meet once, before that tile is posted, and all learn the verdict.
 */
struct CheckMeeting {
  static constexpr int CONSUMERS = 256, BARRIER = 3; /* Lower ones are the warpgroups'. */

  template <class Check>
  static DEVICE bool as_consumer(const Check &check, uint32_t thread) {
    return passes_check<CONSUMERS>(check, thread, [](bool own) { return in_any(own); });
  }

  static DEVICE bool as_scheduler() { return !in_any(false); }

private:
  /* Not the aligned form, bar.red: the two sides reach it by different instructions. */
  static DEVICE bool in_any(bool own) {
    int any;
    asm volatile("{ .reg .pred own, any; setp.ne.b32 own, %1, 0;"
                 "barrier.red.or.pred any, %2, %3, own; selp.b32 %0, 1, 0, any; }"
                 : "=r"(any)
                 : "r"(static_cast<int>(own)), "n"(BARRIER), "n"(CONSUMERS + 32)
                 : "memory");
    return __any_sync(ALL_LANES, any);
  }
};
