#include "support/attention/verify_gradients.h"

#include <inttypes.h>
#include <stdlib.h>

#include "support/attention/describe.h"
#include "support/attention/findings.h"
#include "support/attention/gradient_reference.h"
#include "support/attention/verify_score_gradients.h"
#include "support/check.h"
#include "support/parallel.h"

enum {
  REFERENCE_WORK = 12 << 20, /* Pairs times dims, for one call's d_q, and again for the others. */
  WORK_PER_PAIR = 60,        /* An exponential and the bounds, in dims. */
  ROWS_PER_TASK = 48,
  TASKS_WANTED = 16
};

typedef enum gradient { D_Q, D_K, D_V, GRADIENT_COUNT } gradient;

/* One band of the query rows, and one of the keys, of one KV head. */
typedef struct task {
  int64_t member, kv_head, band, bands;
  findings found[GRADIENT_COUNT];
} task;

typedef struct verification {
  const attention_call *call;
  task *tasks;
  int64_t task_count;
} verification;

typedef struct sampled_key {
  int64_t key;
  row_sum d_k, d_v;
} sampled_key;

typedef struct band_check {
  task *t;
  kv_reference kv;
  int64_t group, rows; /* Rows count through a query's heads, then through the queries. */
  uint64_t seed, period;
  sampled_key *samples;
  int64_t sample_count;
} band_check;

/* A packed batch's members are followed by the runs of keys that no sequence uses. */
static const attention *part_at(const attention_call *call, int64_t member) {
  return member < call->member_count ? &call->members[member]
                                     : &call->unused[member - call->member_count];
}

static int64_t part_count(const attention_call *call) {
  return call->member_count + (call->form == FORM_PACKED ? call->count + 2 : 0);
}

static const row_sum exact_zeros;

/* With no `expected`, any finite row will do. */
static void check_row(const band_check *c, gradient which, int64_t token, int64_t head,
                      const row_sum *expected) {
  const attention_call *call = c->kv.call;
  const heads_array *x = which == D_Q   ? &c->kv.a->d_q
                         : which == D_K ? &c->kv.a->d_k
                                        : &c->kv.a->d_v;
  matrix one = heads_at(x, head);
  if (c->t->member != call->nan_member) {
    double got[COVEY_MAX_HEAD_DIM];
    matrix_load_row(&one, call->memory, call->memory->after, token, got);
    findings row = findings_of_row(token, head);
    bool is_zero = expected && expected->terms == 0;
    for (int64_t d = 0; d < one.cols; d++) {
      if (is_zero) {
        if (got[d] != 0) findings_judge(&row, d, got[d], 0, 0);
      } else if (expected) {
        findings_judge(&row, d, got[d], expected->values[d],
                       row_sum_tolerance(expected, one.dtype, d));
      } else if (!(fabs(got[d]) <= 1e9)) {
        findings_judge(&row, d, got[d], 0, 1e9);
      }
    }
    findings_merge(&c->t->found[which], &row);
  }
  matrix_undo(&one, call->memory, token, 0, one.cols);
}

static key_range band_of(const task *t, int64_t count) {
  return (key_range){count * t->band / t->bands, count * (t->band + 1) / t->bands};
}

static bool holds(key_range range, int64_t i) { return range.first <= i && i < range.end; }

/* The first and the last of all, and some of the rest. */
static bool is_sampled(const band_check *c, int64_t i, int64_t count) {
  if (c->t->member == c->kv.call->nan_member) return false;
  return i == 0 || i == count - 1 || rng_at(c->seed, (uint64_t)i) % c->period == 0;
}

