/* For a tile of rows and a block of keys, with s the scores:
 *
 *   weights  = exp(s - lse)
 *   d_scores = weights * (d_out V^T - d_out . out + d_lse) * ds / d(q . k)
 *   d_q += d_scores K        d_k += d_scores^T Q        d_v += weights^T d_out
 *
 * One sweep finishes d_q a tile at a time, and another finishes d_k and d_v a block at a time. Both
 * work out d_scores, which is the price of sums that need no memory beyond one tile's. */
#include "cpu/attention_passes.h"

typedef struct block {
  covey_cpu_sums weights, d_scores;
} block;

/* -infinity if nothing weighs in the row. The stored lse of a row that sees no key is not read. */
static double lse_of(const covey_cpu_rows *rows, int row, covey_dtype lse_dtype) {
  const covey_cpu_span seen = covey_cpu_keys_seen(rows, row);
  if (seen.first >= seen.end) return -INFINITY;
  const covey_output lse = rows->sequence->problem->lse;
  return covey_load_element(
      lse.data, covey_cpu_row_start(rows, row, lse.col_stride, lse.row_stride), lse_dtype);
}

/* d_out . out - d_lse: what the softmax takes off each of the row's d_out . v. */
static double baseline_of(const covey_cpu_rows *rows, int row, const covey_attention_gradients *g,
                          covey_dtype lse_dtype) {
  const covey_attention_problem *p = rows->sequence->problem;
  const covey_dtype dtype = rows->sequence->call->dtype;
  double baseline = 0;
  if (g->d_lse.data) {
    const int64_t at = covey_cpu_row_start(rows, row, g->d_lse.col_stride, g->d_lse.row_stride);
    baseline = -covey_load_element(g->d_lse.data, at, lse_dtype);
  }
  if (p->v_dim == 0) return baseline;
  const int64_t out = covey_cpu_row_start(rows, row, p->out.token_stride, p->out.head_stride);
  const int64_t d_out = covey_cpu_row_start(rows, row, g->d_out.token_stride, g->d_out.head_stride);
  for (int64_t d = 0; d < p->v_dim; ++d) {
    baseline += covey_load_element(p->out.data, out + d * p->out.dim_stride, dtype) *
                covey_load_element(g->d_out.data, d_out + d * g->d_out.dim_stride, dtype);
  }
  return baseline;
}

/* Replaces a row's q . k with weights and its d_out . v with d_scores; for hidden keys, with 0. */
static void differentiate(const covey_cpu_rows *rows, int row, int32_t key,
                          const covey_attention_gradients *g, const block *b) {
  const covey_attention_call *call = rows->sequence->call;
  const covey_attention_problem *p = rows->sequence->problem;
  const covey_dtype lse_dtype = b->weights.kernel->dtype;
  const double lse = lse_of(rows, row, lse_dtype);
  const double baseline = baseline_of(rows, row, g, lse_dtype);
  const double scale = covey_scale_of(call, p->dim), softcap = call->softcap;
  const covey_cpu_span seen = covey_cpu_keys_seen(rows, row);

  for (int at = 0; at < b->weights.cols; ++at) {
    double weight = 0, d_score = 0;
    if (key + at >= seen.first && key + at < seen.end && lse != -INFINITY) {
      const double score = covey_cpu_score(covey_cpu_sum_at(&b->weights, row, at), scale, softcap);
      const double saturation = softcap > 0 ? score / softcap : 0;
      /* Rounded as lse was, no score is above it, however large both are. */
      weight = exp((lse_dtype == COVEY_F32 ? (float)score : score) - lse);
      d_score = weight * (covey_cpu_sum_at(&b->d_scores, row, at) - baseline) * scale *
                (1 - saturation * saturation);
    }
    covey_cpu_set_sum(&b->weights, row, at, weight);
    covey_cpu_set_sum(&b->d_scores, row, at, d_score);
  }
}

static block block_of(const covey_cpu_rows *rows, covey_cpu_span keys,
                      const covey_attention_gradients *g, covey_cpu_scratch *scratch) {
  const covey_attention_problem *p = rows->sequence->problem;
  block b;
  b.weights = covey_cpu_dot_products(rows, p->q, keys, p->k, p->dim, scratch->tile, scratch);
  b.d_scores =
      covey_cpu_dot_products(rows, g->d_out, keys, p->v, p->v_dim, scratch->d_scores, scratch);
  for (int row = 0; row < rows->count; ++row) differentiate(rows, row, keys.first, g, &b);
  return b;
}

