/* A decoding warp's two products, for a slice of a step's keys. Each takes the slice that lies
 * `offset` bytes after the first. Zeros follow a row's end, up to a whole line. */
#pragma once

#include "kernels/attention/decode_loader.cuh"

template <class Element>
struct SliceProducts {
  using Operand = PitchedRows<Element>;
  static constexpr int KEYS = 16, LINE = Operand::LINE;
  uint32_t own_q, own_k, own_v; /* The lane's first addresses for load_matrices. */
  uint32_t slice_bytes;

  /* They are the warp's queries, and the first stage's keys and its piece of V. */
  DEVICE SliceProducts(Operand q, Operand k, Operand v, int /* rows */)
      : slice_bytes(KEYS << k.pitch_shift) {
    const int lane = lane_index();
    own_q = opaque(q.at(lane % 16, lane / 16 * 8));
    own_k = opaque(k.at(lane / 16 * 8 + lane % 8, lane / 8 % 2 * 8));
    own_v = opaque(v.at(lane % 16, lane / 16 * 8));
  }

  /* Both take SLICES neighbouring slices. */
  template <int SLICES>
  DEVICE void add_scores(f32 *scores, uint32_t offset, int length) const {
    uint32_t rows = own_q, keys = own_k + offset;
#pragma unroll 1
    for (int done = 0; done < length; done += LINE, rows += LINE_BYTES, keys += LINE_BYTES) {
#pragma unroll
      for (int at = 0; at < 4; ++at) {
        uint32_t a[4], b[4];
        load_matrices<false>(a, rows ^ 32 * at);
#pragma unroll
        for (int slice = 0; slice < SLICES; ++slice) {
          load_matrices<false>(b, (keys + slice * slice_bytes) ^ 32 * at);
          mma_16x8x16<Element>(scores + 8 * slice, a, b[0], b[1]);
          mma_16x8x16<Element>(scores + 8 * slice + 4, a, b[2], b[3]);
        }
      }
    }
  }

  template <int SLICES>
  DEVICE void add_weighted(f32 *accum, const f32 *weights, uint32_t offset, int length) const {
    uint32_t a[SLICES][4], b[4];
    round_weights<Element, SLICES * KEYS / 2>(weights, a);
#pragma unroll
    for (int first = 0; first < COVEY_DECODE_PIECE; first += LINE) {
      if (first > 0 && first >= length) break;
#pragma unroll
      for (int slice = 0; slice < SLICES; ++slice) {
        const uint32_t values = own_v + offset + slice * slice_bytes;
#pragma unroll
        for (int at = 0; at < 4; ++at) {
          load_matrices<true>(b, (values ^ 32 * at) + 2 * first);
          mma_16x8x16<Element>(accum + first / 2 + 8 * at, a[slice], b[0], b[1]);
          mma_16x8x16<Element>(accum + first / 2 + 8 * at + 4, a[slice], b[2], b[3]);
        }
      }
    }
  }
};

/* Multiply-adds keep up with memory only if they leave out the rows that do not exist. */
template <>
struct SliceProducts<f32> {
  using Operand = PitchedRows<f32>;
  static constexpr int KEYS = 8;
  Operand q, k, v;
  int rows;

  /* A lane holds a quarter of one key's elements, and takes each row in turn. */
  template <int SLICES>
  DEVICE void add_scores(f32 *scores, uint32_t offset, int length) const {
    constexpr int CHUNKS = 8;
    const int lane = static_cast<int>(threadIdx.x % 32), own = lane / 8 * 4;
#pragma unroll 1
    for (int first = 0; first < length; first += 16 * CHUNKS) {
      float4 key[CHUNKS];
#pragma unroll
      for (int at = 0; at < CHUNKS; ++at) {
        if (first + 16 * at < length)
          key[at] = load_shared<float4>(k.from(0, first).at(lane % 8, 16 * at + own) + offset);
      }
#pragma unroll 1
      for (int row = 0; row < rows; ++row) {
        float4 sums = {};
#pragma unroll
        for (int at = 0; at < CHUNKS; ++at) {
          if (first + 16 * at >= length) continue;
          const auto query = load_shared<float4>(q.from(0, first).at(row, 16 * at + own));
          sums = {fma(query.x, key[at].x, sums.x), fma(query.y, key[at].y, sums.y),
                  fma(query.z, key[at].z, sums.z), fma(query.w, key[at].w, sums.w)};
        }
        f32 sum = (sums.x + sums.y) + (sums.z + sums.w);
        sum += __shfl_xor_sync(ALL_LANES, sum, 8);
        sum += __shfl_xor_sync(ALL_LANES, sum, 16);
        const f32 pair[] = {from_lane(sum, lane % 4 * 2), from_lane(sum, lane % 4 * 2 + 1)};
#pragma unroll
        for (int at = 0; at < KEYS / 2; ++at) {
          if (row == lane / 4 + 8 * half_of(at)) scores[at] += pair[column_of(at)];
        }
      }
    }
  }

  template <int SLICES>
  DEVICE void add_weighted(f32 *accum, const f32 *weights, uint32_t offset, int length) const {
    static_assert(SLICES == 1);
    const Operand values = {v.address + offset, v.pitch_shift};
    if (rows <= 8) {
      ::add_weighted<f32, KEYS, 1>(accum, weights, values, length);
    } else {
      ::add_weighted<f32, KEYS>(accum, weights, values, length);
    }
  }
};
