/* What the general kernel's inner loops have in common. A loop multiplies one stage, which holds
 * A's panels and then B's, into a warp's sums. */
#pragma once

#include "kernels/gemm/epilogue.cuh"
#include "kernels/gemm/panel_loader.cuh"

/* What a loop is told about the stage at `address`. */
struct Stage {
  uint32_t address;
  int warp, depth;
  bool allow_tf32;
  int rows, cols; /* Of the tile. */
};

template <class Element, class Threads>
struct StageLayout {
  using LoaderA = PanelLoader<Element, Threads::ROWS, Threads>;
  using LoaderB = PanelLoader<Element, Threads::COLS, Threads>;
  using Layout = typename LoaderA::Layout;
  static constexpr int DEPTH = Layout::SIDE;
  static constexpr int B_AT = LoaderA::BYTES, STAGE_BYTES = B_AT + LoaderB::BYTES;

  static DEVICE bool has_quads(const GenericInput & /* input */) {
    return false;
  } /* See Staging. */
};

/* For loops in which each warp has 32 rows of its own, and a block is 2 by 2 warps. */
template <class Element, class Threads>
struct WarpLoop : StageLayout<Element, Threads> {
  static constexpr int ROWS = 32, COLS = Threads::IS_WARP ? 32 : Threads::COLS / 2;
  static constexpr int SUMS = ROWS * COLS / 32;
  static constexpr bool NEEDS_ALL_WARPS = false;
  using Finish = Epilogue<Element, ROWS / BLOCK_ROWS, COLS, true>;

  static DEVICE int top(int warp) { return Threads::IS_WARP ? 0 : warp % 2 * ROWS; }
  static DEVICE int left(int warp) { return Threads::IS_WARP ? 0 : warp / 2 * COLS; }

  /* The four sums of the 16 by 8 fragment at (16 i, 8 j). */
  static DEVICE Real<Element> *fragment(Real<Element> *sums, int i, int j) {
    return sums + (i * COLS / 8 + j) * 4;
  }

  static DEVICE void publish_stage() {}
};
