/* The two numbers that the backward pass needs of each query: its lse and its delta. */
#pragma once

#include "kernels/attention/scores.cuh"

/* Lane `lane`'s part of d_out . out, where LANES lanes share a row. */
template <class Element, int LANES>
DEVICE Accumulator<Element> dot_part(const covey_backward_record &record,
                                     const covey_heads_input &d_out, int token, int head,
                                     int lane) {
  using Accum = Accumulator<Element>;
  constexpr int CHUNK = 16 / sizeof(Element);
  const Element *a = in_global_memory(row_start<const Element>(d_out, token, head));
  const Element *b = in_global_memory(row_start<const Element>(record.result, token, head));
  const int length = record.first.v_dim;
  Accum sum = 0;
  if (d_out.dim_stride == 1 && record.result.dim_stride == 1 && length % CHUNK == 0 &&
      (reinterpret_cast<uintptr_t>(a) | reinterpret_cast<uintptr_t>(b)) % 16 == 0) {
#pragma unroll 2
    for (int at = lane * CHUNK; at < length; at += LANES * CHUNK) {
      const uint4 words[2] = {*reinterpret_cast<const uint4 *>(a + at),
                              *reinterpret_cast<const uint4 *>(b + at)};
      Element values[2][CHUNK];
      memcpy(values, words, sizeof values);
#pragma unroll
      for (int i = 0; i < CHUNK; ++i) sum = fma(Accum(values[0][i]), Accum(values[1][i]), sum);
    }
  } else {
#pragma unroll 1
    for (int at = lane; at < length; at += LANES)
      sum = fma(Accum(a[at * d_out.dim_stride]), Accum(b[at * record.result.dim_stride]), sum);
  }
  return sum;
}

/* Of an array that is heads by queries. */
template <class Accum, class Matrix>
DEVICE Accum query_value(const Matrix &matrix, int token, int head) {
  return in_global_memory(static_cast<const Accum *>(
      matrix.data))[head * matrix.row_stride + token * matrix.col_stride];
}

template <class Accum>
DEVICE Accum delta_of(const covey_backward_record &record, Accum dot, int token, int head) {
  return record.d_lse.data ? dot - query_value<Accum>(record.d_lse, token, head) : dot;
}

/* The terms of COUNT queries, of which query_at(i) gives each, with its token counted from the
 * record's first. Zeros for one that does not exist. */
template <class Element, int COUNT, class QueryAt>
DEVICE void read_terms(QueryTerms<Accumulator<Element>> *terms, const covey_backward_record &record,
                       bool rows_are_keys, QueryAt query_at) {
  using Accum = Accumulator<Element>;
  const covey_input deltas = {record.deltas,
                              rows_are_keys ? record.first.keys : record.first.queries, 1};
  /* No branch comes between these loads, so that their latencies overlap. */
#pragma unroll
  for (int at = 0; at < COUNT; ++at) {
    const Row query = query_at(at);
    terms[at].lse =
        query.exists ? query_value<Accum>(record.first.lse, query.token, query.head) : 0;
    terms[at].delta =
        query.exists && deltas.data ? query_value<Accum>(deltas, query.token, query.head) : 0;
  }
  if (deltas.data) return;
#pragma unroll
  for (int at = 0; at < COUNT; ++at) {
    const Row query = query_at(at);
    if (!query.exists) continue;
    const Accum dot = dot_part<Element, 1>(record, rows_are_keys ? record.first.v : record.second,
                                           query.token, query.head, 0);
    terms[at].delta = delta_of(record, dot, query.token, query.head);
  }
}

/* A band's row, as read_terms wants it. */
DEVICE Row query_of_row(const covey_attention_record &record, const covey_attention_tile &tile,
                        int band, int at) {
  const Row row = row_of(record, tile, band, at);
  return {tile.sequence.first_query + row.token, row.head, row.exists};
}
