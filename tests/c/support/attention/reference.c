/* First, since the tests' types would be shadowed by its local names. */
#include "attention/dropout.h"

#include "support/attention/reference.h"

#include <float.h>
#include <stdlib.h>

#include "support/check.h"
#include "support/long_sums.h"

static int64_t place_of(const covey_attention_options *options, const attention *a, int64_t query) {
  return options->anchor == COVEY_TOP_LEFT ? query : query + a->keys - a->queries;
}

key_range keys_seen(const covey_attention_options *options, const attention *a, int64_t query) {
  int64_t place = place_of(options, a, query);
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

allowance reference_allowance(const attention_call *call) {
  const dtype_facts *facts = facts_of(call->options.dtype);
  double step = call->options.dtype == COVEY_F64 ? 0x1p-52 : 0x1p-23;
  if (facts->size > 2 || call->memory->device->backend == COVEY_BACKEND_CPU)
    return (allowance){step, 4 * step, 0, 0x1p-126};
  return (allowance){step, 0x1p-11, facts->roundoff,
                     facts->roundoff * facts->smallest_normal + 0x1p-126};
}

static uint32_t dropout_word(const kv_reference *kv, int64_t head, int64_t token) {
  const int64_t *addend = kv->call->seed_addend.values;
  const covey_dropout seeded = {.seed = kv->call->options.seed + (addend ? (uint64_t)*addend : 0)};
  return covey_dropout_word(covey_dropout_state(&seeded, kv->a->number), (int32_t)head,
                            (int32_t)token);
}

kv_reference reference_open(const attention_call *call, const attention *a, int64_t kv_head) {
  kv_reference kv = {.call = call, .a = a, .may = reference_allowance(call)};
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
  if (call->options.dropout > 0) kv.key_words = must_allocate((size_t)a->keys, sizeof(uint32_t));
  for (int64_t j = 0; kv.key_words && j < a->keys; j++)
    kv.key_words[j] = dropout_word(&kv, COVEY_HEAD_OF_KEYS, j);
  return kv;
}

void reference_close(kv_reference *kv) {
  free(kv->k);
  free(kv->key_words);
}

row_changes reference_changes(const kv_reference *kv, int64_t query, int64_t head) {
  const attention *a = kv->a;
  const arena *memory = kv->call->memory;
  row_changes row = {.place = place_of(&kv->call->options, a, query)};
  if (matrix_exists(&a->bias.first) && a->keys > 0) {
    matrix bias = heads_at(&a->bias, head);
    row.bias = memory->before + matrix_offset(&bias, memory, query, 0);
  }
  if (matrix_exists(&a->slopes) && a->keys > 0) row.slope = matrix_at(&a->slopes, memory, 0, head);
  if (kv->key_words) row.dropout_word = dropout_word(kv, head, query);
  return row;
}

bounded reference_addend(const kv_reference *kv, const row_changes *row, int64_t key) {
  const bounded hidden = {-(double)INFINITY, 0};
  if (!attention_shows_key(kv->a, kv->call->memory, key)) return hidden;
  double bias = 0, alibi = row->slope * fabs((double)(row->place - key));
  if (row->bias) {
    const matrix *x = &kv->a->bias.first;
    const char *element = row->bias + key * x->col_stride * facts_of(x->dtype)->size;
    bias = !x->is_mask ? element_load(x->dtype, element) : *element ? 0 : hidden.value;
    if (bias == hidden.value) return hidden;
  }
  if (bias < -ABSORBING_BIAS) /* The nearest number that the scores' dtype has. */
    return (bounded){kv->call->options.dtype == COVEY_F64 ? bias : fmax(bias, -(double)FLT_MAX), 0};
  /* Rounding each, their sums, the change to base 2, and subtracting the greatest score. */
  return (bounded){bias - alibi, 6 * kv->may.step * (fabs(bias) + fabs(alibi))};
}

double reference_dropout(const kv_reference *kv, const row_changes *row, int64_t key) {
  if (!kv->key_words) return 1;
  uint32_t product = row->dropout_word * kv->key_words[key];
  return product >= floor(kv->call->options.dropout * 0x1p32) ? reference_gain(kv->call) : 0;
}

bool reference_sees_a_key(const kv_reference *kv, int64_t query, int64_t head) {
  key_range seen = keys_seen(&kv->call->options, kv->a, query);
  row_changes row = reference_changes(kv, query, head);
  for (int64_t j = seen.first; j < seen.end; j++)
    if (reference_addend(kv, &row, j).value != -(double)INFINITY) return true;
  return false;
}

double reference_sink(const attention *a, const arena *memory, int64_t head) {
  return matrix_exists(&a->sinks) ? matrix_at(&a->sinks, memory, 0, head) : -(double)INFINITY;
}

double reference_sum_error(const attention_call *call, int64_t terms) {
  covey_dtype dtype = call->options.dtype;
  sum_kind kind = {.backend = call->memory->device->backend, .in = dtype, .out = dtype};
  return (double)(rounding_steps(kind, terms) + 16) * reference_allowance(call).step;
}

/* Leaves the scores in kv->weights. Returns the greatest, or the sink if that is greater, with a
 * bound on the error of each score that is near enough to weigh. */
static bounded score_keys(const kv_reference *kv, const double *q, const row_changes *row,
                          key_range seen, double sink) {
  int64_t dim = kv->a->dim;
  bool sees = false; /* Otherwise q may be NaN. */
  double scale = kv->scale, cap = kv->call->options.softcap, largest = 0, greatest = sink;
  for (int64_t j = seen.first; j < seen.end; j++) {
    kv->weights[j] = reference_addend(kv, row, j).value;
    if (kv->weights[j] == -(double)INFINITY) continue;
    sees = true;
    double score = scale * reference_dot(q, kv->k + j * dim, dim);
    if (cap > 0) score = cap * tanh(score / cap);
    if (fabs(score) > largest) largest = fabs(score);
    kv->weights[j] += score;
    if (kv->weights[j] > greatest) greatest = kv->weights[j];
  }
  allowance may = kv->may;
  double addend_error = isinf(sink) ? 0 : 4 * may.step * fabs(sink);
  for (int64_t j = seen.first; j < seen.end && (row->bias || row->slope != 0); j++)
    if (kv->weights[j] > greatest - 100)
      addend_error = fmax(addend_error, reference_addend(kv, row, j).error);
  double size = sees ? fabs(scale) * sqrt(reference_dot(q, q, dim)) * kv->longest_key : 0;
  /* The sum's steps; then scaling, the change to base 2 and subtracting the greatest score. */
  return (bounded){greatest, (double)(dim + 8) * may.step * size +
                                 (cap > 0 ? may.tanh * largest : 0) + addend_error};
}

void reference_row(const kv_reference *kv, int64_t query, int64_t head, expected_row *row) {
  const attention *a = kv->a;
  key_range seen = keys_seen(&kv->call->options, a, query);
  row_changes changes = reference_changes(kv, query, head);
  double q[COVEY_MAX_HEAD_DIM], sink = reference_sink(a, kv->call->memory, head);
  heads_load_row(&a->q, kv->call->memory, kv->call->memory->before, query, head, q);
  bounded scores = score_keys(kv, q, &changes, seen, sink);
  double greatest = scores.value, total = isinf(sink) ? 0 : exp(sink - greatest);

  double sums[COVEY_MAX_HEAD_DIM], sizes[COVEY_MAX_HEAD_DIM], lost[COVEY_MAX_HEAD_DIM],
      lost_weight = 0;
  int64_t v_dim = a->v_dim, keys = 0;
  for (int64_t d = 0; d < v_dim; d++) sums[d] = sizes[d] = lost[d] = 0;
  for (int64_t j = seen.first; j < seen.end; j++) {
    if (kv->weights[j] == -(double)INFINITY) continue;
    keys++;
    double weight = exp(kv->weights[j] - greatest);
    const double *v = kv->v + j * v_dim;
    reference_add(&total, &lost_weight, weight);
    weight *= reference_dropout(kv, &changes, j);
    for (int64_t d = 0; d < v_dim; d++) {
      reference_add(&sums[d], &lost[d], weight * v[d]);
      sizes[d] += weight * fabs(v[d]);
    }
  }

  allowance may = kv->may;
  double sum_error = scores.error + reference_sum_error(kv->call, keys);
  row->greatest = greatest;
  row->log_total = total > 0 ? log(total) : 0;
  row->lse = greatest + row->log_total;
  row->sum_tolerance = total > 0 ? sum_error + 4 * may.step * row->log_total : 0;
  row->lse_tolerance = total > 0 ? row->sum_tolerance + 4 * may.step * fabs(greatest) : 0;
  if (greatest > -ABSORBING_BIAS) row->sum_tolerance = row->lse_tolerance;
  const dtype_facts *out = facts_of(kv->call->options.dtype);
  for (int64_t d = 0; d < v_dim; d++) {
    row->out[d] = row->out_tolerance[d] = 0;
    if (keys == 0) continue;
    /* Where weights can be tiny, V's elements are at most 1. */
    double tiny = (double)keys * may.tiny_weight * reference_gain(kv->call);
    double drift = ((2 * sum_error + may.weight) * sizes[d] + tiny) / total;
    row->out[d] = sums[d] / total;
    row->out_tolerance[d] =
        drift + out->roundoff * (fabs(row->out[d]) + drift + out->smallest_normal);
  }
}
