/* For each block of keys: scores = Q K^T, scores become weights, and values += weights V. The
 * softmax is online: weights are relative to the row's greatest score so far, and what the row has
 * summed shrinks whenever that rises. */
#include "cpu/attention_block.h"
#include "cpu/attention_pages.h"
#include "cpu/attention_passes.h"
#include "cpu/element.h"

static void expect_keys(covey_cpu_ahead *ahead, const covey_cpu_rows *rows, covey_cpu_span keys) {
  const covey_cpu_sequence *s = rows->sequence;
  if (keys.first >= keys.end || s->call->paging) return;
  covey_cpu_expect(ahead, covey_cpu_of_keys(s, s->problem->k, rows->kv_head, keys.first),
                   covey_min(keys.end - keys.first, COVEY_CPU_BLOCK_KEYS), s->problem->dim);
}

/* What a row has carried is relative to the greatest score at that time, so it shrinks only here.
 */
static void carry(const covey_cpu_kernels *kernels, covey_cpu_softmax *running,
                  covey_cpu_softmax *carried, covey_cpu_long_sums *values) {
  double factors[COVEY_CPU_QUERY_ROWS];
  for (int row = 0; row < values->running.rows; ++row) {
    const double greatest = running[row].greatest;
    if (!values->has_totals) carried[row] = (covey_cpu_softmax){greatest, 0};
    const double shrink =
        greatest > carried[row].greatest ? exp(carried[row].greatest - greatest) : 1;
    /* Rounded as the values' factor will be, so that its error leaves their mean alone. */
    factors[row] = kernels->dtype == COVEY_F64 ? shrink : (double)(float)shrink;
    carried[row] = (covey_cpu_softmax){greatest, carried[row].total * factors[row]};
    covey_cpu_carry_one(&carried[row].total, &running[row].total);
  }
  covey_cpu_carry(kernels, values, factors);
}

/* Counts a sink as one more score. Returns the factor by which the row's other weights shrink. */
static double add_sink(covey_cpu_softmax *softmax, double sink) {
  if (sink == -INFINITY) return 1;
  const double greatest = sink > softmax->greatest ? sink : softmax->greatest;
  const double shrink = exp(softmax->greatest - greatest);
  *softmax = (covey_cpu_softmax){greatest, softmax->total * shrink + exp(sink - greatest)};
  return shrink;
}

static void finish(const covey_cpu_rows *rows, const covey_cpu_softmax *softmax,
                   covey_cpu_long_sums *values) {
  const covey_cpu_sequence *s = rows->sequence;
  const covey_cpu_matrix out = covey_cpu_of_rows(rows, covey_heads_as_input(s->problem->out));
  const covey_cpu_matrix lse = covey_cpu_lse_of_rows(rows),
                         remainder = covey_cpu_remainder_of_rows(rows);
  double factors[COVEY_CPU_QUERY_ROWS];
  for (int row = 0; row < rows->count; ++row) {
    covey_cpu_softmax all = softmax[row];
    const double shrink =
        s->problem->sinks ? add_sink(&all, covey_cpu_sink_of(s, covey_cpu_head_of(rows, row))) : 1;
    /* The sums of a row in which nothing weighs may hold 0 times a NaN that its neighbours see. */
    factors[row] = softmax[row].total != 0 ? shrink / all.total : 0;
    if (!lse.data && !remainder.data) continue;
    const double logarithm = all.total != 0 ? log(all.total) : -INFINITY;
    const double exact = all.greatest + logarithm;
    const double rounded = s->kernels->dtype == COVEY_F64 ? exact : (float)exact;
    if (lse.data) covey_store_element(lse.data, row * lse.row_stride, lse.dtype, rounded);
    if (!remainder.data) continue;
    covey_store_element(remainder.data, row * remainder.row_stride, remainder.dtype,
                        isinf(rounded) ? 0 : (all.greatest - rounded) + logarithm);
  }
  covey_cpu_write(s, values, factors, out);
}

