/* The general kernel: Ampere and later, any strides and alignment.
 *
 * Each block takes one tile, or four small ones of a warp each. Tiles come longest first and
 * several blocks share a multiprocessor, so the hardware balances the load and hides one tile's
 * start behind another's work. A Loop supplies the loads and the arithmetic of one dtype and shape.
 */
#pragma once

#include "kernels/epilogue.cuh"
#include "kernels/list.h"
#include "kernels/table_source.cuh"

constexpr int GENERAL_THREADS = 32 * COVEY_GENERAL_WARPS;
constexpr int WARP_ROWS = 32;

/* The threads that work on a tile: a block of 2 by 2 warps, or one warp. */
template <covey_shape SHAPE>
struct Team {
  static constexpr bool IS_WARP = SHAPE == COVEY_GENERAL_32X32;
  static constexpr int THREADS = IS_WARP ? 32 : GENERAL_THREADS;
  static constexpr int ROWS = IS_WARP ? 32 : 64;
  static constexpr int WARP_COLS = SHAPE == COVEY_GENERAL_64X128 ? 64 : 32;
  static constexpr int COLS = IS_WARP ? WARP_COLS : 2 * WARP_COLS;
  static constexpr int SHARED_BYTES = COVEY_GENERAL_SHARED_BYTES / (GENERAL_THREADS / THREADS);

  static DEVICE int thread() { return static_cast<int>(threadIdx.x % THREADS); }

  static DEVICE void sync() {
    if constexpr (IS_WARP) {
      __syncwarp();
    } else {
      __syncthreads();
    }
  }
};

template <class Element, covey_shape SHAPE, template <class, class> class Loop, class Source,
          class Tile>
DEVICE void run_general_tile(const Source &source, const Tile &tile, int warp, char *shared) {
  using Threads = Team<SHAPE>;
  using TileLoop = Loop<Element, Threads>;
  constexpr int DEPTH = TileLoop::DEPTH, STAGE_BYTES = TileLoop::STAGE_BYTES;
  constexpr int STAGES = Threads::SHARED_BYTES / STAGE_BYTES;
  static_assert(STAGES >= 2 &&
                STAGING_BYTES<Element> * (Threads::THREADS / 32) <= Threads::SHARED_BYTES);

  char *stages = shared + (Threads::IS_WARP ? warp * Threads::SHARED_BYTES : 0);
  const int top = Threads::IS_WARP ? 0 : warp % 2 * WARP_ROWS;
  const int left = Threads::IS_WARP ? 0 : warp / 2 * Threads::WARP_COLS;
  const bool has_sums = top < tile.extent.rows && left < tile.extent.cols;
  const GeneralInput input = tile.general_input();
  TileLoop loop(input, tile.extent, top, left);
  Real<Element> sums[WARP_ROWS * Threads::WARP_COLS / 32] = {};
  source.begin();

  /* Loads run STAGES steps ahead, so the first rounds only load. A round commits a group even if it
   * loads nothing, so that the wait always counts back to the right one. */
  bool filled = false;
  int stage = 0;
#pragma unroll 1
  for (int64_t unloaded = input.k; unloaded + STAGES * DEPTH > 0; unloaded -= DEPTH) {
    char *current = stages + stage * STAGE_BYTES;
    const int ahead = static_cast<int>(covey_min(unloaded, DEPTH));
    if (filled) {
      wait_for_copies<STAGES - 1>();
      loop.settle(current);
      Threads::sync(); /* Every thread's loads have landed. */
      if (has_sums) loop.multiply(sums, current, min(ahead + STAGES * DEPTH, DEPTH));
      Threads::sync(); /* The next loads, or the epilogue, overwrite the stage. */
    }
    if (ahead > 0) loop.load(current, ahead);
    commit_copies();
    if (++stage == STAGES) {
      stage = 0;
      filled = true;
    }
  }

  if (!has_sums) return;
  char *staging = stages + (Threads::IS_WARP ? 0 : warp * STAGING_BYTES<Element>);
  Epilogue<Element, WARP_ROWS / BLOCK_ROWS, Threads::WARP_COLS, true>::run(tile.output(), sums,
                                                                           staging, top, left);
}

template <class Element, template <class, class> class Loop, class Source>
DEVICE void run_general(const Source &source) {
  extern __shared__ __align__(128) char general_shared[];
  const int warp = warp_index();
  const uint32_t job = source.general_job(warp);
  if (!source.has(job)) return;
  const auto tile = source.general_tile(job);
  if (tile.shape() == COVEY_GENERAL_32X32) {
    run_general_tile<Element, COVEY_GENERAL_32X32, Loop>(source, tile, warp, general_shared);
  } else if (tile.extent.cols <= 64) { /* The last tile of a row of wider ones too. */
    run_general_tile<Element, COVEY_GENERAL_64X64, Loop>(source, tile, warp, general_shared);
  } else if constexpr (sizeof(Element) == 2) {
    run_general_tile<Element, COVEY_GENERAL_64X128, Loop>(source, tile, warp, general_shared);
  }
  source.end();
}

/* Blocks on a multiprocessor, which caps their registers. Only Hopper has the shared memory for
 * four, and f64 sums need twice the registers. */
#if __CUDA_ARCH__ == 900
template <class Element>
constexpr int GENERAL_BLOCKS = sizeof(Element) == 8 ? 2 : COVEY_GENERAL_BLOCKS_PER_SM;
#else
template <class Element>
constexpr int GENERAL_BLOCKS = 2;
#endif

#define COVEY_DEFINE_GENERAL_KERNEL(Loop, family, element, size)                                   \
  extern "C" __global__ void __launch_bounds__(GENERAL_THREADS, GENERAL_BLOCKS<element>)           \
      covey_##family##_##element##_##size(                                                         \
          const __grid_constant__ TableParameter<COVEY_##size##_TABLE> table) {                    \
    run_general<element, Loop>(TableSource{&table.header});                                        \
  }
