/* The staged kernel's tiles of f64: the generic kernel's panels, for a tile so large that L2 keeps
 * up with the tensor cores. */
#pragma once

#include "kernels/gemm/direct_epilogue.cuh"
#include "kernels/gemm/panel.cuh"
#include "kernels/gemm/staged_steps.cuh"

/* accum (16 by 8) += a (16 by 8) b (8 by 8) */
DEVICE void mma_16x8(f64 *accum, const f64 (&a)[4], const f64 (&b)[2]) {
  asm("mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%0,%1,%2,%3};"
      : "+d"(accum[0]), "+d"(accum[1]), "+d"(accum[2]), "+d"(accum[3])
      : "d"(a[0]), "d"(a[1]), "d"(a[2]), "d"(a[3]), "d"(b[0]), "d"(b[1]));
}

/* The first warpgroup loads A, and the second B. Each multiplies as 2 by 2 warps. */
template <int COLS>
struct F64Loop {
  struct Group {
    static constexpr bool IS_STRIDED = false;
    static constexpr int THREADS = COVEY_STAGED_THREADS / 2, LINE_BYTES = 128;
  };
  using Loader = PanelLoader<f64, STAGED_ROWS, Group>;
  using Layout = typename Loader::Layout;
  static constexpr int DEPTH = Layout::SIDE, ACCUMS = COLS / 2, AHEAD = 2, STAGES = AHEAD + 2;
  static constexpr int STAGE_BYTES = 2 * Loader::BYTES;
  static constexpr int DOWN = 2, ACROSS = COLS / 16; /* A warp's fragments of 16 by 8. */
  static_assert(STAGES * STAGE_BYTES <= COVEY_STAGED_FLOAT_SHARED_BYTES && DEPTH == 16);

  /* Where a lane finds its elements of an operand, in either major. */
  struct Fragments {
    uint32_t offsets[2][4]; /* In the warp's first panel: by eights of the side, and fours of K. */

    DEVICE Fragments(bool k_major, uint32_t panels, int first) {
#pragma unroll
      for (int at = 0; at < 8; ++at) {
        const int side = first + at / 4 * 8 + lane_index() / 4, k = at % 4 * 4 + lane_index() % 4;
        offsets[at / 4][at % 4] = opaque(panels + Layout::offset(k_major, side, k));
      }
    }

    DEVICE f64 load(uint32_t stage, int eight, int four) const {
      return load_shared<f64>(stage + offsets[eight % 2][four] + eight / 2 * Layout::BYTES);
    }
  };

  Loader loader;
  Fragments a, b;
  uint32_t own_panels;

  static DEVICE bool loads_b() { return warp_index() >= 4; }
  static DEVICE int top() { return warp_index() / 2 * 16 * DOWN; }
  static DEVICE int left() { return warp_index() % 2 * 8 * ACROSS; }
  static DEVICE uint32_t stage_of(uint32_t step) { return step % STAGES * STAGE_BYTES; }

  DEVICE explicit F64Loop(const StagedTile &tile)
      : loader(
            thread_index() % Group::THREADS,
            with_unit_step(loads_b() ? covey_operand(tile.input.b) : covey_operand(tile.input.a)),
            0, loads_b() ? +tile.cols : +tile.rows),
        a(tile.input.a.k_major, tile.shared, top()),
        b(tile.input.b.k_major, tile.shared + Loader::BYTES, left()),
        own_panels(tile.shared + loads_b() * Loader::BYTES) {}

  /* It commits a group even if nothing is left, so that the wait counts back to the right one. */
  DEVICE void load(int step, int k_left) {
    if (k_left > 0) loader.load(own_panels + stage_of(step), min(k_left, DEPTH), false);
    commit_copies();
  }

  DEVICE void stage(int /* step */) const { wait_for_copies<AHEAD - 1>(); }

  DEVICE void multiply(f64 *accum, int step, int /* group */) const {
    const uint32_t stage = stage_of(step);
#pragma unroll
    for (int four = 0; four < 4; four += 2) {
      f64 rows[DOWN][4];
#pragma unroll
      for (int at = 0; at < 4 * DOWN; ++at)
        rows[at / 4][at % 4] = a.load(stage, at / 4 * 2 + at % 2, four + at % 4 / 2);
#pragma unroll
      for (int j = 0; j < ACROSS; ++j) {
        const f64 col[2] = {b.load(stage, j, four), b.load(stage, j, four + 1)};
#pragma unroll
        for (int i = 0; i < DOWN; ++i) mma_16x8(accum + (i * ACROSS + j) * 4, rows[i], col);
      }
    }
  }
};

template <int COLS, class Upper>
DEVICE void run_f64_tile(const StagedTile &tile, const TileOutput &out, Upper &upper) {
  using Loop = F64Loop<COLS>;
  constexpr int SPAN = 4096; /* No other block hides a handover. */
  f64 accum[Loop::ACCUMS];
  multiply_steps<Loop>(tile, SPAN, accum, upper);
  using Finish = DirectEpilogue<f64>;
  constexpr int PIECES = Loop::ACCUMS / Finish::COUNT, ACROSS = PIECES / Loop::DOWN;
  const LanePlace first = LanePlace::in_block(Loop::top(), Loop::left());
  Finish::run<PIECES>(out, accum, PIECES, [&](int piece) {
    return first.moved(piece / ACROSS * BLOCK_ROWS, piece % ACROSS * Finish::COLS);
  });
}
