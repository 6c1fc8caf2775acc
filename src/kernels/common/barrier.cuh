/* Barriers in shared memory, and rings of stages that they guard. It needs sm90. */
#pragma once

#include <cuda/ptx>

#include "kernels/common/ptx.cuh"

namespace ptx = cuda::ptx;

/* A place in a ring of stages. */
template <int STAGES>
struct Ring {
  static constexpr bool WRAPS_FREELY = (STAGES & (STAGES - 1)) == 0;
  uint32_t count =
      0; /* Of stages so far; or, where dividing would cost, the stage and 2^31 a lap. */

  DEVICE uint32_t stage() const { return WRAPS_FREELY ? count % STAGES : count % 256; }
  DEVICE uint32_t phase() const { return WRAPS_FREELY ? count / STAGES % 2 : count >> 31; }

  /* Moves on, and returns the place before. */
  DEVICE Ring take() {
    const Ring before = *this;
    count += WRAPS_FREELY || stage() < STAGES - 1 ? 1 : (1U << 31) - (STAGES - 1);
    return before;
  }
};

/* A fresh barrier counts as having completed phase 1, so a first wait for free space passes. */
DEVICE void wait(uint64_t *barrier, uint32_t phase) {
  while (!ptx::mbarrier_try_wait_parity(barrier, phase)) {
  }
}

/* Arrives, and keeps the phase open until TMA has brought `bytes`. */
DEVICE void expect_bytes(uint64_t *barrier, uint32_t bytes) {
  ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, barrier,
                                 bytes);
}

/* A warp's first lane arrives for all of its lanes, which racecheck cannot follow. A build for that
 * tool has them all arrive. */
#ifdef COVEY_ALL_LANES_ARRIVE
constexpr int WARP_ARRIVALS = 32;
#else
constexpr int WARP_ARRIVALS = 1;
#endif

DEVICE void release(uint64_t *barrier) {
  if (WARP_ARRIVALS == 32 || threadIdx.x % 32 == 0) ptx::mbarrier_arrive(barrier);
}
