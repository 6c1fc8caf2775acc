/* The numbers that the backward pass needs of each query: its lse, with what rounding took from
 * that, and its delta. */
#pragma once

#include "kernels/attention/scores.cuh"

/* Lane `lane`'s parts of d_out . out for ROWS tokens from `token` on, where LANES lanes share a
 * row. Only the first `rows` exist, and the others repeat the last. All rows' loads overlap. */
template <class Element, int LANES, int ROWS>
DEVICE void dot_parts(Accumulator<Element> *sums, Operands operands, MemberInput own_d_out,
                      Row first, int rows, int lane) {
  using Accum = Accumulator<Element>;
  constexpr int CHUNK = 16 / sizeof(Element);
  const covey_heads_input &d_out = own_d_out.heads, &out = operands.backward().result;
  const Element *a = in_global_memory(own_d_out.row_start<const Element>(first.token, first.head));
  const Element *b =
      in_global_memory(operands.result().row_start<const Element>(first.token, first.head));
  const int length = operands.record.v_dim;
  const int64_t strides = ROWS > 1 ? d_out.token_stride | out.token_stride : 0;
#pragma unroll
  for (int row = 0; row < ROWS; ++row) sums[row] = 0;
  if (d_out.dim_stride == 1 && out.dim_stride == 1 && (length | strides) % CHUNK == 0 &&
      (reinterpret_cast<uintptr_t>(a) | reinterpret_cast<uintptr_t>(b)) % 16 == 0) {
    constexpr int STEPS_IN_FLIGHT = ROWS > 1 ? 1 : 2;
#pragma unroll STEPS_IN_FLIGHT
    for (int at = lane * CHUNK; at < length; at += LANES * CHUNK) {
      uint4 words[ROWS][2];
#pragma unroll
      for (int row = 0; row < ROWS; ++row) {
        words[row][0] =
            *reinterpret_cast<const uint4 *>(a + min(row, rows - 1) * d_out.token_stride + at);
        words[row][1] =
            *reinterpret_cast<const uint4 *>(b + min(row, rows - 1) * out.token_stride + at);
      }
#pragma unroll
      for (int row = 0; row < ROWS; ++row) {
        Element values[2][CHUNK];
        memcpy(values, words[row], sizeof values);
#pragma unroll
        for (int i = 0; i < CHUNK; ++i)
          sums[row] = fma(Accum(values[0][i]), Accum(values[1][i]), sums[row]);
      }
    }
  } else {
#pragma unroll 1
    for (int at = lane; at < length; at += LANES) {
#pragma unroll
      for (int row = 0; row < ROWS; ++row) {
        sums[row] =
            fma(Accum(a[min(row, rows - 1) * d_out.token_stride + at * d_out.dim_stride]),
                Accum(b[min(row, rows - 1) * out.token_stride + at * out.dim_stride]), sums[row]);
      }
    }
  }
}

/* Of lse or its gradient. */
template <class Accum, class Matrix>
DEVICE Accum query_value(Operands operands, const Matrix &matrix, int64_t member_stride,
                         Row query) {
  return in_global_memory(
      static_cast<const Accum *>(matrix.data))[operands.place_in(matrix, member_stride, query)];
}

template <class Accum>
DEVICE Accum delta_of(Operands operands, Accum dot, Row query) {
  const covey_input &d_lse = operands.backward().d_lse;
  return d_lse.data
             ? dot - query_value<Accum>(operands, d_lse, operands.backward().strides.d_lse, query)
             : dot;
}

/* All of a query's terms but its delta. */
template <class Accum>
DEVICE QueryTerms<Accum> lse_terms(Operands operands, bool rows_are_keys, Row query) {
  const covey_attention_record &record = operands.record;
  const int64_t queries = rows_are_keys ? record.keys : record.queries;
  const Accum *remainders = operands.own<const Accum>(&covey_score_arrays::remainder);
  return {query.exists ? query_value<Accum>(operands, record.lse, operands.strides().lse, query)
                       : 0,
          0, query.exists && remainders ? remainders[query.head * queries + query.token] : 0};
}

/* The terms of COUNT queries, of which query_at(i) gives each, with its token counted from the
 * record's first. Zeros for one that does not exist. HAS_DELTAS if those are sure to be in scratch.
 */
template <class Element, int COUNT, bool HAS_DELTAS = false, class QueryAt>
DEVICE void read_terms(QueryTerms<Accumulator<Element>> *terms, Operands operands,
                       bool rows_are_keys, QueryAt query_at) {
  using Accum = Accumulator<Element>;
  const covey_attention_record &record = operands.record;
  const int64_t queries = rows_are_keys ? record.keys : record.queries;
  const auto *deltas = static_cast<const Accum *>(operands.backward().deltas);
  /* No branch comes between these loads, so that their latencies overlap. */
#pragma unroll
  for (int at = 0; at < COUNT; ++at) {
    const Row query = query_at(at);
    terms[at] = lse_terms<Accum>(operands, rows_are_keys, query);
    terms[at].delta =
        query.exists && (HAS_DELTAS || deltas)
            ? in_global_memory(deltas)[operands.scratch_head(query.head) * queries + query.token]
            : 0;
  }
  if constexpr (!HAS_DELTAS) {
    if (deltas) return;
#pragma unroll
    for (int at = 0; at < COUNT; ++at) {
      const Row query = query_at(at);
      if (!query.exists) continue;
      Accum dot;
      dot_parts<Element, 1, 1>(&dot, operands,
                               rows_are_keys ? operands.columns(1) : operands.rows(1), query, 1, 0);
      terms[at].delta = delta_of(operands, dot, query);
    }
  }
}
