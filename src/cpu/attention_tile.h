/* What both of attention's passes work on: tiles of rows, and their scores against blocks of keys.
 */
#ifndef COVEY_CPU_ATTENTION_TILE_H
#define COVEY_CPU_ATTENTION_TILE_H

#include "cpu/long_sum.h"

/* The tokens of a problem that attend to each other: in a list, all of them. Below, tokens count
 * from the sequence's start. */
typedef struct covey_cpu_sequence {
  const covey_attention_call *call;
  const covey_attention_problem *problem;
  const covey_attention_gradients *gradients; /* Null in the forward pass. */
  int32_t first_query, queries, first_key, keys;
  const covey_cpu_kernels *kernels;
  const covey_cpu_pair_kernel *pairs; /* Null if the dtype has none. */
  covey_cpu_scratch *scratch;         /* Of the worker that is looking at it. */
} covey_cpu_sequence;

/* Up to COVEY_CPU_QUERY_ROWS rows that share a KV head: successive queries of one head, or
 * successive heads of one query. */
typedef struct covey_cpu_rows {
  const covey_cpu_sequence *sequence;
  int32_t query, head; /* Of the first row. */
  int32_t kv_head, count;
  bool across_heads;
} covey_cpu_rows;

/* How many tiles of rows `queries` have under one KV head, and the index-th of them. */
int64_t covey_cpu_row_tiles(const covey_cpu_sequence *sequence, covey_cpu_span queries);
covey_cpu_rows covey_cpu_rows_at(const covey_cpu_sequence *sequence, covey_cpu_span queries,
                                 int32_t kv_head, int64_t index);

static inline covey_cpu_span covey_cpu_keys_seen(const covey_cpu_rows *rows, int row) {
  const covey_cpu_sequence *s = rows->sequence;
  return covey_keys_seen(s->call->scores.mask, s->queries, s->keys,
                         rows->query + (rows->across_heads ? 0 : row));
}

/* Some row sees each of these keys, and none sees another. */
static inline covey_cpu_span covey_cpu_keys_of_tile(const covey_cpu_rows *rows) {
  return (covey_cpu_span){covey_cpu_keys_seen(rows, 0).first,
                          covey_cpu_keys_seen(rows, rows->count - 1).end};
}

/* Up to COVEY_CPU_BLOCK_KEYS keys. */
static inline covey_cpu_span covey_cpu_block_from(int32_t first, int32_t end) {
  return (covey_cpu_span){first, (int32_t)covey_min(first + COVEY_CPU_BLOCK_KEYS, end)};
}

/* One of the problem's arrays as a matrix: with a row for each of the tile's, or for each key from
 * `key` on. */
covey_cpu_matrix covey_cpu_of_rows(const covey_cpu_rows *rows, covey_heads_input array);
covey_cpu_matrix covey_cpu_of_keys(const covey_cpu_sequence *sequence, covey_heads_input array,
                                   int32_t kv_head, int32_t key);

/* lse or its gradient as a column. */
covey_cpu_matrix covey_cpu_lse_of_rows(const covey_cpu_rows *rows, covey_input lse);

static inline covey_cpu_sums covey_cpu_sums_in(const covey_cpu_sequence *s, void *memory, int rows,
                                               int64_t cols) {
  return (covey_cpu_sums){covey_cpu_padded(memory, s->kernels->dtype, (int)cols), rows, (int)cols};
}

static inline covey_cpu_long_sums covey_cpu_long_sums_in(const covey_cpu_sequence *s, void *running,
                                                         void *totals, int rows, int64_t cols) {
  return (covey_cpu_long_sums){covey_cpu_sums_in(s, running, rows, cols), totals, false};
}

/* sums = A B, or with `adds`, sums += A B. Any side may be 0, and `ahead` may be null. */
void covey_cpu_multiply(const covey_cpu_sequence *sequence, covey_cpu_matrix a, covey_cpu_matrix b,
                        int64_t depth, const covey_cpu_sums *sums, bool adds,
                        covey_cpu_ahead *ahead);

/* Settles and writes the sums, each row times its factor unless those are null. A factor of 0 gives
 * zeros. */
void covey_cpu_write(const covey_cpu_sequence *sequence, covey_cpu_long_sums *sums,
                     const double *factors, covey_cpu_matrix to);

/* One row of a tile's products with the block of keys that starts at `key`. */
static inline covey_cpu_score_row covey_cpu_score_row_of(const covey_cpu_rows *rows, int row,
                                                         int32_t key,
                                                         const covey_cpu_sums *products,
                                                         double scale) {
  const covey_cpu_span seen = covey_cpu_keys_seen(rows, row);
  return (covey_cpu_score_row){covey_cpu_row_of(products, row),
                               products->cols,
                               {seen.first - key, seen.end - key},
                               scale,
                               &rows->sequence->call->scores};
}

#endif