static void write_query_gradient(const covey_cpu_rows *rows, const covey_attention_gradients *g,
                                 covey_cpu_scratch *scratch) {
  const covey_attention_problem *p = rows->sequence->problem;
  const covey_dtype dtype = rows->sequence->call->dtype;
  const covey_cpu_sums d_q =
      covey_cpu_zero_sums(scratch->gradients, dtype, rows->count, (int)p->dim);
  const covey_cpu_span keys = covey_cpu_keys_of_tile(rows);
  for (int32_t key = keys.first; key < keys.end; key += COVEY_CPU_TILE) {
    const block b = block_of(rows, covey_cpu_block_from(key, keys.end), g, scratch);
    covey_cpu_sum_over_keys(rows, &b.d_scores, p->k, key, &d_q, scratch);
  }
  for (int row = 0; row < rows->count; ++row) {
    /* The sums of a row in which nothing weighs may hold 0 times a NaN that its neighbours see. */
    const bool has_weight = lse_of(rows, row, d_q.kernel->dtype) != -INFINITY;
    const int64_t start = covey_cpu_row_start(rows, row, g->d_q.token_stride, g->d_q.head_stride);
    for (int d = 0; d < d_q.cols; ++d) {
      covey_store_element(g->d_q.data, start + d * g->d_q.dim_stride, dtype,
                          has_weight ? covey_cpu_sum_at(&d_q, row, d) : 0);
    }
  }
}

/* Exactly those that see one of `keys`: covey_keys_seen, turned round. */
static covey_cpu_span queries_that_see(const covey_cpu_sequence *s, covey_cpu_span keys) {
  const covey_mask mask = s->call->mask;
  const int32_t shift = mask.top_left ? 0 : s->keys - s->queries;
  return (covey_cpu_span){covey_clamped(keys.first - shift - mask.right, s->queries),
                          covey_clamped(keys.end - shift + mask.left, s->queries)};
}

/* sums += factors^T `of_rows`. */
static void sum_over_rows(const covey_cpu_rows *rows, const covey_cpu_sums *factors,
                          covey_heads_input of_rows, const covey_cpu_sums *sums,
                          covey_cpu_scratch *scratch) {
  if (sums->cols == 0) return;
  const covey_cpu_operand a = covey_cpu_transposed(covey_cpu_operand_of(factors));
  const covey_cpu_operand b = covey_cpu_transposed(covey_cpu_row_lines(rows, of_rows));
  covey_cpu_multiply(&a, &b, rows->count, sums, scratch);
}

static void store_keys(const covey_cpu_sequence *s, int32_t key, int32_t kv_head,
                       const covey_cpu_sums *sums, covey_heads_output to) {
  if (sums->cols == 0) return;
  for (int row = 0; row < sums->rows; ++row) {
    const int64_t start = (s->first_key + key + row) * to.token_stride + kv_head * to.head_stride;
    for (int d = 0; d < sums->cols; ++d) {
      covey_store_element(to.data, start + d * to.dim_stride, s->call->dtype,
                          covey_cpu_sum_at(sums, row, d));
    }
  }
}

/* Either each key of `span` is seen or none is, so that no unseen key shares a block with a NaN. */
static void write_key_gradients(const covey_cpu_sequence *s, covey_cpu_span span, int32_t kv_head,
                                const covey_attention_gradients *g, covey_cpu_scratch *scratch) {
  const covey_attention_problem *p = s->problem;
  const covey_dtype dtype = s->call->dtype;
  for (int32_t key = span.first; key < span.end; key += COVEY_CPU_TILE) {
    const covey_cpu_span keys = covey_cpu_block_from(key, span.end),
                         queries = queries_that_see(s, keys);
    const covey_cpu_sums d_k =
        covey_cpu_zero_sums(scratch->gradients, dtype, keys.end - key, (int)p->dim);
    const covey_cpu_sums d_v =
        covey_cpu_zero_sums(scratch->values, dtype, keys.end - key, (int)p->v_dim);
    covey_cpu_rows rows;
    for (int64_t at = 0; (rows = covey_cpu_rows_at(s, queries, kv_head, at)).count; ++at) {
      const block b = block_of(&rows, keys, g, scratch);
      sum_over_rows(&rows, &b.d_scores, p->q, &d_k, scratch);
      sum_over_rows(&rows, &b.weights, g->d_out, &d_v, scratch);
    }
    store_keys(s, key, kv_head, &d_k, g->d_k);
    store_keys(s, key, kv_head, &d_v, g->d_v);
  }
}

void covey_cpu_attention_backward(const covey_cpu_sequence *sequence,
                                  const covey_attention_gradients *gradients,
                                  covey_cpu_scratch *scratch) {
  const covey_mask mask = sequence->call->mask;
  const int32_t queries = sequence->queries, keys = sequence->keys;
  const int32_t first_seen = queries > 0 ? covey_keys_seen(mask, queries, keys, 0).first : 0;
  const int32_t end_seen = queries > 0 ? covey_keys_seen(mask, queries, keys, queries - 1).end : 0;
  const covey_cpu_span key_spans[] = {{0, first_seen}, {first_seen, end_seen}, {end_seen, keys}};
  const covey_cpu_span with_gradient = {0, sequence->problem->dim > 0 ? queries : 0};

  for (int32_t kv_head = 0; kv_head < sequence->problem->kv_heads; ++kv_head) {
    covey_cpu_rows rows;
    for (int64_t at = 0; (rows = covey_cpu_rows_at(sequence, with_gradient, kv_head, at)).count;
         ++at)
      write_query_gradient(&rows, gradients, scratch);
    for (size_t at = 0; at < sizeof key_spans / sizeof *key_spans; ++at)
      write_key_gradients(sequence, key_spans[at], kv_head, gradients, scratch);
  }
}