/* Each product prefetches for the one after it. `next` may be null. */
static void attend_tile(const covey_cpu_rows *rows, const covey_cpu_rows *next) {
  const covey_cpu_sequence *s = rows->sequence;
  const covey_attention_problem *p = s->problem;
  const covey_cpu_matrix q = covey_cpu_of_rows(rows, p->q);
  covey_cpu_long_sums values = covey_cpu_long_sums_in(
      s, s->scratch->row_sums, s->scratch->row_totals, rows->count, p->v_dim);
  covey_cpu_softmax softmax[COVEY_CPU_QUERY_ROWS], carried[COVEY_CPU_QUERY_ROWS];
  for (int row = 0; row < rows->count; ++row) softmax[row] = (covey_cpu_softmax){-INFINITY, 0};

  const covey_cpu_span keys = covey_cpu_keys_of_tile(rows);
  covey_cpu_block block;
  for (covey_cpu_start_blocks(&block, rows, keys); covey_cpu_next_block(&block);) {
    if (covey_cpu_is_time_to_carry(block.number)) carry(s->kernels, softmax, carried, &values);
    const int32_t key = block.keys.first, end = block.keys.end;
    covey_cpu_matrix k = covey_cpu_of_keys(s, p->k, rows->kv_head, key);
    covey_cpu_matrix v = covey_cpu_of_keys(s, p->v, rows->kv_head, key);
    if (s->call->paging) covey_cpu_read_pages(rows, block.keys, &k, &v);
    const covey_cpu_sums weights =
        covey_cpu_sums_in(s, s->scratch->weights, rows->count, end - key);
    covey_cpu_ahead ahead;
    covey_cpu_expect_nothing(&ahead);
    if (end == keys.end)
      covey_cpu_expect(&ahead, covey_cpu_of_rows(rows, covey_heads_as_input(p->out)), rows->count,
                       p->v_dim);
    covey_cpu_expect(&ahead, v, end - key, p->v_dim);
    covey_cpu_multiply(s, q, covey_cpu_transposed(k), p->dim, &weights, false, &ahead);

    for (int row = 0; row < rows->count; ++row) {
      const covey_cpu_score_row scores = covey_cpu_score_row_of(&block, row, &weights);
      s->kernels->weigh(&scores, &softmax[row], covey_cpu_row_of(&values.running, row),
                        (int)p->v_dim);
    }

    covey_cpu_expect_nothing(&ahead);
    expect_keys(&ahead, rows, (covey_cpu_span){end, keys.end});
    if (end == keys.end && next) {
      expect_keys(&ahead, next, covey_cpu_keys_of_tile(next));
      covey_cpu_expect(&ahead, covey_cpu_of_rows(next, p->q), next->count, p->dim);
    }
    covey_cpu_multiply(s, weights.matrix, v, end - key, &values.running, block.number > 0, &ahead);
  }
  if (values.has_totals) carry(s->kernels, softmax, carried, &values);
  finish(rows, values.has_totals ? carried : softmax, &values);
}

static int64_t parts_of(const covey_cpu_sequence *s) {
  return s->problem->kv_heads * covey_cpu_row_tiles(s, (covey_cpu_span){0, s->queries});
}

/* Last queries first, since under a causal mask they take longest. */
static covey_cpu_rows part_at(const covey_cpu_sequence *s, int64_t part) {
  const covey_cpu_span queries = {0, s->queries};
  const int64_t tiles = covey_cpu_row_tiles(s, queries);
  return covey_cpu_rows_at(s, queries, (int32_t)(part / tiles), tiles - 1 - part % tiles);
}

static void compute(const covey_cpu_sequence *s, int64_t first_part, int64_t end_part) {
  for (int64_t part = first_part; part < end_part; ++part) {
    const bool is_last = part + 1 == end_part;
    const covey_cpu_rows rows = part_at(s, part), next = is_last ? rows : part_at(s, part + 1);
    attend_tile(&rows, is_last ? NULL : &next);
  }
}

static double cost_of(const covey_cpu_sequence *s) {
  return s->queries > 0 ? covey_cpu_cost_of_products(s, 2) : 0;
}

const covey_cpu_pass covey_cpu_forward_pass = {cost_of, parts_of, compute};
