/* The warps that load the Hopper backward kernel's columns, and its queries' terms. */
#pragma once

#include "kernels/attention/query_terms.cuh"
#include "kernels/attention/sm90_block.cuh"

DEVICE float2 in_bits(QueryTerms<f32> terms) {
  return {terms.lse * f32(COVEY_LOG2_E), terms.delta};
}

/* Whether the roundings of an lse in bits could put a weight noticeably above 1. */
DEVICE bool is_large_lse(f32 lse) {
  return !Softmax<f32>::is_modest(lse) && lse > MINUS_INFINITY<f32>;
}

/* Calls load(record, head, first column, columns, ring) for each head of each tile's columns. */
template <class Shared, class Load>
DEVICE void for_all_columns(const covey_attention_table &table, Shared &shared, Load load) {
  typename Shared::KeyRing ring;
  for (uint32_t index = 0; const covey_attention_tile *tile = posted_tile(shared, index); ++index) {
    const covey_backward_record &record = *covey_backward_of(&record_of(table, tile->sequence));
    const int first = tile->sequence.first_key + tile->keys.first,
              count = tile->keys.end - tile->keys.first;
    const int first_head = tile->kv_head / Shared::PIECES * record.column_heads;
#pragma unroll 1
    for (int head = first_head; head < first_head + record.column_heads; ++head)
      load(record, head, first, count, ring);
  }
}

/* By one thread. The maps end at the tile's last column, so the zeros after it keep other rows' NaN
 * out. */
template <class Shared>
DEVICE void load_columns(const covey_attention_table &table, Shared &shared) {
  for_all_columns(
      table, shared,
      [&](const covey_backward_record &record, int head, int first, int count, auto &ring) {
        const covey_attention_record &r = record.first;
        const MappedTokens operands[] = {{table, r.maps[COVEY_MAP_K], r.k, head, first, count},
                                         {table, r.maps[COVEY_MAP_V], r.v, head, first, count}};
#pragma unroll 1
        for (int step = 0; step == 0 || step * Shared::KEYS < count; ++step) {
#pragma unroll
          for (const MappedTokens &operand : operands) {
            shared.wait_until_empty(ring);
            shared.load_step(operand, step, ring.take());
          }
        }
      });
}

/* By a warp, where the columns are queries. Their terms count as part of a step's second stage. */
template <class Element, class Shared>
DEVICE void load_column_terms(const covey_attention_table &table, Shared &shared) {
  for_all_columns(
      table, shared,
      [&](const covey_backward_record &record, int head, int first, int count, auto &ring) {
        /* This warp waits for each step's terms in turn, which main memory would make too slow. */
        for (int column = 32 * lane_index(); column < count && record.deltas; column += 32 * 32) {
          const covey_output &lse = record.first.lse;
          prefetch_to_l2(static_cast<const f32 *>(lse.data) + head * lse.row_stride +
                         (first + column) * lse.col_stride);
          prefetch_to_l2(static_cast<const f32 *>(record.deltas) +
                         int64_t{head} * record.first.keys + first + column);
        }
#pragma unroll 1
        for (int start = 0; start == 0 || start < count; start += Shared::KEYS) {
          QueryTerms<f32> terms[Shared::KEYS / 32];
          read_terms<Element, Shared::KEYS / 32>(terms, record, true, [&](int at) {
            const int column = start + 32 * at + lane_index();
            return Row{first + column, head, column < count};
          });
          ring.take();
          const auto stage = ring.take();
          shared.wait_until_empty(stage);
          bool is_large = false;
#pragma unroll
          for (int at = 0; at < Shared::KEYS / 32; ++at) {
            shared.columns[stage.stage() / 2][32 * at + lane_index()] = in_bits(terms[at]);
            is_large |= is_large_lse(in_bits(terms[at]).x);
          }
          is_large = __any_sync(ALL_LANES, is_large);
          if (lane_index() == 0) shared.has_large_lse[stage.stage() / 2] = is_large;
          __syncwarp();
          release(&shared.full[stage.stage()]);
        }
      });
}

/* By a warp, where the rows are queries. Their terms count as part of the rows. */
template <class Element, class Shared>
DEVICE void load_row_terms(const covey_attention_table &table, Shared &shared) {
  constexpr int COUNT = Shared::BANDS * COVEY_BAND_ROWS / 32;
  for (uint32_t index = 0;; ++index) {
    const covey_attention_tile *tile = posted_tile(shared, index);
    const uint32_t buffer = index % Shared::BUFFERS;
    QueryTerms<f32> terms[COUNT] = {};
    if (tile) {
      const covey_attention_record &record = record_of(table, tile->sequence);
      read_terms<Element, COUNT>(terms, *covey_backward_of(&record), false, [&](int at) {
        return query_of_row(record, *tile, at / 2, at % 2 * 32 + lane_index());
      });
    }
    wait(&shared.out_full[buffer], (index / Shared::BUFFERS + 1) % 2); /* The buffer's last tile. */
#pragma unroll
    for (int at = 0; at < COUNT; ++at)
      shared.row_terms[buffer][32 * at + lane_index()] = in_bits(terms[at]);
    __syncwarp();
    release(&shared.rows_full[buffer]);
    if (!tile) return;
  }
}
