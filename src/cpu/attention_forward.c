/* For each block of keys: scores = Q K^T, scores become weights, and values += weights V. The
 * softmax is online: weights are relative to the row's greatest score so far, and what the row has
 * summed shrinks whenever that rises. */
#include "cpu/attention_passes.h"

typedef struct softmax {
  double greatest, total;
} softmax;

typedef struct tile {
  const covey_cpu_rows *rows;
  double scale, softcap;
  covey_cpu_sums values;
  softmax softmax[COVEY_CPU_TILE];
} tile;

static void raise_greatest(tile *t, int row, double greatest) {
  softmax *state = &t->softmax[row];
  const double shrink = exp(state->greatest - greatest);
  state->greatest = greatest;
  state->total *= shrink;
  for (int d = 0; d < t->values.cols; ++d)
    covey_cpu_set_sum(&t->values, row, d, shrink * covey_cpu_sum_at(&t->values, row, d));
}

/* Replaces a row's dot products with their weights, and those of hidden keys with 0. A NaN score is
 * never the greatest, but its weight makes the total NaN. */
static void weigh(tile *t, int row, int32_t key, const covey_cpu_sums *block) {
  const covey_cpu_span seen = covey_cpu_keys_seen(t->rows, row);
  const int keys = block->cols;
  softmax *state = &t->softmax[row];

  double scores[COVEY_CPU_TILE], greatest = -INFINITY;
  for (int at = 0; at < keys; ++at) {
    scores[at] = -INFINITY;
    if (key + at < seen.first || key + at >= seen.end) continue;
    scores[at] = covey_cpu_score(covey_cpu_sum_at(block, row, at), t->scale, t->softcap);
    if (scores[at] > greatest) greatest = scores[at];
  }
  if (greatest > state->greatest) raise_greatest(t, row, greatest);

  /* While all scores are -infinity, so that each weighs 0, any origin will do. */
  const double origin = state->greatest == -INFINITY ? 0 : state->greatest;
  for (int at = 0; at < keys; ++at) {
    covey_cpu_set_sum(block, row, at, exp(scores[at] - origin));
    state->total += covey_cpu_sum_at(block, row, at);
  }
}

static void finish(const tile *t, int row) {
  const covey_cpu_sequence *s = t->rows->sequence;
  const covey_heads_output out = s->problem->out;
  const covey_output lse = s->problem->lse;
  const softmax *state = &t->softmax[row];
  /* The sums of a row in which nothing weighs may hold 0 times a NaN that its neighbours see. */
  const bool has_weight = state->total != 0;
  for (int d = 0; d < t->values.cols; ++d) {
    const int64_t start = covey_cpu_row_start(t->rows, row, out.token_stride, out.head_stride);
    covey_store_element(out.data, start + d * out.dim_stride, s->call->dtype,
                        has_weight ? covey_cpu_sum_at(&t->values, row, d) / state->total : 0);
  }
  if (!lse.data) return;
  covey_store_element(lse.data, covey_cpu_row_start(t->rows, row, lse.col_stride, lse.row_stride),
                      t->values.kernel->dtype,
                      has_weight ? state->greatest + log(state->total) : -INFINITY);
}

static void attend_tile(const covey_cpu_rows *rows, covey_cpu_scratch *scratch) {
  const covey_attention_call *call = rows->sequence->call;
  const covey_attention_problem *p = rows->sequence->problem;
  tile t = {.rows = rows,
            .scale = covey_scale_of(call, p->dim),
            .softcap = call->softcap,
            .values =
                covey_cpu_zero_sums(scratch->values, call->dtype, rows->count, (int)p->v_dim)};
  for (int row = 0; row < rows->count; ++row) t.softmax[row].greatest = -INFINITY;

  const covey_cpu_span keys = covey_cpu_keys_of_tile(rows);
  for (int32_t key = keys.first; key < keys.end; key += COVEY_CPU_TILE) {
    const covey_cpu_sums block = covey_cpu_dot_products(
        rows, p->q, covey_cpu_block_from(key, keys.end), p->k, p->dim, scratch->tile, scratch);
    for (int row = 0; row < rows->count; ++row) weigh(&t, row, key, &block);
    covey_cpu_sum_over_keys(rows, &block, p->v, key, &t.values, scratch);
  }
  for (int row = 0; row < rows->count; ++row) finish(&t, row);
}

void covey_cpu_attention_forward(const covey_cpu_sequence *sequence, covey_cpu_scratch *scratch) {
  const covey_cpu_span queries = {0, sequence->queries};
  for (int32_t kv_head = 0; kv_head < sequence->problem->kv_heads; ++kv_head) {
    covey_cpu_rows rows;
    for (int64_t at = 0; (rows = covey_cpu_rows_at(sequence, queries, kv_head, at)).count; ++at)
      attend_tile(&rows, scratch);
  }
}
