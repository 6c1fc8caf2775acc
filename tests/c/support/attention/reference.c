#include "support/attention/reference.h"

#include <stdlib.h>

#include "support/check.h"
#include "support/long_sums.h"

key_range keys_seen(const covey_attention_options *options, const attention *a, int64_t query) {
  int64_t place = options->anchor == COVEY_TOP_LEFT ? query : query + a->keys - a->queries;
  int64_t left = options->window_left, right = options->causal ? 1 : options->window_right;
  return (key_range){left > 0 && left <= place ? place + 1 - left : 0,
                     right > 0 && right < a->keys - place ? place + right : a->keys};
}

double reference_dot(const double *x, const double *y, int64_t count) {
  enum { LANES = 8 }; /* Separate sums, so that the loop is vectorised. */
  double sums[LANES] = {0}, total = 0;
  int64_t i = 0;
  for (; i + LANES <= count; i += LANES)
    for (int lane = 0; lane < LANES; lane++) sums[lane] += x[i + lane] * y[i + lane];
  for (; i < count; i++) total += x[i] * y[i];
  for (int lane = 0; lane < LANES; lane++) total += sums[lane];
  return total;
}

static allowance allowance_of(const attention_call *call) {
  const dtype_facts *facts = facts_of(call->options.dtype);
  double step = call->options.dtype == COVEY_F64 ? 0x1p-52 : 0x1p-23;
  if (facts->size > 2 || call->memory->device->backend == COVEY_BACKEND_CPU)
    return (allowance){step, 4 * step, 0, 0x1p-126};
  return (allowance){step, 0x1p-11, facts->roundoff,
                     facts->roundoff * facts->smallest_normal + 0x1p-126};
}

kv_reference reference_open(const attention_call *call, const attention *a, int64_t kv_head) {
  kv_reference kv = {.call = call, .a = a, .may = allowance_of(call)};
  kv.scale = call->options.has_scale ? call->options.scale : a->dim ? 1 / sqrt((double)a->dim) : 0;
  kv.k = must_resize(NULL, (size_t)(a->keys * (a->dim + a->v_dim + 1) + 1) * sizeof(double));
  kv.v = kv.k + a->keys * a->dim;
  kv.weights = kv.v + a->keys * a->v_dim;
  matrix k = heads_at(&a->k, kv_head), v = heads_at(&a->v, kv_head);
  for (int64_t j = 0; j < a->keys; j++) {
    double *key = kv.k + j * a->dim, *value = kv.v + j * a->v_dim;
    matrix_load_row(&k, call->memory, call->memory->before, j, key);
    matrix_load_row(&v, call->memory, call->memory->before, j, value);
    kv.longest_key = fmax(kv.longest_key, sqrt(reference_dot(key, key, a->dim)));
    kv.longest_value = fmax(kv.longest_value, sqrt(reference_dot(value, value, a->v_dim)));
  }
  return kv;
}

void reference_close(kv_reference *kv) { free(kv->k); }

double reference_sum_error(const kv_reference *kv, int64_t terms) {
  covey_dtype dtype = kv->call->options.dtype;
  sum_kind kind = {.backend = kv->call->memory->device->backend, .in = dtype, .out = dtype};
  return (double)(rounding_steps(kind, terms) + 16) * kv->may.step;
}

/* Leaves the scores in kv->weights, and returns a bound on the error of each. */
static double score_keys(const kv_reference *kv, const double *q, key_range seen) {
  int64_t dim = kv->a->dim;
  double scale = kv->scale, cap = kv->call->options.softcap, largest = 0;
  for (int64_t j = seen.first; j < seen.end; j++) {
    double score = scale * reference_dot(q, kv->k + j * dim, dim);
    kv->weights[j] = score = cap > 0 ? cap * tanh(score / cap) : score;
    if (fabs(score) > largest) largest = fabs(score);
  }
  allowance may = kv->may;
  double size = fabs(scale) * sqrt(reference_dot(q, q, dim)) * kv->longest_key;
  /* The sum's steps; then scaling, the change to base 2 and subtracting the greatest score. */
  return (double)(dim + 8) * may.step * size + (cap > 0 ? may.tanh * largest : 0);
}

void reference_row(const kv_reference *kv, int64_t query, int64_t head, expected_row *row) {
  const attention *a = kv->a;
  key_range seen = keys_seen(&kv->call->options, a, query);
  double q[COVEY_MAX_HEAD_DIM];
  matrix queries = heads_at(&a->q, head);
  matrix_load_row(&queries, kv->call->memory, kv->call->memory->before, query, q);
  double score_error = score_keys(kv, q, seen), greatest = -(double)INFINITY, total = 0;
  for (int64_t j = seen.first; j < seen.end; j++)
    if (kv->weights[j] > greatest) greatest = kv->weights[j];

  double sums[COVEY_MAX_HEAD_DIM], sizes[COVEY_MAX_HEAD_DIM], lost[COVEY_MAX_HEAD_DIM],
      lost_weight = 0;
  int64_t v_dim = a->v_dim;
  for (int64_t d = 0; d < v_dim; d++) sums[d] = sizes[d] = lost[d] = 0;
  for (int64_t j = seen.first; j < seen.end; j++) {
    double weight = kv->weights[j] = exp(kv->weights[j] - greatest);
    const double *v = kv->v + j * v_dim;
    reference_add(&total, &lost_weight, weight);
    for (int64_t d = 0; d < v_dim; d++) {
      reference_add(&sums[d], &lost[d], weight * v[d]);
      sizes[d] += weight * fabs(v[d]);
    }
  }

  allowance may = kv->may;
  double keys = (double)(seen.end - seen.first);
  double sum_error = score_error + reference_sum_error(kv, seen.end - seen.first);
  row->lse = greatest + log(total);
  row->lse_tolerance = sum_error + 4 * may.step * (fabs(greatest) + log(total));
  const dtype_facts *out = facts_of(kv->call->options.dtype);
  for (int64_t d = 0; d < v_dim; d++) {
    /* Where weights can be tiny, V's elements are at most 1. */
    double drift = ((2 * sum_error + may.weight) * sizes[d] + keys * may.tiny_weight) / total;
    row->out[d] = sums[d] / total;
    row->out_tolerance[d] =
        drift + out->roundoff * (fabs(row->out[d]) + drift + out->smallest_normal);
  }
}
