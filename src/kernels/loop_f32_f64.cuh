/* The general kernel's loop for f32 and f64: tensor cores for f64 and TF32, and fused multiply-adds
 * for true f32. */
#pragma once

#include "kernels/loop.cuh"

template <class Element, class Threads>
struct FloatLoop : WarpLoop<Element, Threads> {
  using Base = WarpLoop<Element, Threads>;
  using Layout = typename Base::Layout;
  static constexpr int DOWN = Base::ROWS / 16, ACROSS = Base::COLS / 8; /* Fragments. */

  template <bool A_K_MAJOR, bool B_K_MAJOR>
  static DEVICE void multiply(Element *sums, uint32_t stage, int warp, int depth, bool tf32) {
    if constexpr (sizeof(Element) == 4) {
      if (!tf32) {
        multiply_by_fma<A_K_MAJOR, B_K_MAJOR>(sums, stage, warp, depth);
        return;
      }
    }
    multiply_by_mma<A_K_MAJOR, B_K_MAJOR>(sums, stage, warp, depth);
  }

  /* Where B's columns are neighbours, fused multiply-adds load them four at a time. */
  static DEVICE bool has_quads(const GeneralInput &input) {
    return sizeof(Element) == 4 && !input.allow_tf32 && !input.b.k_major;
  }

private:
  /* As Layout::moved, for a k that is no constant, so that the loop over K can stay a loop. */
  template <bool K_MAJOR>
  static DEVICE uint32_t at_depth(uint32_t address, int k) {
    return Layout::template moved<K_MAJOR>(address, 0, k);
  }

  template <bool A_K_MAJOR, bool B_K_MAJOR>
  static DEVICE void multiply_by_mma(Element *sums, uint32_t stage, int warp, int depth) {
    constexpr int QUADS = sizeof(Element) == 4 ? 2 : 1; /* Of K, in one instruction. */
    const int lane = lane_index(), side = lane / 4, own_k = lane % 4;
    const uint32_t a_first = stage + Layout::offset(A_K_MAJOR, Base::top(warp) + side, own_k);
    const uint32_t b_first =
        stage + Base::B_AT + Layout::offset(B_K_MAJOR, Base::left(warp) + side, own_k);
#pragma unroll 1
    for (int k = 0; k < depth; k += 4 * QUADS) {
      const uint32_t a = at_depth<A_K_MAJOR>(a_first, k), b = at_depth<B_K_MAJOR>(b_first, k);
      Element a_parts[DOWN][2 * QUADS];
#pragma unroll
      for (int at = 0; at < DOWN * 2 * QUADS; ++at) {
        const int i = at / (2 * QUADS), part = at % (2 * QUADS);
        a_parts[i][part] = for_tensor_cores(load_shared<Element>(
            Layout::template moved<A_K_MAJOR>(a, 16 * i + part % 2 * 8, part / 2 * 4)));
      }
#pragma unroll
      for (int j = 0; j < ACROSS; ++j) {
        Element b_parts[QUADS];
#pragma unroll
        for (int part = 0; part < QUADS; ++part) {
          b_parts[part] = for_tensor_cores(
              load_shared<Element>(Layout::template moved<B_K_MAJOR>(b, 8 * j, 4 * part)));
        }
#pragma unroll
        for (int i = 0; i < DOWN; ++i) mma_16x8(Base::fragment(sums, i, j), a_parts[i], b_parts);
      }
    }
  }

  /* values[s][k] for SIDES neighbours along M or N and four along K, in the widest loads. */
  template <bool K_MAJOR, int SIDES>
  static DEVICE void load_patch(f32 (&values)[SIDES][4], uint32_t first, int side) {
    constexpr int LOADS = K_MAJOR ? SIDES : 4, WIDTH = K_MAJOR ? 4 : SIDES;
#pragma unroll
    for (int load = 0; load < LOADS; ++load) {
      const auto run = load_shared<Run<f32, WIDTH>>(
          Layout::template moved<K_MAJOR>(first, side + (K_MAJOR ? load : 0), K_MAJOR ? 0 : load));
#pragma unroll
      for (int at = 0; at < WIDTH; ++at)
        values[K_MAJOR ? load : at][K_MAJOR ? at : load] = run.values[at];
    }
  }

  /* A lane has the rows that mma.sync would give it, and but for quads the columns too. */
  template <bool A_K_MAJOR, bool B_K_MAJOR>
  static DEVICE void multiply_by_fma(f32 *sums, uint32_t stage, int warp, int depth) {
    constexpr int SIDES = B_K_MAJOR ? 2 : 4; /* Neighbouring columns of a lane. */
    const int lane = lane_index();
    const uint32_t a_first = stage + Layout::offset(A_K_MAJOR, Base::top(warp) + lane / 4, 0);
    const uint32_t b_first =
        stage + Base::B_AT + Layout::offset(B_K_MAJOR, Base::left(warp) + lane % 4 * SIDES, 0);
    constexpr int UNROLLED =
        Base::COLS == 32 ? 2 : 1; /* Narrow warps have registers to load ahead. */
#pragma unroll UNROLLED
    for (int k = 0; k < depth; k += 4) {
      const uint32_t a = at_depth<A_K_MAJOR>(a_first, k), b = at_depth<B_K_MAJOR>(b_first, k);
      f32 rows[2 * DOWN][1][4];
#pragma unroll
      for (int i = 0; i < 2 * DOWN; ++i) load_patch<A_K_MAJOR>(rows[i], a, 8 * i);
#pragma unroll
      for (int j = 0; j < ACROSS; j += SIDES / 2) {
        f32 cols[SIDES][4];
        load_patch<B_K_MAJOR>(cols, b, 8 * j);
#pragma unroll
        for (int step = 0; step < 4; ++step) {
#pragma unroll
          for (int at = 0; at < 2 * DOWN * SIDES; ++at) {
            const int row = at / SIDES, col = at % SIDES;
            Base::fragment(sums, row / 2, j + col / 2)[row % 2 * 2 + col % 2] +=
                rows[row][0][step] * cols[col][step];
          }
        }
      }
    }
  }
};
