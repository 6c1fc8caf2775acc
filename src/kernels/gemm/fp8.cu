/* Products of two FP8 operands in any layout, on Ampere and later.
 *
 * Elements are widened to f16, which is exact, and go from global memory straight to the tensor
 * cores. The scales multiply short sums in f32, so nothing else is rounded. */
#include "core/registry.h"
#include "kernels/common/second_level.cuh"
#include "kernels/gemm/quantized_tiles.cuh"

namespace {

/* No block of scales is shorter than a step, of which a lane has RUN neighbours. */
constexpr int STEP = 32, RUN = STEP / 4, STEPS_IN_SHORT_SUM = 4, SHORT_SUMS_IN_SPAN = 256;

/* A lane's part of one line in a step, in pairs. */
struct Run {
  uint32_t pairs[RUN / 2];

  DEVICE explicit Run(uint2 codes) {
#pragma unroll
    for (int at = 0; at < RUN / 2; ++at) {
      const __half2 pair = widen_e4m3_pair((at < 2 ? codes.x : codes.y) >> at % 2 * 16);
      memcpy(&pairs[at], static_cast<const void *>(&pair), sizeof pair);
    }
  }
};

/* Of an operand, COUNT lines along K. */
template <int COUNT>
struct Lines {
  const uint8_t *starts[COUNT];
  int64_t stride;

  /* What lies outside the stretch is another group's, and becomes 0. */
  DEVICE void read(int32_t first, Stretch k, uint2 (&codes)[COUNT]) const {
    uintptr_t addresses = 0;
#pragma unroll
    for (const uint8_t *start : starts) addresses |= reinterpret_cast<uintptr_t>(start);
    if (stride == 1 && addresses % RUN == 0 && first >= k.start && first + RUN <= k.end) {
#pragma unroll
      for (int line = 0; line < COUNT; ++line)
        codes[line] = *reinterpret_cast<const uint2 *>(in_global_memory(starts[line] + first));
      return;
    }
#pragma unroll
    for (uint2 &own : codes) own = {0, 0};
#pragma unroll 2
    for (int32_t at = first; at < first + RUN; ++at) {
#pragma unroll
      for (int line = 0; line < COUNT; ++line) {
        const uint32_t code =
            at >= k.start && at < k.end ? *in_global_memory(starts[line] + at * stride) : 0;
        codes[line] = {__byte_perm(codes[line].x, codes[line].y, 0x4321),
                       __byte_perm(codes[line].y, code, 0x4321)};
      }
    }
  }
};

/* Rows and columns past the tile's repeat its last, and their sums are dropped. */
struct WarpTile : WarpPlace {
  static constexpr int ROWS = COVEY_FP8_ROWS;
  using Sums = WarpSums<ROWS>;

  /* K is taken in stretches of 128 from the whole product's start, of which this has every
   * `apart`-th, from number `first` on. */
  DEVICE void multiply(Stretch k, int first, int apart, Sums &sums) const {
    constexpr int LENGTH = STEP * STEPS_IN_SHORT_SUM;
    Lines<Sums::EIGHTS> a = {{}, p.a.col_stride};
    Lines<PATCH_COLS> b = {{}, p.b.row_bytes};
#pragma unroll
    for (int eight = 0; eight < Sums::EIGHTS; ++eight)
      a.starts[eight] = static_cast<const uint8_t *>(p.a.data) + group * launch.strides.a +
                        row_at(8 * eight + lane_index() / 4) * p.a.row_stride;
#pragma unroll
    for (int j = 0; j < PATCH_COLS; ++j) b.starts[j] = covey_byte_at(&p.b, group, 0, col_at(j));

    const bool has_long_blocks = is_long(p.a_scales.cols) && is_long(p.b.scales.rows);
    const auto start = static_cast<int32_t>(k.start) / STEP * STEP,
               end = static_cast<int32_t>(k.end);
    SecondLevel<sizeof sums.accum> totals;
    Sums short_sums;
    int taken = 0;
#pragma unroll 1
    for (int32_t from = (start / LENGTH + first) * LENGTH; from < end;
         from += apart * LENGTH, ++taken) {
      if (taken > 0 && taken % SHORT_SUMS_IN_SPAN == 0)
        totals.take<Sums::COUNT, 16>(sums.accum, Sums::COUNT, taken == SHORT_SUMS_IN_SPAN);
      const int32_t own_end = min(from + LENGTH, end);
#pragma unroll 1
      for (int32_t at = max(from, start); at < own_end; at += STEP) {
        add_step(a, b, at + lane_index() % 4 * RUN, k, short_sums);
        if (!has_long_blocks || at + STEP >= own_end) scale_and_move(at, short_sums, sums);
      }
    }
    if (taken > SHORT_SUMS_IN_SPAN) totals.give_back<Sums::COUNT, 16>(sums.accum, Sums::COUNT);
  }

private:
  DEVICE int64_t row_at(int row) const { return first_row + min(row, rows - 1); }
  DEVICE int32_t col_at(int j) const { return min(col + j, end_col - 1); }

