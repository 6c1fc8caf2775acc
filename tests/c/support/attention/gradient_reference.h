/* Attention's gradients in f64, one pair of a query and a key at a time, with bounds on the
 * library's rounding errors. It takes out and lse as they are stored, as the library does. */
#ifndef TESTS_ATTENTION_GRADIENT_REFERENCE_H
#define TESTS_ATTENTION_GRADIENT_REFERENCE_H

#include "support/attention/reference.h"

/* One head of one query, unpacked. */
typedef struct query_reference {
  double q[COVEY_MAX_HEAD_DIM], d_out[COVEY_MAX_HEAD_DIM];
  double lse, remainder, delta; /* delta = d_out . out - d_lse */
  row_changes changes;
  double score_error, difference_error;
} query_reference;

void reference_query(const kv_reference *kv, int64_t query, int64_t head, query_reference *row);

/* d_v gains weight * d_out, d_q gains d_product * k, d_k gains d_product * q, and d_bias gains
 * d_score. A key that a mask hides has no terms. */
typedef struct pair_terms {
  bool is_hidden;
  bounded weight, d_product, d_score;
} pair_terms;

pair_terms reference_pair(const kv_reference *kv, const query_reference *row, int64_t key);

/* Over all of the attention's queries. */
bounded reference_d_sink(const attention_call *call, const attention *a, int64_t head);

/* A row of a gradient that is being summed, in 3 * dim zeroed doubles. */
typedef struct row_sum {
  int64_t dim, terms;
  double *values, *errors, *lost;
} row_sum;

void row_sum_add(row_sum *sum, const kv_reference *kv, bounded factor, const double *x,
                 int64_t most_terms);

/* Of element d, once it is rounded to `dtype`. */
double row_sum_tolerance(const row_sum *sum, covey_dtype dtype, int64_t d);

#endif
