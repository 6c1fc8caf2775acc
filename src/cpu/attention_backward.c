/* For a tile of rows and a block of keys, with s the scores:
 *
 *   weights  = exp(s - lse)
 *   d_scores = weights * (d_out V^T - d_out . out + d_lse) * ds / d(q . k)
 *   d_q += d_scores K        d_k += d_scores^T Q        d_v += weights^T d_out
 *
 * A key part finishes d_k and d_v for a span of keys. If that span has all the keys that are seen,
 * it finishes d_q too. Otherwise query parts do, and work out d_scores again: the price of sums
 * that stay in scratch and have a fixed order. */
#include "cpu/attention_passes.h"
#include "cpu/element.h"

/* What the softmax needs to know of a row. */
typedef struct row_terms {
  double lse;      /* -infinity if nothing weighs in the row. */
  double baseline; /* d_out . out - d_lse, which is taken off each d_out . v. */
} row_terms;

typedef struct key_sums {
  covey_cpu_span keys;
  covey_cpu_long_sums d_k, d_v;
} key_sums;

/* Nothing is read for a row that sees no key. */
static void find_terms(const covey_cpu_rows *rows, row_terms *terms) {
  const covey_cpu_sequence *s = rows->sequence;
  const covey_attention_problem *p = s->problem;
  const covey_cpu_matrix out = covey_cpu_of_rows(rows, covey_heads_as_input(p->out));
  const covey_cpu_matrix d_out = covey_cpu_of_rows(rows, s->gradients->d_out);
  const covey_cpu_matrix lse =
      covey_cpu_lse_of_rows(rows, (covey_input){p->lse.data, p->lse.row_stride, p->lse.col_stride});
  const covey_cpu_matrix d_lse = covey_cpu_lse_of_rows(rows, s->gradients->d_lse);
  for (int row = 0; row < rows->count; ++row) {
    const covey_cpu_span seen = covey_cpu_keys_seen(rows, row);
    terms[row] = (row_terms){-INFINITY, 0};
    if (seen.first >= seen.end) continue;
    const covey_cpu_matrix x = covey_cpu_from(out, row, 0), y = covey_cpu_from(d_out, row, 0);
    terms[row].lse = covey_load_element(lse.data, row * lse.row_stride, lse.dtype);
    terms[row].baseline = s->kernels->dot(&x, &y, (int)p->v_dim);
    if (d_lse.data)
      terms[row].baseline -= covey_load_element(d_lse.data, row * d_lse.row_stride, d_lse.dtype);
  }
}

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
  const double scale = covey_scale_of(&s->call->scores, p->dim);
  const covey_cpu_matrix q = covey_cpu_of_rows(rows, p->q),
                         d_out = covey_cpu_of_rows(rows, s->gradients->d_out);
  covey_cpu_long_sums d_q =
      covey_cpu_long_sums_in(s, s->scratch->row_sums, s->scratch->row_totals, rows->count, p->dim);
  row_terms terms[COVEY_CPU_QUERY_ROWS];
  find_terms(rows, terms);

  covey_cpu_span keys = covey_cpu_keys_of_tile(rows);
  if (sums && keys.first < sums->keys.first) keys.first = sums->keys.first;
  if (sums && keys.end > sums->keys.end) keys.end = sums->keys.end;
  for (int32_t key = keys.first; key < keys.end; key += COVEY_CPU_BLOCK_KEYS) {
    if (covey_cpu_is_time_to_carry((key - keys.first) / COVEY_CPU_BLOCK_KEYS))
      covey_cpu_carry(s->kernels, &d_q, NULL);
    const int count = covey_cpu_block_from(key, keys.end).end - key;
    const covey_cpu_matrix k = covey_cpu_of_keys(s, p->k, rows->kv_head, key);
    const covey_cpu_matrix v = covey_cpu_of_keys(s, p->v, rows->kv_head, key);
    const covey_cpu_sums weights = covey_cpu_sums_in(s, s->scratch->weights, rows->count, count);
    const covey_cpu_sums d_scores = covey_cpu_sums_in(s, s->scratch->d_scores, rows->count, count);
    covey_cpu_ahead ahead;
    covey_cpu_expect_nothing(&ahead);
    covey_cpu_expect(&ahead, v, count, p->v_dim);
    covey_cpu_multiply(s, q, covey_cpu_transposed(k), p->dim, &weights, false, &ahead);
    covey_cpu_multiply(s, d_out, covey_cpu_transposed(v), p->v_dim, &d_scores, false, NULL);
    for (int row = 0; row < rows->count; ++row) {
      const covey_cpu_score_row scores = covey_cpu_score_row_of(rows, row, key, &weights, scale);
      s->kernels->differentiate(&scores, terms[row].lse, terms[row].baseline,
                                covey_cpu_row_of(&d_scores, row));
    }
    if (writes_d_q)
      covey_cpu_multiply(s, d_scores.matrix, k, count, &d_q.running, key > keys.first, NULL);
    if (!sums) continue;
    add_to_keys(s, &d_scores, q, &sums->d_k.running, key - sums->keys.first);
    add_to_keys(s, &weights, d_out, &sums->d_v.running, key - sums->keys.first);
  }

  if (!writes_d_q) return;
  const covey_cpu_matrix to = covey_cpu_of_rows(rows, covey_heads_as_input(s->gradients->d_q));
  /* The sums of a row in which nothing weighs may hold 0 times a NaN that its neighbours see. */
  double factors[COVEY_CPU_QUERY_ROWS];
  for (int row = 0; row < rows->count; ++row) factors[row] = terms[row].lse != -INFINITY;
  covey_cpu_write(s, &d_q, factors, to);
}

