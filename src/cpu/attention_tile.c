/* For each block of keys: scores = Q K^T, scores become weights, and values += weights V. The
 * softmax is online: weights are relative to the row's greatest score so far, and what the row has
 * summed shrinks whenever that rises. */
#include "cpu/attention_tile.h"

typedef struct softmax {
  double greatest, total;
} softmax;

typedef struct tile {
  const covey_attention_call *call;
  const covey_cpu_sequence *sequence;
  covey_cpu_rows rows;
  int64_t kv_head;
  double scale; /* Divided by the softcap, if there is one. */
  covey_cpu_sums values;
  softmax softmax[COVEY_CPU_TILE];
} tile;

static int32_t query_of(const tile *t, int row) {
  return t->rows.query + (t->rows.across_heads ? 0 : row);
}

static covey_key_range keys_seen(const tile *t, int row) {
  return covey_keys_seen(t->call->mask, t->sequence->queries, t->sequence->keys, query_of(t, row));
}

/* Lines along the dim, one for each token from `token` on. */
static covey_cpu_operand tokens_of(const tile *t, covey_heads_input input, int64_t token,
                                   int64_t head) {
  return (covey_cpu_operand){input.data, t->call->dtype,
                             token * input.token_stride + head * input.head_stride,
                             input.token_stride, input.dim_stride};
}

static covey_cpu_sums score(const tile *t, int32_t key, int keys, covey_cpu_scratch *scratch) {
  const covey_cpu_sequence *s = t->sequence;
  const covey_attention_problem *p = s->problem;
  const covey_cpu_sums scores =
      covey_cpu_zero_sums(scratch->tile, t->call->dtype, t->rows.count, keys);
  if (p->dim == 0) return scores;
  covey_cpu_operand q = tokens_of(t, p->q, s->first_query + t->rows.query, t->rows.head);
  if (t->rows.across_heads) q.line_stride = p->q.head_stride;
  const covey_cpu_operand k = tokens_of(t, p->k, s->first_key + key, t->kv_head);
  covey_cpu_multiply(&q, &k, p->dim, &scores, scratch);
  return scores;
}

/* What scores are taken from. While all are -infinity, so that each weighs 0, any number will do.
 */
static double origin_of(const softmax *row) {
  return row->greatest == -INFINITY ? 0 : row->greatest;
}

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
  const covey_key_range seen = keys_seen(t, row);
  const int keys = block->cols;
  const double softcap = t->call->softcap;
  softmax *state = &t->softmax[row];

  double scores[COVEY_CPU_TILE], greatest = -INFINITY;
  for (int at = 0; at < keys; ++at) {
    scores[at] = -INFINITY;
    if (key + at < seen.first || key + at >= seen.end) continue;
    const double scaled = t->scale * covey_cpu_sum_at(block, row, at);
    scores[at] = softcap > 0 ? softcap * tanh(scaled) : scaled;
    if (scores[at] > greatest) greatest = scores[at];
  }
  if (greatest > state->greatest) raise_greatest(t, row, greatest);

  const double origin = origin_of(state);
  for (int at = 0; at < keys; ++at) {
    covey_cpu_set_sum(block, row, at, exp(scores[at] - origin));
    state->total += covey_cpu_sum_at(block, row, at);
  }
}

static void add_values(const tile *t, int32_t key, const covey_cpu_sums *block,
                       covey_cpu_scratch *scratch) {
  const covey_heads_input v = t->sequence->problem->v;
  const covey_cpu_operand weights = {block->data, block->kernel->dtype, 0, block->pitch, 1};
  covey_cpu_operand columns = tokens_of(t, v, t->sequence->first_key + key, t->kv_head);
  columns.line_stride = v.dim_stride;
  columns.step_stride = v.token_stride;
  covey_cpu_multiply(&weights, &columns, block->cols, &t->values, scratch);
}

static void finish(const tile *t, int row) {
  const covey_attention_problem *p = t->sequence->problem;
  const int64_t token = t->sequence->first_query + query_of(t, row);
  const int64_t head = t->rows.head + (t->rows.across_heads ? row : 0);
  const softmax *state = &t->softmax[row];
  /* The sums of a row that sees no key may hold 0 times a NaN that its neighbours see. */
  const covey_key_range seen = keys_seen(t, row);
  const bool sees_keys = seen.first < seen.end;
  for (int d = 0; d < t->values.cols; ++d) {
    const int64_t at =
        token * p->out.token_stride + head * p->out.head_stride + d * p->out.dim_stride;
    covey_store_element(p->out.data, at, t->call->dtype,
                        sees_keys ? covey_cpu_sum_at(&t->values, row, d) / state->total : 0);
  }
  if (!p->lse.data) return;
  covey_store_element(p->lse.data, head * p->lse.row_stride + token * p->lse.col_stride,
                      t->values.kernel->dtype,
                      sees_keys ? origin_of(state) + log(state->total) : -INFINITY);
}

void covey_cpu_attention_tile(const covey_attention_call *call, const covey_cpu_sequence *sequence,
                              covey_cpu_rows rows, covey_cpu_scratch *scratch) {
  const covey_attention_problem *p = sequence->problem;
  tile t = {.call = call,
            .sequence = sequence,
            .rows = rows,
            .kv_head = rows.head / (p->heads / p->kv_heads),
            .scale = covey_scale_of(call, p->dim) / (call->softcap > 0 ? call->softcap : 1),
            .values = covey_cpu_zero_sums(scratch->values, call->dtype, rows.count, (int)p->v_dim)};
  for (int row = 0; row < rows.count; ++row) t.softmax[row].greatest = -INFINITY;

  const int32_t end = keys_seen(&t, rows.count - 1).end;
  for (int32_t key = keys_seen(&t, 0).first; key < end; key += COVEY_CPU_TILE) {
    const covey_cpu_sums block = score(&t, key, (int)covey_min(COVEY_CPU_TILE, end - key), scratch);
    for (int row = 0; row < rows.count; ++row) weigh(&t, row, key, &block);
    if (p->v_dim > 0) add_values(&t, key, &block, scratch);
  }
  for (int row = 0; row < rows.count; ++row) finish(&t, row);
}