/* Returns the memory of the sums. */
static double *sample_keys(band_check *c) {
  const attention *a = c->kv.a;
  key_range band = band_of(c->t, a->keys);
  c->samples = must_resize(NULL, (size_t)(band.end - band.first + 1) * sizeof *c->samples);
  for (int64_t key = band.first; key < band.end && c->rows > 0; key++)
    if (is_sampled(c, key, a->keys)) c->samples[c->sample_count++].key = key;
  int64_t width = a->dim + a->v_dim;
  double *sums = must_allocate((size_t)(3 * width * c->sample_count + 1), sizeof *sums);
  for (int64_t i = 0; i < c->sample_count; i++) {
    double *own = sums + 3 * width * i;
    c->samples[i].d_k = (row_sum){a->dim, 0, own, own + width, own + 2 * width};
    c->samples[i].d_v =
        (row_sum){a->v_dim, 0, own + a->dim, own + width + a->dim, own + 2 * width + a->dim};
  }
  return sums;
}

static void check_sampled_query(const band_check *c, const query_reference *row, int64_t query,
                                int64_t head, key_range seen) {
  double values[COVEY_MAX_HEAD_DIM], errors[COVEY_MAX_HEAD_DIM], lost[COVEY_MAX_HEAD_DIM];
  row_sum d_q = {c->kv.a->dim, 0, values, errors, lost};
  for (int64_t d = 0; d < d_q.dim; d++) values[d] = errors[d] = lost[d] = 0;
  for (int64_t key = seen.first; key < seen.end; key++) {
    pair_terms terms = reference_pair(&c->kv, row, key);
    if (!terms.is_hidden)
      row_sum_add(&d_q, &c->kv, terms.d_product, c->kv.k + key * d_q.dim, seen.end - seen.first);
  }
  check_row(c, D_Q, query, head, &d_q);
}

/* Checks the band's d_q, and sums the sampled keys' gradients. Returns the keys that are seen. */
static key_range walk_queries(const band_check *c) {
  const attention *a = c->kv.a;
  key_range band = band_of(c->t, c->rows), all_seen = {a->keys, 0};
  for (int64_t r = 0; r < c->rows; r++) {
    int64_t query = r / c->group, head = c->t->kv_head * c->group + r % c->group;
    key_range seen = keys_seen(&c->kv.call->options, a, query);
    if (seen.first >= seen.end) {
      if (holds(band, r)) check_row(c, D_Q, query, head, &exact_zeros);
      continue;
    }
    if (seen.first < all_seen.first) all_seen.first = seen.first;
    all_seen.end = seen.end;
    query_reference row;
    bool is_loaded = holds(band, r) && is_sampled(c, r, c->rows);
    if (is_loaded) {
      reference_query(&c->kv, query, head, &row);
      check_sampled_query(c, &row, query, head, seen);
    } else if (holds(band, r)) {
      check_row(c, D_Q, query, head,
                reference_sees_a_key(&c->kv, query, head) ? NULL : &exact_zeros);
    }
    for (sampled_key *s = c->samples; s < c->samples + c->sample_count; s++) {
      if (!holds(seen, s->key)) continue;
      if (!is_loaded) reference_query(&c->kv, query, head, &row);
      is_loaded = true;
      pair_terms terms = reference_pair(&c->kv, &row, s->key);
      if (terms.is_hidden) continue;
      row_sum_add(&s->d_k, &c->kv, terms.d_product, row.q, c->rows);
      row_sum_add(&s->d_v, &c->kv, terms.weight, row.d_out, c->rows);
    }
  }
  return all_seen;
}

