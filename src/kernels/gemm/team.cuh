/* The threads of the general kernel that work on one tile: a block, or one warp. */
#pragma once

#include "gemm/shape.h"
#include "kernels/common/ptx.cuh"

template <covey_shape SHAPE, bool LONG>
struct Team {
  static constexpr bool IS_LONG = LONG; /* Its kernel is of a long kind. */
  static constexpr bool IS_WARP = SHAPE == COVEY_GENERIC_32X32;
  static constexpr bool IS_STRIDED = SHAPE == COVEY_GENERIC_STRIDED;
  static constexpr int THREADS = IS_WARP ? 32 : COVEY_GENERIC_THREADS;
  static constexpr int ROWS = covey_shape_rows(SHAPE), COLS = covey_shape_cols(SHAPE);
  static constexpr int SHARED_BYTES =
      COVEY_GENERIC_SHARED_BYTES / (COVEY_GENERIC_THREADS / THREADS);
  /* Long lines load best; short ones leave a warp room for more than one stage. */
  static constexpr int LINE_BYTES = IS_WARP ? 64 : 128;

  static DEVICE uint32_t thread() { return thread_index() % THREADS; }

  static DEVICE void sync() {
    if constexpr (IS_WARP) {
      __syncwarp();
    } else {
      __syncthreads();
    }
  }
};
