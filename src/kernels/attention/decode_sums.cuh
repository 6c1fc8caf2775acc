/* A softmax's sums over some of a row's keys, and how they become its results. */
#pragma once

#include "attention/decode_schedule.h"
#include "kernels/attention/softmax.cuh"

/* For four neighbouring elements of a row. Without keys they are zeros. */
struct RowSums {
  f32 largest = MINUS_INFINITY<f32>, total = 0;
  float4 values = {};

  /* `line` is laid out as covey_sums_pitch says. */
  static DEVICE RowSums read(const f32 *line, int element) {
    const float2 head = *reinterpret_cast<const float2 *>(line);
    return {head.x, head.y, *reinterpret_cast<const float4 *>(line + COVEY_SUMS_HEAD + element)};
  }

  DEVICE void write(f32 *line, int element) const {
    if (element == 0) *reinterpret_cast<float2 *>(line) = {largest, total};
    *reinterpret_cast<float4 *>(line + COVEY_SUMS_HEAD + element) = values;
  }

  DEVICE void scale_values(f32 factor) {
    values = {factor * values.x, factor * values.y, factor * values.z, factor * values.w};
  }

  DEVICE void raise_largest(f32 to) {
    const f32 shrink = to == largest ? 1 : power_of_two((largest - to) * f32(COVEY_LOG2_E));
    largest = to;
    total *= shrink;
    scale_values(shrink);
  }

  /* Of sums with the same `largest`. */
  DEVICE void add(f32 more, float4 others) {
    total += more;
    values = {values.x + others.x, values.y + others.y, values.z + others.z, values.w + others.w};
  }

  template <int COUNT>
  DEVICE void merge(RowSums (&others)[COUNT]) {
    f32 peak = largest;
#pragma unroll
    for (const RowSums &other : others) peak = fmax(peak, other.largest);
    raise_largest(peak);
#pragma unroll
    for (RowSums &other : others) {
      other.raise_largest(peak);
      add(other.total, other.values);
    }
  }

  /* Once they cover all of the row's keys. */
  template <class Element>
  DEVICE void finish(const covey_decoded_rows &to, int row, int element) {
    const auto token = static_cast<int>(covey_quotient(row, to.pack));
    const int head = row - token * to.pack;
    scale_values(total == 0 ? 0 : reciprocal(total));
    const f32 results[] = {values.x, values.y, values.z, values.w};
    const covey_heads_output out = to.out;
    const int left = to.v_dim - element;
    const bool has_lse = element == 0 && (to.lse.data || to.remainder);
    Element *place = in_global_memory(static_cast<Element *>(out.data)) + token * out.token_stride +
                     head * out.head_stride + element * out.dim_stride;
#pragma unroll
    for (int at = 0; at < 4; ++at, place += out.dim_stride) {
      if (at < left) *place = Element(results[at]);
    }
    if (!has_lse) return;
    const f32 rest = log(total), lse = largest + rest;
    if (to.lse.data)
      static_cast<f32 *>(to.lse.data)[head * to.lse.row_stride + token * to.lse.col_stride] = lse;
    if (to.remainder)
      to.remainder[int64_t{head} * to.remainder_stride + token] =
          isinf(lse) ? 0 : (largest - lse) + rest;
  }
};