static void check_task(void *argument, int64_t index) {
  const verification *whole = argument;
  task *t = &whole->tasks[index];
  const attention *a = part_at(whole->call, t->member);
  band_check c = {t, reference_open(whole->call, a, t->kv_head), a->heads / a->kv_heads,
                  .seed = (uint64_t)index};
  c.rows = a->queries * c.group;
  int64_t work = c.rows * a->keys / t->bands * (a->dim + a->v_dim + WORK_PER_PAIR);
  c.period = (uint64_t)(work / (REFERENCE_WORK / whole->task_count + 1) + 1);
  double *sums = sample_keys(&c);
  key_range seen = walk_queries(&c), band = band_of(t, a->keys);
  for (int64_t key = band.first, next = 0; key < band.end; key++) {
    bool is_seen = holds(seen, key) && attention_shows_key(a, whole->call->memory, key);
    const row_sum *d_k = is_seen ? NULL : &exact_zeros, *d_v = d_k;
    if (next < c.sample_count && c.samples[next].key == key) {
      d_k = &c.samples[next].d_k;
      d_v = &c.samples[next++].d_v;
    }
    check_row(&c, D_K, key, t->kv_head, d_k);
    check_row(&c, D_V, key, t->kv_head, d_v);
  }
  free(sums);
  free(c.samples);
  reference_close(&c.kv);
}

static verification plan_tasks(const attention_call *call) {
  int64_t busy = 0, kv_heads = 0;
  for (int64_t m = 0; m < part_count(call); m++) {
    const attention *a = part_at(call, m);
    if (a->queries + a->keys > 0) kv_heads += a->kv_heads;
    if (a->queries * a->keys > 0) busy += a->kv_heads;
  }
  int64_t most_bands = TASKS_WANTED / (busy + 1) + 1;
  verification whole = {call, must_allocate((size_t)(kv_heads * most_bands), sizeof(task)), 0};
  for (int64_t m = 0; m < part_count(call); m++) {
    const attention *a = part_at(call, m);
    for (int64_t kv_head = 0; kv_head < a->kv_heads && a->queries + a->keys > 0; kv_head++) {
      int64_t bands = (a->queries * (a->heads / a->kv_heads) + a->keys) / ROWS_PER_TASK + 1;
      if (bands > most_bands) bands = most_bands;
      if (bands > reference_most_bands(a)) bands = reference_most_bands(a);
      if (a->queries * a->keys == 0) bands = 1;
      for (int64_t band = 0; band < bands; band++)
        whole.tasks[whole.task_count++] =
            (task){.member = m, .kv_head = kv_head, .band = band, .bands = bands};
    }
  }
  return whole;
}

/* Returns the first member in which the gradient is wrong, or -1. */
static int64_t report(const verification *whole, gradient which, FILE *line) {
  static const char *const names[GRADIENT_COUNT] = {"d_q", "d_k", "d_v"};
  findings found = {0};
  int64_t wrong = 0, first = -1, last = -1;
  for (const task *t = whole->tasks; t < whole->tasks + whole->task_count; t++) {
    if (t->found[which].rows == 0) continue;
    if (first < 0) first = t->member;
    if (t->member == first) findings_merge(&found, &t->found[which]);
    wrong += t->member != last;
    last = t->member;
  }
  if (first < 0) return first;
  const attention *a = part_at(whole->call, first);
  fprintf(line, "%s wrong in %" PRId64 " members, first ", names[which], wrong);
  if (first < whole->call->member_count)
    fprintf(line, "%" PRId64 " (%" PRId64 "x%" PRId64 "): ", first, a->queries, a->keys);
  else
    fprintf(line, "the %" PRId64 " UNUSED keys from %" PRId64 ": ", a->keys, a->first_key);
  findings_print(line, &found, which == D_Q ? "query" : "key");
  fprintf(line, " | ");
  return first;
}

bool gradients_verify(const attention_call *call, FILE *line) {
  verification whole = plan_tasks(call);
  parallel_for(whole.task_count, check_task, &whole);
  int64_t culprit = -1;
  for (gradient which = D_Q; which < GRADIENT_COUNT; which++) {
    int64_t first = report(&whole, which, line);
    if (culprit < 0) culprit = first;
  }
  free(whole.tasks);
  int64_t by_scores = score_gradients_verify(call, line);
  if (culprit < 0) culprit = by_scores;
  if (culprit >= 0 && culprit < call->member_count) {
    fprintf(line, "member %" PRId64 " is ", culprit);
    attention_describe_member(line, call, culprit);
  }
  return culprit < 0;
}
