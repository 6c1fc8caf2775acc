/* For a tile of rows and a block of keys, with the weights and d_scores of attention_d_scores.h:
 *
 *   d_q += d_scores K        d_k += d_scores^T Q        d_v += weights^T d_out
 *
 * A key part finishes d_k and d_v for a span of keys. If that span has all the keys that are seen,
 * it finishes d_q too. Otherwise query parts do, and work out d_scores again: the price of sums
 * that stay in scratch and have a fixed order. */
#include "cpu/attention_d_scores.h"
#include "cpu/attention_passes.h"

typedef struct key_sums {
  covey_cpu_span keys;
  covey_cpu_long_sums d_k, d_v;
} key_sums;

/* sums += factors^T `of_rows`, in the rows that the block's keys have. */
static void add_to_keys(const covey_cpu_sequence *s, const covey_cpu_sums *factors,
                        covey_cpu_matrix of_rows, const covey_cpu_sums *sums, int first) {
  const covey_cpu_sums part = {covey_cpu_from(sums->matrix, first, 0), factors->cols, sums->cols};
  covey_cpu_multiply(s, covey_cpu_transposed(factors->matrix), of_rows, factors->rows, &part, true,
                     NULL);
}

/* Takes a tile through the keys that it sees: with `sums`, only theirs, and adding to them. */
static void sweep_keys(const covey_cpu_rows *rows, const key_sums *sums, bool writes_d_q) {
  const covey_cpu_sequence *s = rows->sequence;
  const covey_attention_problem *p = s->problem;
  const covey_cpu_matrix q = covey_cpu_of_rows(rows, p->q),
                         d_out = covey_cpu_of_rows(rows, s->gradients->d_out);
  covey_cpu_long_sums d_q =
      covey_cpu_long_sums_in(s, s->scratch->row_sums, s->scratch->row_totals, rows->count, p->dim);
  covey_cpu_row_terms terms[COVEY_CPU_QUERY_ROWS];
  covey_cpu_find_terms(rows, false, terms);

  const covey_cpu_span keys = covey_cpu_keys_of_tile(rows);
  covey_cpu_block block;
  covey_cpu_start_blocks(&block, rows, sums ? covey_cpu_within(keys, sums->keys) : keys);
  while (covey_cpu_next_block(&block)) {
    if (!sums && covey_cpu_is_time_to_carry(block.number)) covey_cpu_carry(s->kernels, &d_q, NULL);
    const int32_t key = block.keys.first;
    const covey_cpu_d_scores found = covey_cpu_find_d_scores(&block, terms, COVEY_CPU_BY_PRODUCT);
    if (writes_d_q) {
      covey_cpu_multiply(s, found.d_scores.matrix, covey_cpu_of_keys(s, p->k, rows->kv_head, key),
                         found.d_scores.cols, &d_q.running, block.number > 0, NULL);
    }
    if (!sums) continue;
    add_to_keys(s, &found.d_scores, q, &sums->d_k.running, key - sums->keys.first);
    add_to_keys(s, &found.weights, d_out, &sums->d_v.running, key - sums->keys.first);
  }

  if (!writes_d_q) return;
  const covey_cpu_matrix to = covey_cpu_of_rows(rows, covey_heads_as_input(s->gradients->d_q));
  /* The sums of a row in which nothing weighs may hold 0 times a NaN that its neighbours see. */
  double factors[COVEY_CPU_QUERY_ROWS];
  for (int row = 0; row < rows->count; ++row)
    factors[row] = block.number >= 0 && terms[row].lse != -INFINITY;
  covey_cpu_write(s, &d_q, factors, to);
}

static covey_cpu_span queries_that_see(const covey_cpu_sequence *s, covey_cpu_span keys) {
  keys = covey_cpu_within(keys, s->unpadded);
  if (keys.first == keys.end) return (covey_cpu_span){0, 0};
  return covey_queries_that_see(s->call->scores.mask, s->queries, s->keys, keys);
}

