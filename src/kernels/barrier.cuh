/* Barriers in shared memory, and rings of stages that they guard. Hopper only. */
#pragma once

#include <cuda/ptx>

#include "kernels/ptx.cuh"

namespace ptx = cuda::ptx;

/* Counts the stages, over all tiles. */
template <int STAGES>
struct Ring {
  uint32_t count = 0;
  DEVICE uint32_t stage() const { return count % STAGES; }
  DEVICE uint32_t phase() const { return count / STAGES % 2; }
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

/* One arrival for the warp. */
DEVICE void release(uint64_t *barrier) {
  if (threadIdx.x % 32 == 0) ptx::mbarrier_arrive(barrier);
}
