/* What every attention kernel knows of its launch, and of a tile's rows. */
#pragma once

#include "attention/backward_schedule.h"
#include "kernels/common/image.cuh"
#include "kernels/common/offsets.cuh"

/* A table passed by value. */
template <int BYTES>
struct alignas(covey_attention_table) AttentionParameter {
  unsigned char bytes[BYTES];

  DEVICE const covey_attention_table &table() const {
    return *reinterpret_cast<const covey_attention_table *>(bytes);
  }
};

/* Defines the kernel of a row of the registry. It calls run_attention<Element, pass, tile,
 * extras>, which each source has its own of. */
#define DEFINE_ATTENTION_KERNEL(family, variant, threads, shared, bytes, pass, tile, extras)       \
  extern "C" __global__ void __launch_bounds__(                                                    \
      threads, (shared) ? covey_attention_shape_of(pass, tile).blocks_per_multiprocessor : 4)      \
      COVEY_SYMBOL(family, variant)(const __grid_constant__ AttentionParameter<bytes> parameter) { \
    run_attention<COVEY_ELEMENT, (pass), (tile), (extras)>(parameter.table());                     \
  }

DEVICE const covey_attention_record &record_of(const covey_attention_table &table,
                                               const covey_sequence &sequence) {
  return *covey_attention_record_at(&table, sequence.number);
}

template <int KEYS>
DEVICE int steps_of(const covey_attention_tile &tile) {
  return (tile.keys.end - tile.keys.first + KEYS - 1) / KEYS;
}

/* Which of a lane's two rows holds accumulator `at`, and its column less the lane's first. */
DEVICE constexpr int half_of(int at) { return at / 2 % 2; }
DEVICE constexpr int column_of(int at) { return at / 4 * 8 + at % 2; }

/* A row of a band. Its token counts from the sequence's first, and may be past its last. */
struct Row {
  int token, head;
  bool exists;
};

DEVICE Row row_of(const covey_attention_record &record, const covey_attention_tile &tile, int band,
                  int row) {
  const int in_band = covey_token_of_row(&record, row);
  const int token = tile.token + band * record.band_tokens + in_band;
  return {token, tile.head + row - in_band * record.pack,
          in_band < record.band_tokens && token < tile.sequence.queries};
}

/* One of a record's arrays, and the member of the batch that is meant. */
template <class Heads>
struct MemberHeads {
  const Heads &heads;
  const int64_t &member_stride;
  int member;

  /* In elements, to row `token` of one head. */
  DEVICE int64_t offset(int token, int head) const {
    return member * member_stride + token * heads.token_stride + head * heads.head_stride;
  }

  template <class Element>
  DEVICE Element *row_start(int token, int head) const {
    /* NOLINTNEXTLINE(*NullPointerArithm): null only if rows are empty */
    return static_cast<Element *>(heads.data) + offset(token, head);
  }
};

using MemberInput = MemberHeads<covey_heads_input>;
using MemberOutput = MemberHeads<covey_heads_output>;

/* The arrays of one sequence's record. `which` is 0 or 1, for the first or second of a pair. */
struct Operands {
  const covey_attention_table &table;
  const covey_attention_record &record;
  int member;

  DEVICE MemberInput rows(int which = 0) const {
    return {which ? backward().second : record.q, which ? backward().strides.second : strides().q,
            member};
  }
  DEVICE MemberInput columns(int which) const {
    return {which ? record.v : record.k, which ? strides().v : strides().k, member};
  }
  DEVICE MemberOutput output(int which = 0) const {
    return {which ? backward().second_gradient : record.out,
            which ? backward().strides.second_gradient : strides().out, member};
  }
  DEVICE MemberInput result() const {
    return {backward().result, backward().strides.result, member};
  }

  /* Of a query in lse or its gradient. */
  template <class Matrix>
  DEVICE int64_t place_in(const Matrix &matrix, int64_t member_stride, Row query) const {
    return member * member_stride + query.head * matrix.row_stride +
           query.token * matrix.col_stride;
  }

  /* A head's number in deltas and q_sums. */
  DEVICE int64_t scratch_head(int head) const {
    return int64_t{member} * backward().scratch_heads + head;
  }

  /* The member's part of one of the covey_score_arrays, or null if the call has none. */
  template <class Value>
  DEVICE Value *own(covey_member_array covey_score_arrays::*which, int size = sizeof(Value)) const {
    if (!table.arrays_at) return nullptr;
    const covey_member_array &array = arrays().*which;
    if (!array.data) return nullptr;
    return in_global_memory(reinterpret_cast<Value *>(static_cast<char *>(array.data) +
                                                      member * array.member_stride * size));
  }

  /* A head's sink or slope, or else `absent`. */
  template <class Accum>
  DEVICE Accum of_head(covey_member_array covey_score_arrays::*which, covey_dtype dtype, int head,
                       Accum absent) const {
    const char *values = own<const char>(which, covey_dtype_size(dtype));
    if (!values) return absent;
    return with_element_mostly_f32(dtype, [&](auto element) {
      return static_cast<Accum>(static_cast<Accumulator<decltype(element)>>(
          reinterpret_cast<const decltype(element) *>(values)[head]));
    });
  }

  DEVICE const covey_score_arrays &arrays() const { return *covey_arrays_after(&table, &record); }
  DEVICE const covey_backward_record &backward() const { return *covey_backward_of(&record); }
  DEVICE const covey_record_strides &strides() const { return table.strides; }
};

DEVICE Operands operands_of(const covey_attention_table &table, const covey_sequence &sequence) {
  return {table, record_of(table, sequence), sequence.number};
}

/* A band's row, with its token counted from the record's first. */
DEVICE Row row_in_record(const covey_attention_record &record, const covey_attention_tile &tile,
                         int band, int at) {
  const Row row = row_of(record, tile, band, at);
  return {tile.sequence.first_query + row.token, row.head, row.exists};
}
