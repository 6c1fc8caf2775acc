/* The general kernel's loop for f16 and bf16 through mma.sync. */
#pragma once

#include "kernels/gemm/loop.cuh"

template <class Element, class Threads>
struct MmaLoop : WarpLoop<Element, Threads> {
  using Base = WarpLoop<Element, Threads>;
  using Layout = typename Base::Layout;

  /* A row of the 8 by 8 matrix that starts at (side, k). */
  template <bool K_MAJOR>
  static DEVICE uint32_t matrix_row(int row, int side, int k) {
    return Layout::offset(K_MAJOR, side + (K_MAJOR ? row : 0), k + (K_MAJOR ? 0 : row));
  }

  template <bool A_K_MAJOR, bool B_K_MAJOR>
  static DEVICE void multiply(f32 *sums, const Stage &given) {
    const uint32_t stage = given.address;
    const int warp = given.warp, depth = given.depth;
    constexpr int DOWN = Base::ROWS / 16, ACROSS = Base::COLS / 16;
    /* mma.sync wants A's four matrices down M first, and B's along K first. */
    const int lane = lane_index(), first = lane / 8 % 2 * 8, second = lane / 16 * 8;
    const uint32_t a = stage + matrix_row<A_K_MAJOR>(lane % 8, Base::top(warp) + first, second);
    const uint32_t b =
        stage + Base::B_AT + matrix_row<B_K_MAJOR>(lane % 8, Base::left(warp) + second, first);
#pragma unroll
    for (int k = 0; k < Base::DEPTH; k += 16) {
      if (k > 0 && k >= depth) break;
      uint32_t a_squares[DOWN][4], b_squares[ACROSS][4];
#pragma unroll
      for (int i = 0; i < DOWN; ++i)
        load_matrices<!A_K_MAJOR>(a_squares[i], Layout::template moved<A_K_MAJOR>(a, 16 * i, k));
#pragma unroll
      for (int j = 0; j < ACROSS; ++j)
        load_matrices<!B_K_MAJOR>(b_squares[j], Layout::template moved<B_K_MAJOR>(b, 16 * j, k));
#pragma unroll
      for (int j = 0; j < 2 * ACROSS; ++j) {
        const uint32_t *b_half = b_squares[j / 2] + j % 2 * 2;
#pragma unroll
        for (int i = 0; i < DOWN; ++i)
          mma_16x8x16<Element>(Base::fragment(sums, i, j), a_squares[i], b_half[0], b_half[1]);
      }
    }
  }
};
