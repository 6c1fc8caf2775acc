/* The backward pass's records. Shared by host and device.
 *
 * Its kernels hold a tile of rows and stream columns past it, as the forward pass does:
 *
 *   weights = exp(scale * first(rows) . first(columns) - lse)
 *   slopes  = weights * (second(rows) . second(columns) - delta),  delta = d_out . out - d_lse
 *   gradient of first(rows)  = scale * slopes first(columns)
 *   gradient of second(rows) = weights second(columns)
 *
 * For d_q the rows are (q, d_out) and the columns (k, v). For d_k and d_v the two change places,
 * and so do the record's queries and keys and the sides of the mask and of the bias.
 *
 * All helpers get these records too. Where one writes d_bias or d_sinks, that is the record's out.
 */
#ifndef COVEY_ATTENTION_BACKWARD_SCHEDULE_H
#define COVEY_ATTENTION_BACKWARD_SCHEDULE_H

#include "attention/schedule.h"

enum {
  /* With up to this many keys, few tiles need a query's delta, and each works it out. But one warp
   * does that for all queries of a tile of keys, so those must be few too. */
  COVEY_KEYS_WITHOUT_SCRATCH = 128,
  COVEY_QUERIES_WITHOUT_SCRATCH = 512,
  COVEY_ROWS_WITHOUT_SCRATCH = 1 << 15, /* With more heads of queries, a launch costs less. */
  COVEY_HELPER_THREADS = 128,           /* Of the kernels before and after. */
  COVEY_HELPER_ROWS = 64                /* What a block of theirs takes at a time. */
};

typedef struct __attribute__((aligned(COVEY_TABLE_ALIGNMENT))) covey_backward_record {
  covey_attention_record first; /* q is the rows' first, k and v the columns', out q's gradient. */
  covey_heads_input second;
  covey_heads_output second_gradient; /* Only where the rows are keys. */
  covey_heads_input result;           /* The forward pass's out. */
  covey_input d_lse;
  void *deltas;  /* Scratch, heads by queries; or null. */
  float *q_sums; /* Scratch, as covey_q_sums_at says; or null. */
  double scale;
  /* As in covey_record_strides. */
  struct {
    int64_t second, second_gradient, result, d_lse;
  } strides;
  int32_t members;       /* Of a batch, and otherwise 1. */
  int32_t scratch_heads; /* From one member's deltas and q_sums to the next one's. */
  int32_t column_heads;  /* The heads of columns that each head of rows meets. */
  uint8_t second_map, second_gradient_map;
} covey_backward_record;

COVEY_INLINE const covey_backward_record *covey_backward_of(const covey_attention_record *record) {
  return (const covey_backward_record *)record;
}

/* How many of an array's values along a side are its own, and not repeats. */
COVEY_INLINE int32_t covey_own_length(int64_t stride, int32_t length) {
  return stride ? length : 1;
}

/* The blocks of scores that a helper takes one by one, with the columns' varying fastest. */
typedef struct covey_block_grid {
  int32_t members, heads, rows, columns;
} covey_block_grid;

COVEY_INLINE int64_t covey_blocks_in(covey_block_grid grid) {
  return (int64_t)grid.members * grid.heads * grid.rows * grid.columns;
}

/* Over an array's own elements, in blocks of COVEY_SUMMARY_SIDE rows by `columns`. */
COVEY_INLINE covey_block_grid covey_blocks_of(const covey_score_array *array, int32_t members,
                                              int32_t heads, int32_t queries, int32_t keys,
                                              int columns) {
  const covey_block_grid grid = {
      covey_own_length(array->member_stride, members), covey_own_length(array->head_stride, heads),
      covey_own_length(array->row_stride, (queries + COVEY_SUMMARY_SIDE - 1) / COVEY_SUMMARY_SIDE),
      covey_own_length(array->column_stride, (keys + columns - 1) / columns)};
  return grid;
}

/* The same for the problem of a record whose rows are queries. */
COVEY_INLINE covey_block_grid covey_blocks_of_record(const covey_attention_record *record,
                                                     const covey_score_array *array, int columns) {
  return covey_blocks_of(array, covey_backward_of(record)->members,
                         record->head_sets * record->pack, record->queries, record->keys, columns);
}

COVEY_INLINE covey_score_array covey_d_bias_of(const covey_attention_table *table,
                                               const covey_attention_record *record) {
  const covey_heads_output *out = &record->out;
  const covey_score_array d_bias = {out->data, table->strides.out, out->head_stride,
                                    out->token_stride, out->dim_stride};
  return d_bias;
}

/* The sums of one head of one query. */
COVEY_INLINE int covey_q_sums_pitch(int dim) { return (dim + 15) / 16 * 16; }

/* Sums are heads by sixteens by queries by 16, so that those of a run of queries lie together.
 * Within a 16 they are in the order that lanes hold them: 0 1 8 9, 2 3 10 11, and so on. */
COVEY_INLINE float *covey_q_sums_at(const covey_backward_record *record, int32_t queries,
                                    int64_t head, int sixteen, int32_t query) {
  const int64_t run = head * (covey_q_sums_pitch(record->first.dim) / 16) + sixteen;
  return record->q_sums + 16 * (run * queries + query);
}

#endif
