/* The check of a packed batch's offsets and used keys, as faults.cuh takes it. */
#pragma once

#include "attention/backward_schedule.h"
#include "kernels/common/faults.cuh"

/* Each pass spoils what it would have written. PIECES is covey_pieces_of the kernel. */
template <class Element, bool IS_FORWARD, int PIECES = 1>
struct PackingCheck {
  const covey_attention_table &table;

  DEVICE int64_t count() const { return table.packing.queries.count; }

  /* The call's first pass reports for all. */
  DEVICE uint64_t *error_flag() const { return table.follows ? nullptr : table.error_flag; }

  DEVICE uint64_t report_at(int64_t index) const {
    return covey_packing_report(&table.packing, index);
  }

  DEVICE void spoil_outputs(NanFiller filler) const {
    const covey_attention_record &record = *covey_attention_record_at(&table, 0);
    const int64_t heads = record.head_sets * record.pack / PIECES;
    const auto fill = [&](const covey_heads_output &to, int dim) {
      constexpr int SIZE = sizeof(Element);
      filler.fill(to.data, SIZE, {heads, SIZE * to.head_stride},
                  {record.queries, SIZE * to.token_stride}, {dim, SIZE * to.dim_stride});
    };
    constexpr int SUM = sizeof(Accumulator<Element>);
    fill(record.out, IS_FORWARD ? record.v_dim : record.dim);
    if constexpr (IS_FORWARD) {
      filler.fill(record.lse.data, SUM, {1, 0}, {heads, SUM * record.lse.row_stride},
                  {record.queries, SUM * record.lse.col_stride});
    } else if (table.rows_are_keys) {
      const covey_backward_record &backward = *covey_backward_of(&record);
      const int64_t pitch = covey_q_sums_pitch(record.dim);
      fill(backward.second_gradient, record.v_dim);
      filler.fill(backward.q_sums, SUM, {1, 0},
                  {heads * backward.column_heads * record.keys, SUM * pitch}, {pitch, SUM});
    }
  }
};
