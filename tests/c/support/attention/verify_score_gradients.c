#include "support/attention/verify_score_gradients.h"

#include <inttypes.h>
#include <stdlib.h>

#include "support/attention/findings.h"
#include "support/attention/gradient_reference.h"
#include "support/check.h"
#include "support/parallel.h"

enum {
  REFERENCE_WORK = 24 << 20, /* Pairs times dims, for one call's d_bias. */
  WORK_PER_PAIR = 60
};

typedef struct verification {
  const attention_call *call;
  int64_t count;          /* Of each gradient's separate arrays. */
  int64_t members_in_sum; /* Of each d_bias. */
  findings *found;
} verification;

typedef struct element_sum {
  double value, error, lost;
  int64_t terms;
} element_sum;

/* The queries whose rows of d_bias are compared. The others need only be finite, and 0 out of
 * reach. */
typedef struct sample {
  int64_t *queries, count, heads;
  element_sum *sums; /* [heads][count][keys] */
} sample;

static sample sample_of(const verification *whole, const attention *a) {
  int64_t work =
      whole->members_in_sum * a->heads * a->queries * a->keys * (a->dim + a->v_dim + WORK_PER_PAIR);
  uint64_t period = (uint64_t)(work / (REFERENCE_WORK / whole->count + 1) + 1);
  sample s = {.queries = must_allocate((size_t)a->queries, sizeof *s.queries),
              .heads = a->d_bias.head_stride ? a->heads : 1};
  for (int64_t query = 0; query < a->queries && a->number != whole->call->nan_member; query++)
    if (query == a->queries - 1 || rng_at((uint64_t)a->number, (uint64_t)query) % period == 0)
      s.queries[s.count++] = query;
  s.sums = must_allocate((size_t)(s.heads * s.count * a->keys), sizeof *s.sums);
  return s;
}

static void add_head(const kv_reference *kv, int64_t head, const sample *s, double sum_error) {
  const attention *a = kv->a;
  for (int64_t i = 0; i < s->count; i++) {
    key_range seen = keys_seen(&kv->call->options, a, s->queries[i]);
    query_reference row;
    reference_query(kv, s->queries[i], head, &row);
    for (int64_t key = seen.first; key < seen.end; key++) {
      pair_terms terms = reference_pair(kv, &row, key);
      if (terms.is_hidden) continue;
      element_sum *sum = &s->sums[(head % s->heads * s->count + i) * a->keys + key];
      reference_add(&sum->value, &sum->lost, terms.d_score.value);
      sum->error += terms.d_score.error + sum_error * fabs(terms.d_score.value);
      sum->terms++;
    }
  }
}

/* With no `expected`, the row is not in the sample. */
static findings check_row(const attention_call *call, const attention *a, int64_t query,
                          int64_t head, element_sum *expected) {
  const arena *memory = call->memory;
  matrix x = heads_at(&a->d_bias, head);
  key_range seen = keys_seen(&call->options, a, query);
  findings row = findings_of_row(query, head);
  for (int64_t key = 0; key < a->keys && a->number != call->nan_member; key++) {
    double got = element_load(x.dtype, memory->after + matrix_offset(&x, memory, query, key));
    if (!expected) {
      findings_judge(&row, key, got, 0, seen.first <= key && key < seen.end ? 1e9 : 0);
      continue;
    }
    element_sum *sum = &expected[key];
    /* An f64 sum may reach 16 bits by way of f32. */
    if (facts_of(x.dtype)->size == 2) sum->error += 0x1p-24 * fabs(sum->value);
    const row_sum alone = {1, sum->terms, &sum->value, &sum->error, NULL};
    findings_judge(&row, key, got, sum->value, row_sum_tolerance(&alone, x.dtype, 0));
  }
  matrix_undo(&x, memory, query, 0, a->keys);
  return row;
}

static void check_d_bias(void *argument, int64_t index) {
  const verification *whole = argument;
  const attention_call *call = whole->call;
  const attention *a = &call->members[index];
  if (!matrix_exists(&a->d_bias.first) || a->heads * a->queries * a->keys == 0) return;
  sample s = sample_of(whole, a);
  double sum_error = reference_sum_error(call, whole->members_in_sum * a->heads / s.heads);
  int64_t group = a->heads / a->kv_heads;
  for (int64_t i = 0; i < whole->members_in_sum * a->kv_heads; i++) {
    int64_t kv_head = i % a->kv_heads;
    kv_reference kv = reference_open(call, a + i / a->kv_heads, kv_head);
    for (int64_t head = kv_head * group; head < (kv_head + 1) * group; head++)
      add_head(&kv, head, &s, sum_error);
    reference_close(&kv);
  }
  for (int64_t head = 0; head < s.heads; head++) {
    for (int64_t query = 0, next = 0; query < a->queries; query++) {
      bool is_sampled = next < s.count && s.queries[next] == query;
      findings row = check_row(call, a, query, head,
                               is_sampled ? &s.sums[(head * s.count + next++) * a->keys] : NULL);
      findings_merge(&whole->found[index], &row);
    }
  }
  free(s.queries);
  free(s.sums);
}

static void check_d_sinks(void *argument, int64_t index) {
  const verification *whole = argument;
  const attention_call *call = whole->call;
  const arena *memory = call->memory;
  const attention *a = call->form == FORM_PACKED ? &call->whole : &call->members[index];
  const matrix *x = &a->d_sinks;
  if (!matrix_exists(x) || a->heads == 0) return;
  for (int64_t head = 0; head < a->heads && index != call->nan_member; head++) {
    bounded expected = reference_d_sink(call, a, head);
    findings row = findings_of_row(0, head);
    findings_judge(&row, 0,
                   element_load(x->dtype, memory->after + matrix_offset(x, memory, 0, head)),
                   expected.value, expected.error);
    findings_merge(&whole->found[index], &row);
  }
  matrix_undo(x, memory, 0, 0, a->heads);
}

static int64_t verify(verification whole, void (*check)(void *, int64_t), const char *name,
                      FILE *line) {
  whole.found = must_allocate((size_t)whole.count, sizeof *whole.found);
  parallel_for(whole.count, check, &whole);
  int64_t wrong = 0, first = -1;
  for (int64_t i = 0; i < whole.count; i++)
    if (whole.found[i].rows > 0 && wrong++ == 0) first = i;
  if (wrong > 0) {
    fprintf(line, "%s wrong in %" PRId64 " members, first %" PRId64 ": ", name, wrong, first);
    findings_print(line, &whole.found[first], "query");
    fprintf(line, " | ");
  }
  free(whole.found);
  return first;
}

int64_t score_gradients_verify(const attention_call *call, FILE *line) {
  bool is_shared =
      call->form == FORM_BATCHED && call->count > 0 && !call->whole.d_bias.members.stride;
  verification biases = {call, is_shared ? 1 : call->count, is_shared ? call->count : 1, NULL};
  verification sinks = {call, call->form == FORM_PACKED ? 1 : call->count, 1, NULL};
  int64_t by_bias = verify(biases, check_d_bias, "d_bias (a dim is a key)", line);
  int64_t by_sinks = verify(sinks, check_d_sinks, "d_sinks", line);
  return by_bias >= 0 ? by_bias : by_sinks;
}
