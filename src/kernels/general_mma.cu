/* The general kernel for f16 and bf16, on tensor cores through mma.sync. */
#include "kernels/general.cuh"
#include "kernels/panel_loader.cuh"

template <class Element, class Threads>
struct MmaLoop {
  static constexpr int DEPTH = Threads::ROWS; /* Square panels look alike in both majors. */
  using LoaderA = PanelLoader<DEPTH, 1, Threads>;
  using LoaderB = PanelLoader<DEPTH, Threads::COLS / DEPTH, Threads>;
  static constexpr int LINE_BYTES = LoaderA::LINE_BYTES, PANEL_BYTES = LoaderA::PANEL_BYTES;
  static constexpr int STAGE_BYTES = (1 + Threads::COLS / DEPTH) * PANEL_BYTES;
  static constexpr int DOWN = WARP_ROWS / 16, ACROSS = Threads::WARP_COLS / 16; /* Fragments. */

  LoaderA a;
  LoaderB b;
  uint32_t a_offset, b_offset; /* In a stage, of the row that this lane gives ldmatrix first. */

  /* Of the lane's row in the 8 by 8 matrix that starts at (side, k). */
  static DEVICE uint32_t row_offset(bool k_major, int side, int k) {
    return ((k_major ? side : k) + lane_index() % 8) * LINE_BYTES + 2 * (k_major ? k : side);
  }

  DEVICE MmaLoop(const GeneralInput &input, const covey_extent &extent, int top, int left)
      : a(input.a, extent.row, extent.rows), b(input.b, extent.col, extent.cols) {
    /* mma.sync wants A's four matrices down M first, and B's along K first. */
    const int first = lane_index() / 8 % 2 * 8, second = lane_index() / 16 * 8;
    a_offset = row_offset(a.k_major, top + first, second);
    b_offset =
        (1 + left / DEPTH) * PANEL_BYTES + row_offset(b.k_major, left % DEPTH + second, first);
  }

  DEVICE void load(char *stage, int depth) {
    a.load(stage, depth);
    b.load(stage + PANEL_BYTES, depth);
  }

  DEVICE void settle(char *stage) const {
    a.settle(stage);
    b.settle(stage + PANEL_BYTES);
  }

  DEVICE void multiply(f32 *sums, const char *stage, int depth) const {
    const uint32_t address = shared_address(stage);
    if (a.k_major) {
      b.k_major ? multiply<true, true>(sums, address, depth)
                : multiply<true, false>(sums, address, depth);
    } else {
      b.k_major ? multiply<false, true>(sums, address, depth)
                : multiply<false, false>(sums, address, depth);
    }
  }

private:
  template <bool K_MAJOR>
  static DEVICE void load_fragment(uint32_t (&fragment)[4], uint32_t first, int side, int k) {
    load_matrices<!K_MAJOR>(
        fragment, first + (K_MAJOR ? side * LINE_BYTES + 2 * k : k * LINE_BYTES + 2 * side));
  }

  template <bool A_K_MAJOR, bool B_K_MAJOR>
  DEVICE void multiply(f32 *sums, uint32_t stage, int depth) const {
#pragma unroll
    for (int k = 0; k < DEPTH; k += 16) {
      if (k > 0 && k >= depth) break;
      uint32_t a_fragments[DOWN][4], b_fragments[ACROSS][4];
#pragma unroll
      for (int i = 0; i < DOWN; ++i)
        load_fragment<A_K_MAJOR>(a_fragments[i], stage + a_offset, 16 * i, k);
#pragma unroll
      for (int j = 0; j < ACROSS; ++j)
        load_fragment<B_K_MAJOR>(b_fragments[j], stage + b_offset, 16 * j, k);
#pragma unroll
      for (int j = 0; j < ACROSS; ++j) {
#pragma unroll
        for (int i = 0; i < DOWN; ++i) {
          f32 *square = sums + (i * ACROSS + j) * 8;
          mma_16x8x16<Element>(square, a_fragments[i], b_fragments[j][0], b_fragments[j][1]);
          mma_16x8x16<Element>(square + 4, a_fragments[i], b_fragments[j][2], b_fragments[j][3]);
        }
      }
    }
  }
};

#define DEFINE_KERNEL(family, element, dtype, size)                                                \
  COVEY_DEFINE_GENERAL_KERNEL(MmaLoop, family, element, size)
COVEY_GENERAL_MMA_KERNELS(DEFINE_KERNEL)
