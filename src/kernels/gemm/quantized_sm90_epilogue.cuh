/* How the finished sums of Hopper's kernel for a quantised B leave a warp, which has 16 columns. */
#pragma once

#include "kernels/gemm/quantized_sm90_shared.cuh"

/* Calls `work` with `first`, a multiple of APART, as a constant: registers take only fixed indices.
 */
template <int APART, int FROM = 0, class Work>
DEVICE void with_constant_row(uint32_t first, Work work) {
  if constexpr (FROM + APART < MOST_ROWS) {
    if (first != FROM) return with_constant_row<APART, FROM + APART>(first, work);
  }
  work(FROM);
}

/* A lane has two of each eight rows, in two columns. Shared memory turns them round. */
template <class Element>
struct WarpSums {
  static constexpr int ROW_BYTES = 16 * sizeof(Element), STAGED_ROWS = STAGING_BYTES / ROW_BYTES;
  const f32 *accum;
  uint32_t rows, staging;
  f32 factors[2], addends[2]; /* Of the lane's columns. */

  /* Where eight columns of a staged row are. Eight rows then meet no bank twice. */
  static DEVICE uint32_t place_of(uint32_t row, uint32_t half) {
    return ROW_BYTES * row + 16 * (half ^ row / 4 % 2);
  }

  /* Stages them as Elements, and calls take(first row, count) for each lot. */
  template <class Take>
  DEVICE void rounded(Take take) const {
    const uint32_t lane = lane_index(),
                   own = staging + place_of(lane / 16 * 8 + lane % 8, lane / 8 % 2);
#pragma unroll 1
    for (uint32_t first = 0; first < rows; first += STAGED_ROWS) {
      with_constant_row<STAGED_ROWS>(first, [&](int fixed) {
#pragma unroll
        for (int row = 0; row < STAGED_ROWS; row += 16) {
          if (row > 0 && fixed + row >= rows) break;
          uint32_t pairs[4];
#pragma unroll
          for (int at = 0; at < 4; ++at)
            pairs[at] = round_pair<Element>(value((fixed + row) / 2 + 2 * at),
                                            value((fixed + row) / 2 + 2 * at + 1));
          store_matrices<true>(own + ROW_BYTES * row, pairs);
        }
      });
      __syncwarp();
      take(first, min(rows - first, STAGED_ROWS));
      __syncwarp();
    }
  }

  /* Calls take(row, column, value) for each, in a loop. */
  template <class Take>
  DEVICE void one_by_one(Take take) const {
    constexpr int ROWS = STAGED_ROWS / 2;
    const uint32_t lane = lane_index();
#pragma unroll 1
    for (uint32_t first = 0; first < rows; first += ROWS) {
      with_constant_row<ROWS>(first, [&](int fixed) {
#pragma unroll
        for (int at = 0; at < ROWS / 2; ++at) {
          const uint32_t row = at / 4 * 8 + lane % 4 * 2 + at % 2, col = lane / 4 + at / 2 % 2 * 8;
          store_shared(staging + 4 * (16 * row + col), value(fixed / 2 + at));
        }
      });
      __syncwarp();
#pragma unroll 1
      for (uint32_t at = lane; at < 16 * min(rows - first, ROWS); at += 32)
        take(first + at / 16, at % 16, load_shared<f32>(staging + 4 * at));
      __syncwarp();
    }
  }

private:
  DEVICE f32 value(int at) const {
    return fmaf(factors[at / 2 % 2], accum[at], addends[at / 2 % 2]);
  }
};

/* The first of the `parts` warpgroups that share a band's K gets the sum of all, in order. `warp`
 * counts the consumers. */
DEVICE void add_parts(f32 *accum, uint32_t rows, uint32_t warp, uint32_t parts) {
  using Four = AlignedArray<f32, 4>;
  constexpr int ROWS = STAGING_BYTES / (16 * sizeof(f32));
  const uint32_t part = warp / 4 & (parts - 1);
  const uint32_t own = shared_address(block_memory().staging[warp]) + sizeof(Four) * lane_index();
  const auto meet = [&] {
    asm volatile("bar.sync %0, %1;" ::"r"(1 + warp / 4 - part), "r"(128 * parts) : "memory");
  };
#pragma unroll
  for (int first = 0; first < MOST_ROWS / 2; first += ROWS) { /* No such tile is taller. */
    if (first >= rows) break;
    f32 *const sums = accum + first / 2;
    meet(); /* What was staged before has been read. */
#pragma unroll
    for (int at = 0; at < ROWS / 2; at += 4) {
      if (part > 0)
        store_shared(own + 128 * at, Four{{sums[at], sums[at + 1], sums[at + 2], sums[at + 3]}});
    }
    meet();
#pragma unroll 1
    for (uint32_t from = 1; from < parts && part == 0; ++from) {
#pragma unroll
      for (int at = 0; at < ROWS / 2; ++at)
        sums[at] +=
            load_shared<Four>(own + 4 * STAGING_BYTES * from + 512 * (at / 4)).values[at % 4];
    }
  }
}
