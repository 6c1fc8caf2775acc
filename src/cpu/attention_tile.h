/* What all of attention's passes work on: tiles of rows, and their products. */
#ifndef COVEY_CPU_ATTENTION_TILE_H
#define COVEY_CPU_ATTENTION_TILE_H

#include "cpu/attention_sequence.h"
#include "cpu/long_sum.h"

/* `most` rows of a head's sums, or half of that where only so many fit the scratch. */
static inline int32_t covey_cpu_rows_that_fit(const covey_cpu_sequence *s, int32_t most) {
  const int64_t fits = covey_cpu_elements_in(COVEY_CPU_HEAD_BYTES, s->kernels->dtype);
  return s->problem->dim > fits || s->problem->v_dim > fits ? most / 2 : most;
}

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

static inline int32_t covey_cpu_query_of(const covey_cpu_rows *rows, int row) {
  return rows->query + (rows->across_heads ? 0 : row);
}

static inline int32_t covey_cpu_head_of(const covey_cpu_rows *rows, int row) {
  return rows->head + (rows->across_heads ? row : 0);
}

static inline covey_cpu_span covey_cpu_keys_seen(const covey_cpu_rows *rows, int row) {
  return covey_cpu_keys_of_query(rows->sequence, covey_cpu_query_of(rows, row));
}

/* Unless a mask hides it, some row sees each of these keys. None sees another. */
static inline covey_cpu_span covey_cpu_keys_of_tile(const covey_cpu_rows *rows) {
  return (covey_cpu_span){covey_cpu_keys_seen(rows, 0).first,
                          covey_cpu_keys_seen(rows, rows->count - 1).end};
}

/* One of the problem's arrays as a matrix: with a row for each of the tile's, or for each key from
 * `key` on. */
covey_cpu_matrix covey_cpu_of_rows(const covey_cpu_rows *rows, covey_heads_input array);
covey_cpu_matrix covey_cpu_of_keys(const covey_cpu_sequence *sequence, covey_heads_input array,
                                   int32_t kv_head, int32_t key);

/* An array of heads by queries, as a column. */
covey_cpu_matrix covey_cpu_column_of_rows(const covey_cpu_rows *rows, covey_input array);

static inline covey_cpu_matrix covey_cpu_lse_of_rows(const covey_cpu_rows *rows) {
  const covey_output lse = rows->sequence->problem->lse;
  return covey_cpu_column_of_rows(rows, (covey_input){lse.data, lse.row_stride, lse.col_stride});
}

static inline covey_cpu_matrix covey_cpu_remainder_of_rows(const covey_cpu_rows *rows) {
  const covey_attention_problem *p = rows->sequence->problem;
  if (!p->lse_remainder) return (covey_cpu_matrix){0};
  return covey_cpu_column_of_rows(rows, (covey_input){p->lse_remainder, p->queries, 1});
}

/* Rounded as a score is. -infinity for none. */
double covey_cpu_sink_of(const covey_cpu_sequence *sequence, int32_t head);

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

#endif
