/* The general kernel's loop for a block's f16 and bf16 tiles on Hopper. The block is one warpgroup,
 * and wgmma reads the panels in place, which saves most of mma.sync's instructions. */
#pragma once

#include <cuda/ptx>

#include "kernels/common/wgmma.cuh"
#include "kernels/gemm/loop.cuh"

template <class Element, class Threads>
struct WgmmaLoop : StageLayout<Element, Threads> {
  using Base = StageLayout<Element, Threads>;
  static constexpr int SUMS = Threads::COLS / 2;
  static constexpr bool NEEDS_ALL_WARPS = true;
  using Finish = Epilogue<Element, Threads::COLS / 64, 64, false>;
  static_assert(Base::B_AT % 1024 == 0 && Base::STAGE_BYTES % 1024 == 0, "the swizzle's period");

  static DEVICE int top(int warp) { return warp * BLOCK_ROWS; }
  static DEVICE int left(int /* warp */) { return 0; }

  /* wgmma reads through the async proxy, which does not otherwise see this thread's writes. */
  static DEVICE void publish_stage() { cuda::ptx::fence_proxy_async(cuda::ptx::space_shared); }

  template <bool A_K_MAJOR, bool B_K_MAJOR>
  static DEVICE void multiply(f32 *sums, const Stage &stage) {
    wgmma_panels<Element, Threads::COLS, A_K_MAJOR, B_K_MAJOR>(sums, stage.address,
                                                               stage.address + Base::B_AT, true);
    wgmma_wait<0>();
    pin_registers<SUMS>(sums);
  }
};
