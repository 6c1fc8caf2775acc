/* The two numbers that the backward pass needs of each query: its lse and its delta. */
#pragma once

#include "kernels/attention/softmax.cuh"
#include "schedule/attention_backward.h"

template <class Sum>
struct QueryTerms {
  Sum lse, delta;
};

/* Lane `lane`'s part of d_out . out, where LANES lanes share a row. */
template <class Element, int LANES>
DEVICE Real<Element> dot_part(const covey_backward_record &record, const covey_heads_input &d_out,
                              int token, int head, int lane) {
  using Sum = Real<Element>;
  constexpr int CHUNK = 16 / sizeof(Element);
  const Element *a = in_global_memory(row_start<const Element>(d_out, token, head));
  const Element *b = in_global_memory(row_start<const Element>(record.result, token, head));
  const int length = record.first.v_dim;
  Sum sum = 0;
  if (d_out.dim_stride == 1 && record.result.dim_stride == 1 && length % CHUNK == 0 &&
      (reinterpret_cast<uintptr_t>(a) | reinterpret_cast<uintptr_t>(b)) % 16 == 0) {
#pragma unroll 2
    for (int at = lane * CHUNK; at < length; at += LANES * CHUNK) {
      const uint4 words[2] = {*reinterpret_cast<const uint4 *>(a + at),
                              *reinterpret_cast<const uint4 *>(b + at)};
      Element values[2][CHUNK];
      memcpy(values, words, sizeof values);
#pragma unroll
      for (int i = 0; i < CHUNK; ++i) sum = fma(Sum(values[0][i]), Sum(values[1][i]), sum);
    }
  } else {
#pragma unroll 1
    for (int at = lane; at < length; at += LANES)
      sum = fma(Sum(a[at * d_out.dim_stride]), Sum(b[at * record.result.dim_stride]), sum);
  }
  return sum;
}

/* Of an array that is heads by queries. */
template <class Sum, class Matrix>
DEVICE Sum query_value(const Matrix &matrix, int token, int head) {
  return in_global_memory(
      static_cast<const Sum *>(matrix.data))[head * matrix.row_stride + token * matrix.col_stride];
}

template <class Sum>
DEVICE Sum delta_of(const covey_backward_record &record, Sum dot, int token, int head) {
  return record.d_lse.data ? dot - query_value<Sum>(record.d_lse, token, head) : dot;
}

/* Zeros unless the query exists. `token` counts from the record's first. */
template <class Element>
DEVICE QueryTerms<Real<Element>> query_terms(const covey_backward_record &record,
                                             bool rows_are_keys, bool exists, int token, int head) {
  using Sum = Real<Element>;
  if (!exists) return {0, 0};
  const Sum lse = query_value<Sum>(record.first.lse, token, head);
  const int64_t queries = rows_are_keys ? record.first.keys : record.first.queries;
  if (record.deltas)
    return {lse, query_value<Sum>(covey_input{record.deltas, queries, 1}, token, head)};
  const Sum dot =
      dot_part<Element, 1>(record, rows_are_keys ? record.first.v : record.second, token, head, 0);
  return {lse, delta_of(record, dot, token, head)};
}

/* Of a band's row, where the rows are queries. */
template <class Element>
DEVICE QueryTerms<Real<Element>> terms_of_row(const covey_attention_record &record,
                                              const covey_attention_tile &tile, int band, int at) {
  const Row row = row_of(record, tile, band, at);
  return query_terms<Element>(*covey_backward_of(&record), false, row.exists,
                              tile.sequence.first_query + row.token, row.head);
}
