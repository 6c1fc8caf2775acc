/* The generic kernels' products of f32, on tensor cores and as exact as multiply-adds.
 *
 * An element is a high part that TF32 holds, and a low one that is the rest. A product is then
 * three of TF32, since low times low is below f32's last place. Tensor cores round their sums
 * towards zero, so they add up only a few high products, and ordinary additions do the rest. */
#pragma once

#include "kernels/attention/tile.cuh"

/* A lane's COUNT elements of an operand of mma_16x8. */
template <int COUNT>
struct SplitOperand {
  f32 high[COUNT], low[COUNT];

  /* With one operand rounded, the product of the lows has no bias. The other is only cut. */
  template <bool ROUNDS>
  DEVICE void set(int at, f32 value) {
    constexpr uint32_t TF32_BITS = 0xFFFFE000;
    high[at] =
        ROUNDS ? for_tensor_cores(value) : __uint_as_float(__float_as_uint(value) & TF32_BITS);
    low[at] = value - high[at];
  }
};

/* Infinity has NaN for its low part. That must not hide what the high products make of it. */
DEVICE f32 finite_lows(f32 lows) { return isfinite(lows) ? lows : 0; }

/* As add_scores. Every pass adds the same products in the same order, and so gets the same bits.
 * To ldmatrix an element is a pair, which gives the layout that TF32 needs. */
template <bool ROWS_ARE_KEYS, class Rows>
DEVICE void add_split_scores(f32 *scores, Rows q, int top, Rows k, int length) {
  const int lane = lane_index();
  f32 lows[Rows::KEYS / 2] = {};
#pragma unroll 1
  for (int element = 0; element < length; element += 16) {
    uint32_t words[4];
    SplitOperand<4> a[2];
#pragma unroll
    for (int eight = 0; eight < 2; ++eight) {
      load_matrices<false>(words, q.at(top + lane % 16, element + 8 * eight + lane / 16 * 4));
#pragma unroll
      for (int at = 0; at < 4; ++at) a[eight].template set<false>(at, __uint_as_float(words[at]));
    }
#pragma unroll
    for (int key = 0; key < Rows::KEYS; key += 8) {
      load_matrices<false>(words, k.at(key + lane % 8, element + lane / 8 * 4));
      f32 highs[4] = {};
#pragma unroll
      for (int eight = 0; eight < 2; ++eight) {
        SplitOperand<2> b;
#pragma unroll
        for (int at = 0; at < 2; ++at) b.set<false>(at, __uint_as_float(words[2 * eight + at]));
        if (ROWS_ARE_KEYS) mma_16x8(lows + key / 2, a[eight].high, b.low);
        mma_16x8(lows + key / 2, a[eight].low, b.high);
        if (!ROWS_ARE_KEYS) mma_16x8(lows + key / 2, a[eight].high, b.low);
        mma_16x8(highs, a[eight].high, b.high);
      }
#pragma unroll
      for (int at = 0; at < 4; ++at) scores[key / 2 + at] += highs[at];
    }
  }
#pragma unroll
  for (int at = 0; at < Rows::KEYS / 2; ++at) scores[at] += finite_lows(lows[at]);
}

/* As add_weighted. A sum may take its keys in any order, so each lane keeps the weights it has. */
template <class Rows>
DEVICE void add_split_weighted(f32 *accum, const f32 *weights, Rows v, int length) {
  constexpr int EIGHTS = Rows::KEYS / 8;
  const int lane = lane_index();
  SplitOperand<4> a[EIGHTS];
#pragma unroll
  for (int at = 0; at < 4 * EIGHTS; ++at)
    a[at / 4].template set<true>(at % 2 * 2 + half_of(at), weights[at]);
#pragma unroll
  for (int element = 0; element < Rows::PIECE; element += 8) {
    if (element % 32 == 0 && element >= length) break;
    f32 highs[4] = {}, lows[4] = {};
#pragma unroll
    for (int eight = 0; eight < EIGHTS; ++eight) {
      SplitOperand<2> b;
#pragma unroll
      for (int at = 0; at < 2; ++at)
        b.set<false>(at, load_shared<f32>(v.at(lane % 4 * 2 + at, element % 32 + lane / 4) +
                                          8 * eight * Rows::PITCH + element / 32 * 128));
      mma_16x8(lows, a[eight].low, b.high);
      mma_16x8(lows, a[eight].high, b.low);
      mma_16x8(highs, a[eight].high, b.high);
    }
#pragma unroll
    for (int at = 0; at < 4; ++at) accum[element / 2 + at] += highs[at] + finite_lows(lows[at]);
  }
}
