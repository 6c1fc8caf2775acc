#include "support/attention/gradient_reference.h"

/* An exponential may give 0 from e^-87 down, a little above f32's least normal number. */
#define FLUSHED_WEIGHT 0x1p-125

static double length_of(const double *x, int64_t count) { return sqrt(reference_dot(x, x, count)); }

static double element_or_0(const matrix *x, const arena *memory, int64_t head, int64_t query) {
  return matrix_exists(x) ? matrix_at(x, memory, head, query) : 0;
}

/* exp((score - lse) - remainder). The rest of its error comes from the change to base 2, the
 * subtractions and the exponential. */
static bounded weight_of(bounded score, double lse, double remainder, double step) {
  double drift = 4 * step * (fabs(remainder) + 2);
  if (score.value > -ABSORBING_BIAS)
    drift += score.error + 4 * step * (fabs(score.value) + fabs(lse));
  double weight = exp((score.value - lse) - remainder);
  return (bounded){weight, weight * drift * (1 + drift)};
}

void reference_query(const kv_reference *kv, int64_t query, int64_t head, query_reference *row) {
  const attention *a = kv->a;
  const arena *memory = kv->call->memory;
  double out[COVEY_MAX_HEAD_DIM];
  heads_load_row(&a->q, memory, memory->before, query, head, row->q);
  heads_load_row(&a->d_out, memory, memory->before, query, head, row->d_out);
  heads_load_row(&a->out, memory, memory->before, query, head, out);
  double d_lse = element_or_0(&a->d_lse, memory, head, query);
  row->lse = matrix_at(&a->lse, memory, head, query);
  row->remainder = element_or_0(&a->remainder, memory, head, query);
  row->changes = reference_changes(kv, query, head);
  row->delta = reference_dot(row->d_out, out, a->v_dim) - d_lse;
  row->score_error = (double)(a->dim + 8) * kv->may.step * fabs(kv->scale) *
                     length_of(row->q, a->dim) * kv->longest_key;
  /* Out is a mean of V's rows, so it is no longer than the longest, but for dropout's gain. */
  row->difference_error =
      (double)(a->v_dim + 8) * kv->may.step *
      (2 * length_of(row->d_out, a->v_dim) * kv->longest_value * reference_gain(kv->call) +
       fabs(d_lse));
}

pair_terms reference_pair(const kv_reference *kv, const query_reference *row, int64_t key) {
  const attention *a = kv->a;
  const allowance *may = &kv->may;
  bounded addend = reference_addend(kv, &row->changes, key);
  if (isinf(addend.value)) return (pair_terms){.is_hidden = true};
  double score = kv->scale * reference_dot(row->q, kv->k + key * a->dim, a->dim);
  double cap = kv->call->options.softcap, score_error = row->score_error;
  bounded slope = {1, 0};
  if (cap > 0) {
    double t = tanh(score / cap), t_error = may->tanh * fabs(t) + score_error / cap;
    slope = (bounded){1 - t * t, (2 * fabs(t) + t_error) * t_error + 4 * may->step};
    score = cap * t;
    score_error = cap * t_error;
  }
  bounded weight = weight_of((bounded){score + addend.value, score_error + addend.error}, row->lse,
                             row->remainder, may->step);
  double gain = reference_dropout(kv, &row->changes, key),
         most_weight = weight.value + weight.error;
  double difference =
      gain * reference_dot(row->d_out, kv->v + key * a->v_dim, a->v_dim) - row->delta;
  double d_score = weight.value * difference, d_product = d_score * slope.value;
  double most_d_score = (most_weight + FLUSHED_WEIGHT) * (fabs(difference) + row->difference_error);
  double most = most_d_score * (slope.value + slope.error);
  double d_product_error = most - fabs(d_product) + (may->weight + 4 * may->step) * most;
  return (pair_terms){
      .weight = {gain * weight.value,
                 gain * (weight.error + may->weight * most_weight + may->tiny_weight)},
      /* The scale and the gain may come before or after the rounding. */
      .d_product = {kv->scale * d_product,
                    fabs(kv->scale) * d_product_error +
                        fmax(fabs(kv->scale), 1) * reference_gain(kv->call) * may->tiny_weight},
      .d_score = {d_score, most_d_score - fabs(d_score) + 4 * may->step * most_d_score}};
}

bounded reference_d_sink(const attention_call *call, const attention *a, int64_t head) {
  const arena *memory = call->memory;
  double sink = reference_sink(a, memory, head), step = reference_allowance(call).step, lost = 0;
  double sum_error = reference_sum_error(call, a->queries);
  bounded sum = {0, 0};
  for (int64_t query = 0; query < a->queries && !isinf(sink); query++) {
    double out[COVEY_MAX_HEAD_DIM], d_out[COVEY_MAX_HEAD_DIM];
    heads_load_row(&a->out, memory, memory->before, query, head, out);
    heads_load_row(&a->d_out, memory, memory->before, query, head, d_out);
    double d_lse = element_or_0(&a->d_lse, memory, head, query);
    double delta = reference_dot(d_out, out, a->v_dim) - d_lse;
    double delta_error = (double)(a->v_dim + 8) * step *
                         (length_of(d_out, a->v_dim) * length_of(out, a->v_dim) + fabs(d_lse));
    bounded weight = weight_of((bounded){sink, 0}, matrix_at(&a->lse, memory, head, query),
                               element_or_0(&a->remainder, memory, head, query), step);
    reference_add(&sum.value, &lost, -weight.value * delta);
    double most = (weight.value + weight.error + FLUSHED_WEIGHT) * (fabs(delta) + delta_error);
    sum.error += most - fabs(weight.value * delta) + sum_error * most + 0x1p-126;
  }
  return sum;
}

void row_sum_add(row_sum *sum, const kv_reference *kv, bounded factor, const double *x,
                 int64_t most_terms) {
  double error = factor.error + reference_sum_error(kv->call, most_terms) * fabs(factor.value);
  double *restrict values = sum->values, *restrict errors = sum->errors, *restrict lost = sum->lost;
  for (int64_t d = 0, dim = sum->dim; d < dim; d++) {
    reference_add(&values[d], &lost[d], factor.value * x[d]);
    errors[d] += error * fabs(x[d]);
  }
  sum->terms++;
}

double row_sum_tolerance(const row_sum *sum, covey_dtype dtype, int64_t d) {
  if (sum->terms == 0) return 0;
  const dtype_facts *facts = facts_of(dtype);
  double greatest = fabs(sum->values[d]) + sum->errors[d];
  if (greatest > facts->largest) return (double)INFINITY;
  /* Products below f32's normal range may be flushed. */
  return sum->errors[d] + facts->roundoff * (greatest + facts->smallest_normal) +
         (double)sum->terms * 0x1p-126;
}
