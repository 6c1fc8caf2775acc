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

/* What one head of one query has beside its products. */
typedef struct row_changes {
  const char *bias; /* Its first key's, or null. */
  double slope;
  int64_t place;
  uint32_t dropout_word;
} row_changes;

/* Beside a bias this large, no precision holds anything of the product. */
#define ABSORBING_BIAS 1e30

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
  double *weights; /* [keys]: the latest row's scores, where it has them in reach. */
  double longest_key, longest_value, scale;
  uint32_t *key_words; /* [keys], or null without dropout. */
  allowance may;
} kv_reference;

kv_reference reference_open(const attention_call *call, const attention *a, int64_t kv_head);
void reference_close(kv_reference *kv);

row_changes reference_changes(const kv_reference *kv, int64_t query, int64_t head);

typedef struct bounded {
  double value, error;
} bounded;

/* What is added to a key's capped score, or -infinity if a mask hides the key. */
bounded reference_addend(const kv_reference *kv, const row_changes *row, int64_t key);

/* What dropout multiplies a weight by; and the same for a weight that it keeps. */
double reference_dropout(const kv_reference *kv, const row_changes *row, int64_t key);
static inline double reference_gain(const attention_call *call) {
  return 1 / (1 - call->options.dropout);
}

bool reference_sees_a_key(const kv_reference *kv, int64_t query, int64_t head);

/* -infinity for none. */
double reference_sink(const attention *a, const arena *memory, int64_t head);

allowance reference_allowance(const attention_call *call);

/* The relative error of a sum of so many terms, with a few steps for exponentials and for merging
 * blocks. */
double reference_sum_error(const attention_call *call, int64_t terms);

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
  double greatest, log_total, sum_tolerance; /* lse in two parts, for lse plus its remainder. */
} expected_row;

void reference_row(const kv_reference *kv, int64_t query, int64_t head, expected_row *row);

#endif
