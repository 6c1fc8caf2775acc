/* What both of attention's passes work on: tiles of rows, and their scores against blocks of keys.
 */
#ifndef COVEY_CPU_ATTENTION_TILE_H
#define COVEY_CPU_ATTENTION_TILE_H

#include "base/attention_call.h"
#include "cpu/multiply.h"

/* Of queries or of keys. */
typedef covey_key_range covey_cpu_span;

/* The tokens of a problem that attend to each other: in a list, all of them. Below, tokens count
 * from the sequence's start. */
typedef struct covey_cpu_sequence {
  const covey_attention_call *call;
  const covey_attention_problem *problem;
  int32_t first_query, queries, first_key, keys;
} covey_cpu_sequence;

/* Up to COVEY_CPU_TILE rows that share a KV head: successive queries of one head, or successive
 * heads of one query. */
typedef struct covey_cpu_rows {
  const covey_cpu_sequence *sequence;
  int32_t query, head; /* Of the first row. */
  int32_t kv_head, count;
  bool across_heads;
} covey_cpu_rows;

/* The index-th tile of the rows that `queries` have under one KV head. Past the last, it has none.
 */
covey_cpu_rows covey_cpu_rows_at(const covey_cpu_sequence *sequence, covey_cpu_span queries,
                                 int32_t kv_head, int64_t index);

static inline int32_t covey_cpu_query_of(const covey_cpu_rows *rows, int row) {
  return rows->query + (rows->across_heads ? 0 : row);
}

/* Where a row starts in an array of the whole problem's that has these strides. */
static inline int64_t covey_cpu_row_start(const covey_cpu_rows *rows, int row, int64_t token_stride,
                                          int64_t head_stride) {
  return (rows->sequence->first_query + covey_cpu_query_of(rows, row)) * token_stride +
         (rows->head + (rows->across_heads ? row : 0)) * head_stride;
}

static inline covey_cpu_span covey_cpu_keys_seen(const covey_cpu_rows *rows, int row) {
  const covey_cpu_sequence *s = rows->sequence;
  return covey_keys_seen(s->call->mask, s->queries, s->keys, covey_cpu_query_of(rows, row));
}

/* Some row sees each of these keys, and none sees another. */
static inline covey_cpu_span covey_cpu_keys_of_tile(const covey_cpu_rows *rows) {
  return (covey_cpu_span){covey_cpu_keys_seen(rows, 0).first,
                          covey_cpu_keys_seen(rows, rows->count - 1).end};
}

/* Up to COVEY_CPU_TILE keys. */
static inline covey_cpu_span covey_cpu_block_from(int32_t first, int32_t end) {
  return (covey_cpu_span){first, (int32_t)covey_min(first + COVEY_CPU_TILE, end)};
}

/* Lines along the dim, of an array that has elements: one for each row, or each key from `key` on.
 */
covey_cpu_operand covey_cpu_row_lines(const covey_cpu_rows *rows, covey_heads_input input);
covey_cpu_operand covey_cpu_key_lines(const covey_cpu_rows *rows, covey_heads_input input,
                                      int32_t key);

/* In `memory`, the dot product of each row of `of_rows` with each of the block's keys of `of_keys`.
 */
covey_cpu_sums covey_cpu_dot_products(const covey_cpu_rows *rows, covey_heads_input of_rows,
                                      covey_cpu_span block, covey_heads_input of_keys, int64_t dim,
                                      void *memory, covey_cpu_scratch *scratch);

/* sums += factors `of_keys`, where `factors` has a column for each key from `key` on. */
void covey_cpu_sum_over_keys(const covey_cpu_rows *rows, const covey_cpu_sums *factors,
                             covey_heads_input of_keys, int32_t key, const covey_cpu_sums *sums,
                             covey_cpu_scratch *scratch);

static inline double covey_cpu_score(double product, double scale, double softcap) {
  return softcap > 0 ? softcap * tanh(scale / softcap * product) : scale * product;
}

#endif
