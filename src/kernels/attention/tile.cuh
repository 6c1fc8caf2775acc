/* What every attention kernel knows of its launch, and of a tile's rows. */
#pragma once

#include "attention/backward_schedule.h"
#include "kernels/common/offsets.cuh"

/* A table passed by value. */
template <int BYTES>
struct alignas(covey_attention_table) AttentionParameter {
  unsigned char bytes[BYTES];

  DEVICE const covey_attention_table &table() const {
    return *reinterpret_cast<const covey_attention_table *>(bytes);
  }
};

DEVICE const covey_attention_record &record_of(const covey_attention_table &table,
                                               const covey_sequence &sequence) {
  return *covey_attention_record_at(&table, sequence.record);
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

/* Row `token` of one head. */
template <class Element, class Heads>
DEVICE Element *row_start(const Heads &heads, int token, int head) {
  /* NOLINTNEXTLINE(*NullPointerArithm): null only if rows are empty */
  return static_cast<Element *>(heads.data) + token * heads.token_stride + head * heads.head_stride;
}