/* Each of the keys is in some query's reach or none is, so that none out of reach meets a NaN. */
static void sweep_queries(const covey_cpu_sequence *s, covey_cpu_span keys, int32_t kv_head,
                          bool writes_d_q) {
  const int count = keys.end - keys.first;
  covey_cpu_scratch *scratch = s->scratch;
  key_sums sums = {
      keys, covey_cpu_long_sums_in(s, scratch->d_k, scratch->d_k_totals, count, s->problem->dim),
      covey_cpu_long_sums_in(s, scratch->d_v, scratch->d_v_totals, count, s->problem->v_dim)};
  covey_cpu_clear(&sums.d_k.running);
  covey_cpu_clear(&sums.d_v.running);
  const covey_cpu_span queries = queries_that_see(s, keys);
  for (int64_t at = 0, tiles = covey_cpu_row_tiles(s, queries); at < tiles; ++at) {
    if (covey_cpu_is_time_to_carry(at)) {
      covey_cpu_carry(s->kernels, &sums.d_k, NULL);
      covey_cpu_carry(s->kernels, &sums.d_v, NULL);
    }
    const covey_cpu_rows rows = covey_cpu_rows_at(s, queries, kv_head, at);
    sweep_keys(&rows, &sums, writes_d_q);
  }
  /* The sums of a key in a gap of key_mask may hold 0 times a query's NaN. */
  double shown[COVEY_CPU_SPAN_KEYS];
  for (int at = 0; s->key_mask && at < count; ++at)
    shown[at] = covey_cpu_key_mask_shows(s, keys.first + at);
  const double *factors = s->key_mask ? shown : NULL;
  const covey_attention_gradients *g = s->gradients;
  covey_cpu_write(s, &sums.d_k, factors,
                  covey_cpu_of_keys(s, covey_heads_as_input(g->d_k), kv_head, keys.first));
  covey_cpu_write(s, &sums.d_v, factors,
                  covey_cpu_of_keys(s, covey_heads_as_input(g->d_v), kv_head, keys.first));
}

/* One KV head's parts come from these spans, in this order. */
enum { SEEN_KEYS, EARLIER_KEYS, LATER_KEYS, EARLIER_QUERIES, LATER_QUERIES, SPANS };

typedef struct cut {
  covey_cpu_span spans[SPANS];
  int64_t parts[SPANS], all_parts;
  int32_t span_keys; /* The most in a key part. */
  bool in_one_sweep;
} cut;

static cut cut_of(const covey_cpu_sequence *s) {
  covey_cpu_span seen = {0, 0}, swept = {0, 0};
  if (s->queries > 0) {
    seen.first = covey_cpu_keys_of_query(s, 0).first;
    seen.end = covey_cpu_keys_of_query(s, s->queries - 1).end;
  }
  const int32_t span_keys = covey_cpu_rows_that_fit(s, COVEY_CPU_SPAN_KEYS);
  const bool in_one_sweep = seen.first < seen.end && seen.end - seen.first <= span_keys;
  if (in_one_sweep) swept = queries_that_see(s, seen);
  cut c = {.spans = {seen,
                     {0, seen.first},
                     {seen.end, s->keys},
                     {0, swept.first},
                     {swept.end, s->queries}},
           .span_keys = span_keys,
           .in_one_sweep = in_one_sweep};
  for (int at = 0; at < SPANS; ++at) {
    const covey_cpu_span span = c.spans[at];
    if (at < EARLIER_QUERIES) {
      c.parts[at] = (span.end - span.first + span_keys - 1) / span_keys;
    } else if (s->problem->dim > 0) {
      c.parts[at] = covey_cpu_row_tiles(s, span);
    }
    c.all_parts += c.parts[at];
  }
  return c;
}

static int64_t parts_of(const covey_cpu_sequence *s) {
  return s->problem->kv_heads * cut_of(s).all_parts;
}

static void compute(const covey_cpu_sequence *s, int64_t first_part, int64_t end_part) {
  const cut c = cut_of(s);
  for (int64_t part = first_part; part < end_part; ++part) {
    const int32_t kv_head = (int32_t)(part / c.all_parts);
    int64_t index = part % c.all_parts;
    int at = 0;
    while (at < SPANS - 1 && index >= c.parts[at]) index -= c.parts[at++];
    if (at < EARLIER_QUERIES) {
      const int32_t first = c.spans[at].first + (int32_t)index * c.span_keys;
      const covey_cpu_span keys = {first, (int32_t)covey_min(first + c.span_keys, c.spans[at].end)};
      sweep_queries(s, keys, kv_head, c.in_one_sweep);
    } else {
      const covey_cpu_rows rows =
          covey_cpu_rows_at(s, c.spans[at], kv_head, c.parts[at] - 1 - index);
      sweep_keys(&rows, NULL, true);
    }
  }
}

static double cost_of(const covey_cpu_sequence *s) {
  return s->queries > 0 || s->keys > 0 ? covey_cpu_cost_of_products(s, 5) : 0;
}

const covey_cpu_pass covey_cpu_backward_pass = {cost_of, parts_of, compute};
