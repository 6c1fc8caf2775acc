/* The check of a ragged product's offsets, as faults.cuh takes it. */
#pragma once

#include "gemm/ragged_schedule.h"
#include "kernels/common/faults.cuh"

template <bool IS_LONG>
struct RaggedCheck {
  const covey_ragged_launch &launch;

  /* Good offsets need no second look. */
  DEVICE int64_t count() const {
    const bool have_passed =
        IS_LONG && launch.window_jobs &&
        !in_global_memory(launch.window_jobs)[covey_window_count(&launch.product)];
    return have_passed ? 0 : launch.product.offsets.count;
  }

  DEVICE uint64_t *error_flag() const { return launch.error_flag; }

  DEVICE uint64_t report_at(int64_t index) const {
    return covey_is_bad_offset(&launch.product.offsets, index)
               ? covey_fault_report(index, COVEY_FAULT_OFFSET)
               : 0;
  }

  /* An output that accumulates keeps what earlier calls added to it. */
  DEVICE void spoil_outputs(NanFiller filler) const {
    const covey_ragged &r = launch.product;
    const covey_output &d = r.whole.d;
    if (r.whole.addends.c.data == d.data) return;
    const int size = covey_dtype_size(r.out_dtype);
    filler.fill(d.data, size, {covey_cuts_output(r.cut) ? 1 : r.offsets.count, r.strides.d},
                {r.whole.m, size * d.row_stride}, {r.whole.n, size * d.col_stride});
  }
};
