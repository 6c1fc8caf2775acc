/* From a lane's f32 or f64 accumulators straight to D. At those sizes a warp's stores fill whole
 * sectors either way round, so nothing needs to pass through shared memory. */
#pragma once

#include "kernels/gemm/epilogue.cuh"

/* Where a lane's accumulators lie in the tile. Accumulator 4j + 2h + e is at column `col` + 8j + e
 * of line `line` + h * `line_step`. */
struct LanePlace {
  int line, line_step, col;
  bool transposed; /* Lines are the output's columns, not its rows. */

  /* For the layout of mma.sync and wgmma, in a block of 16 lines from (top, left) on. */
  static DEVICE LanePlace in_block(int top, int left, bool transposed = false) {
    return {top + lane_index() / 4, 8, left + lane_index() % 4 * 2, transposed};
  }

  DEVICE LanePlace moved(int lines, int cols) const {
    return {line + lines, line_step, col + cols, transposed};
  }
};

template <class Accum>
struct DirectEpilogue {
  /* A piece is 16 lines of this many columns. */
  static constexpr int SIZE = sizeof(Accum), COLS = SIZE == 4 ? 64 : 16, COUNT = COLS / 2;

  /* The accumulators are PIECES pieces, of which the first `pieces` are set. `place_of` says where
   * each lies. */
  template <int PIECES, class PlaceOf>
  static DEVICE void run(const TileOutput &out, const Accum *accum, int pieces, PlaceOf place_of) {
    const auto alpha = static_cast<Accum>(out.alpha);
    /* A real loop, so that there is one copy of `finish`. Registers take only fixed indices. */
#pragma unroll 1
    for (int piece = 0; piece < pieces; ++piece) {
      Accum values[COUNT];
#pragma unroll
      for (int fixed = 0; fixed < PIECES; ++fixed) {
        if (fixed != piece) continue;
#pragma unroll
        for (int at = 0; at < COUNT; ++at) values[at] = accum[fixed * COUNT + at];
      }
#pragma unroll
      for (Accum &value : values) value *= alpha;
      finish(out, values, place_of(piece));
    }
  }

private:
  static DEVICE void finish(const TileOutput &out, Accum *accum, const LanePlace &place) {
    const covey_extent &extent = out.extent;
    const int lines = (place.transposed ? extent.cols : extent.rows) - place.line;
    const Inside inside = {{lines > 0, lines > place.line_step},
                           (place.transposed ? extent.rows : extent.cols) - place.col};
    if (lines <= 0 || inside.cols <= 0) return;
#pragma unroll 1
    for (int pass = 0; pass < 2; ++pass) {
      const covey_input addend = pass == 0 ? out.addends.c : out.addends.bias;
      if (addend.data)
        add(accum, view_of(addend, extent, place), inside, pass == 0 ? Accum(out.addends.beta) : 1);
    }

    const View d = view_of(covey_input_of(out.d), extent, place);
    const auto are_pairs = [&](int64_t within, int64_t between) {
      return within == SIZE && (reinterpret_cast<uintptr_t>(d.first) | between) % (2 * SIZE) == 0;
    };
    if (are_pairs(d.col_bytes, d.line_bytes) && inside.cols % 2 == 0) {
      store<1>(accum, d, inside);
    } else if (are_pairs(d.line_bytes, d.col_bytes) && inside.line[1]) {
      store<2>(accum, d, inside);
    } else {
      store<0>(accum, d, inside);
    }
  }

  struct Inside {
    bool line[2];
    int cols;

    DEVICE bool has(int at) const { return line[at / 2 % 2] && at / 4 * 8 + at % 2 < cols; }
  };

  /* A matrix from the lane's first element on. */
  struct View {
    const char *first;
    int64_t line_bytes, col_bytes;

    DEVICE Accum *of(int at) const {
      const char *element = first + at / 2 % 2 * line_bytes + at % 2 * col_bytes;
      return in_global_memory(reinterpret_cast<Accum *>(const_cast<char *>(element)));
    }

    DEVICE void move_to_next_four() { first = opaque(first + 8 * col_bytes); }
  };

  static DEVICE View view_of(const covey_input &matrix, const covey_extent &extent,
                             const LanePlace &place) {
    const bool transposed = place.transposed;
    const Accum *first = element_at<const Accum>(
        matrix, extent, transposed ? place.col : place.line, transposed ? place.line : place.col);
    return {reinterpret_cast<const char *>(first),
            (transposed ? matrix.col_stride : matrix.row_stride) * place.line_step * SIZE,
            (transposed ? matrix.row_stride : matrix.col_stride) * SIZE};
  }

  static DEVICE void add(Accum *accum, View matrix, Inside inside, Accum factor) {
    inside.cols = static_cast<int>(opaque(inside.cols)); /* Or all tests would stay in registers. */
    constexpr int AT_ONCE = COUNT / 2;
#pragma unroll
    for (int first = 0; first < COUNT; first += AT_ONCE) {
      Accum loaded[AT_ONCE] = {};
#pragma unroll
      for (int at = 0; at < AT_ONCE; ++at) {
        if (inside.has(first + at)) loaded[at] = *matrix.of(at);
        if (at % 4 == 3) matrix.move_to_next_four();
      }
#pragma unroll
      for (int at = 0; at < AT_ONCE; ++at) accum[first + at] += factor * loaded[at];
    }
  }

  /* Unless PARTNER is 0, accumulators that far apart are neighbours in D. */
  template <int PARTNER>
  static DEVICE void store(const Accum *accum, View d, const Inside &inside) {
#pragma unroll
    for (int at = 0; at < COUNT; ++at) {
      if (!(at & PARTNER) && inside.has(at)) {
        if constexpr (PARTNER == 0) {
          *d.of(at) = accum[at];
        } else {
          *reinterpret_cast<AlignedArray<Accum, 2> *>(d.of(at)) = {accum[at], accum[at | PARTNER]};
        }
      }
      if (at % 4 == 3) d.move_to_next_four();
    }
  }
};
