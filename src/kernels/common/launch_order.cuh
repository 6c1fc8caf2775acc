/* How the launches of one call overlap. `follows` is true of all but the first. */
#pragma once

#include "kernels/common/ptx.cuh"

/* A call's first kernel waits for the stream, and only then lets the next start. So the call's
 * later kernels, whose problems are independent of it, need not wait. */
DEVICE void begin_launch(bool follows) {
  if (follows) {
    drop_cached_data();
  } else {
    wait_for_previous_kernel();
  }
  let_next_kernel_start();
}

/* Whatever comes after the call waits for its last kernel alone, which therefore must not end
 * before the earlier ones. One block is enough to hold it; more would take up multiprocessors. */
DEVICE void end_launch(bool follows) {
  if (follows && blockIdx.x == gridDim.x - 1) wait_for_previous_kernel();
}