static covey_cpu_span queries_that_see(const covey_cpu_sequence *s, covey_cpu_span keys) {
  return covey_queries_that_see(s->call->scores.mask, s->queries, s->keys, keys);
}

/* Either each of the keys is seen or none is, so that no unseen key shares a block with a NaN. */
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
  const covey_attention_gradients *g = s->gradients;
  covey_cpu_write(s, &sums.d_k, NULL,
                  covey_cpu_of_keys(s, covey_heads_as_input(g->d_k), kv_head, keys.first));
  covey_cpu_write(s, &sums.d_v, NULL,
                  covey_cpu_of_keys(s, covey_heads_as_input(g->d_v), kv_head, keys.first));
}

/* One KV head's parts come from these spans, in this order. */
enum { SEEN_KEYS, EARLIER_KEYS, LATER_KEYS, EARLIER_QUERIES, LATER_QUERIES, SPANS };

typedef struct cut {
  covey_cpu_span spans[SPANS];
  int64_t parts[SPANS], all_parts;
  bool in_one_sweep;
} cut;

static cut cut_of(const covey_cpu_sequence *s) {
  covey_cpu_span seen = {0, 0}, swept = {0, 0};
  if (s->queries > 0) {
    seen.first = covey_keys_seen(s->call->scores.mask, s->queries, s->keys, 0).first;
    seen.end = covey_keys_seen(s->call->scores.mask, s->queries, s->keys, s->queries - 1).end;
  }
  const bool in_one_sweep = seen.first < seen.end && seen.end - seen.first <= COVEY_CPU_SPAN_KEYS;
  if (in_one_sweep) swept = queries_that_see(s, seen);
  cut c = {.spans = {seen,
                     {0, seen.first},
                     {seen.end, s->keys},
                     {0, swept.first},
                     {swept.end, s->queries}},
           .in_one_sweep = in_one_sweep};
  for (int at = 0; at < SPANS; ++at) {
    const covey_cpu_span span = c.spans[at];
    if (at < EARLIER_QUERIES) {
      c.parts[at] = covey_ceil_div(span.end - span.first, COVEY_CPU_SPAN_KEYS);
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
      const int32_t first = c.spans[at].first + (int32_t)index * COVEY_CPU_SPAN_KEYS;
      const covey_cpu_span keys = {
          first, (int32_t)covey_min(first + COVEY_CPU_SPAN_KEYS, c.spans[at].end)};
      sweep_queries(s, keys, kv_head, c.in_one_sweep);
    } else {
      const covey_cpu_rows rows =
          covey_cpu_rows_at(s, c.spans[at], kv_head, c.parts[at] - 1 - index);
      sweep_keys(&rows, NULL, true);
    }
  }
}

const covey_cpu_pass covey_cpu_backward_pass = {5, parts_of, compute};