  DEVICE bool is_long(covey_block_side side) const {
    return side.length % (STEP * STEPS_IN_SHORT_SUM) == 0 ||
           side.length >= static_cast<uint32_t>(p.k);
  }

  DEVICE void add_step(const Lines<Sums::EIGHTS> &a, const Lines<PATCH_COLS> &b, int32_t own,
                       Stretch k, Sums &sums) const {
    uint2 a_codes[Sums::EIGHTS], b_codes[PATCH_COLS];
    a.read(own, k, a_codes);
    b.read(own, k, b_codes);
    __syncwarp(); /* Lanes may have parted at an edge. */
#pragma unroll
    for (int j = 0; j < PATCH_COLS; j += 2) {
      const Run even(b_codes[j]), odd(b_codes[j + 1]);
#pragma unroll
      for (int eight = 0; eight < Sums::EIGHTS; ++eight) {
        const Run row(a_codes[eight]);
#pragma unroll
        for (int at = 0; at < RUN / 2; at += 2) {
          const uint32_t weights[4] = {even.pairs[at], odd.pairs[at], even.pairs[at + 1],
                                       odd.pairs[at + 1]};
          mma_16x8x16<f16>(sums.accum + eight * Sums::IN_EIGHT + 2 * j, weights, row.pairs[at],
                           row.pairs[at + 1]);
        }
      }
    }
  }

  DEVICE void scale_and_move(int32_t k, Sums &from, Sums &to) const {
    AlignedArray<f32, 2 * Sums::EIGHTS> of_rows;
    AlignedArray<f32, PATCH_COLS> of_cols;
    load_grid(p.a_scales, group, of_rows.values, [&](int at) {
      return int2{static_cast<int32_t>(row_at(Sums::row_of(at / 2 * Sums::IN_EIGHT + at % 2))), k};
    });
    load_grid(p.b.scales, group, of_cols.values, [&](int at) { return int2{k, col_at(at)}; });
#pragma unroll
    for (int at = 0; at < Sums::COUNT; ++at) {
      const f32 scale =
          of_rows.values[at / Sums::IN_EIGHT * 2 + at % 2] * of_cols.values[Sums::patch_col_of(at)];
      to.accum[at] = fmaf(scale, from.accum[at], to.accum[at]);
      from.accum[at] = 0;
    }
  }
};

} // namespace

#define DEFINE_KERNEL(family, variant, threads, shared, bytes, rows, least_blocks)                 \
  extern "C" __global__ void __launch_bounds__(threads, least_blocks)                              \
      covey_##family##_##variant(const __grid_constant__ QuantizedParameter<bytes> parameter) {    \
    run_quantized<WarpTile>(parameter.launch());                                                   \
  }

COVEY_KERNELS(DEFINE_KERNEL)
