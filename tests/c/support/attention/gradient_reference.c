#include "support/attention/gradient_reference.h"

static double length_of(const double *x, int64_t count) { return sqrt(reference_dot(x, x, count)); }

void reference_query(const kv_reference *kv, int64_t query, int64_t head, query_reference *row) {
  const attention *a = kv->a;
  const arena *memory = kv->call->memory;
  double out[COVEY_MAX_HEAD_DIM];
  heads_load_row(&a->q, memory, memory->before, query, head, row->q);
  heads_load_row(&a->d_out, memory, memory->before, query, head, row->d_out);
  heads_load_row(&a->out, memory, memory->before, query, head, out);
  double d_lse = matrix_exists(&a->d_lse) ? matrix_at(&a->d_lse, memory, head, query) : 0;
  row->lse = matrix_at(&a->lse, memory, head, query);
  row->delta = reference_dot(row->d_out, out, a->v_dim) - d_lse;
  row->score_error = (double)(a->dim + 8) * kv->may.step * fabs(kv->scale) *
                     length_of(row->q, a->dim) * kv->longest_key;
  /* Out is a mean of V's rows, so it is no longer than the longest. */
  row->difference_error = (double)(a->v_dim + 8) * kv->may.step *
                          (2 * length_of(row->d_out, a->v_dim) * kv->longest_value + fabs(d_lse));
}

pair_terms reference_pair(const kv_reference *kv, const query_reference *row, int64_t key) {
  const attention *a = kv->a;
  const allowance *may = &kv->may;
  double score = kv->scale * reference_dot(row->q, kv->k + key * a->dim, a->dim);
  double cap = kv->call->options.softcap, score_error = row->score_error;
  bounded slope = {1, 0};
  if (cap > 0) {
    double t = tanh(score / cap), t_error = may->tanh * fabs(t) + score_error / cap;
    slope = (bounded){1 - t * t, (2 * fabs(t) + t_error) * t_error + 4 * may->step};
    score = cap * t;
    score_error = cap * t_error;
  }
  /* The change to base 2, subtracting lse, and the exponential. */
  double drift = score_error + 4 * may->step * (fabs(score) + fabs(row->lse) + 2);
  double weight = exp(score - row->lse), weight_error = weight * drift * (1 + drift);
  double difference = reference_dot(row->d_out, kv->v + key * a->v_dim, a->v_dim) - row->delta;
  double d_score = weight * difference * slope.value;
  double greatest = (weight + weight_error + 0x1p-126) *
                    (fabs(difference) + row->difference_error) * (slope.value + slope.error);
  double d_score_error = greatest - fabs(d_score) + (may->weight + 4 * may->step) * greatest;
  return (pair_terms){
      {weight, weight_error + may->weight * (weight + weight_error) + may->tiny_weight},
      {kv->scale * d_score,
       /* The scale may come before or after the rounding. */
       fabs(kv->scale) * d_score_error + fmax(fabs(kv->scale), 1) * may->tiny_weight}};
}

void row_sum_add(row_sum *sum, const kv_reference *kv, bounded factor, const double *x,
                 int64_t most_terms) {
  double error = factor.error + reference_sum_error(kv, most_terms) * fabs(factor.value);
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
