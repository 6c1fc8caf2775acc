/* Attention in f64, one query at a time, with bounds on the library's rounding errors. */
#ifndef TESTS_ATTENTION_REFERENCE_H
#define TESTS_ATTENTION_REFERENCE_H

#include "support/attention/call.h"

/* The keys from `first` up to `end`. */
typedef struct key_range {
  int64_t first, end;
} key_range;

key_range keys_seen(const covey_attention_options *options, const attention *a, int64_t query);

double reference_dot(const double *x, const double *y, int64_t count);

/* Relative errors that a back end is allowed. */
typedef struct allowance {
  double step;        /* Of one operation: a whole last place, since tensor cores truncate. */
  double tanh;        /* The GPU's fast tanh has 11 bits. */
  double weight;      /* Tensor cores take the weights in the inputs' dtype... */
  double tiny_weight; /* ...where those below the normal range have this absolute error. */
} allowance;

/* One KV head of one member, unpacked. */
typedef struct kv_reference {
  const attention_call *call;
  const attention *a;
  double *k, *v;   /* [keys][dim] and [keys][v_dim] */
  double *weights; /* [keys]: the latest row's exp(s - greatest s), where it sees them. */
  double longest_key, longest_value, scale;
  allowance may;
} kv_reference;

kv_reference reference_open(const attention_call *call, const attention *a, int64_t kv_head);
void reference_close(kv_reference *kv);

/* The relative error of a sum of so many terms, with a few steps for exponentials and for merging
 * blocks. */
double reference_sum_error(const kv_reference *kv, int64_t terms);

/* *sum += term, where *lost makes up for the roundings so far. */
static inline void reference_add(double *sum, double *lost, double term) {
  double before = *sum, corrected = term + *lost;
  *sum = before + corrected;
  *lost = corrected - (*sum - before);
}

/* Each band of a check unpacks all keys, and may walk all queries, so long members have few. */
static inline int64_t reference_most_bands(const attention *a) {
  return (1 << 19) / (a->queries + a->keys + 1) + 1;
}

typedef struct expected_row {
  double out[COVEY_MAX_HEAD_DIM], out_tolerance[COVEY_MAX_HEAD_DIM];
  double lse, lse_tolerance;
} expected_row;

/* For a query that sees at least one key. */
void reference_row(const kv_reference *kv, int64_t query, int64_t head, expected_row *row);

#endif
