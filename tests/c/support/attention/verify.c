#include "support/attention/verify.h"

#include <float.h>
#include <inttypes.h>

#include "support/attention/describe.h"
#include "support/attention/findings.h"
#include "support/attention/reference.h"
#include "support/attention/verify_gradients.h"
#include "support/parallel.h"

enum {
  REFERENCE_WORK = 24 << 20, /* Keys times dims, over the rows of one call that are compared. */
  WORK_PER_KEY = 40,         /* An exponential, in dims. */
  ROWS_PER_TASK = 48,
  TASKS_WANTED = 16,
  MOST_BYTES_REPEATED = 4 << 20
};

enum { DIM_OF_LSE = -1, DIM_OF_REMAINDER = -2 };

/* Some rows of one KV head. Rows count through a query's heads, then through the queries. */
typedef struct task {
  int64_t member, kv_head, first_row, end_row;
  findings found;
} task;

typedef struct verification {
  const attention_call *call;
  task *tasks;
  int64_t task_count;
} verification;

static int64_t least(int64_t x, int64_t y) { return x < y ? x : y; }

static findings check_row(const attention_call *call, const attention *a, int64_t query,
                          int64_t head, const expected_row *expected) {
  const arena *memory = call->memory;
  findings row = findings_of_row(query, head);
  double got[COVEY_MAX_HEAD_DIM];
  matrix out = heads_at(&a->out, head);
  matrix_load_row(&out, memory, memory->after, query, got);
  for (int64_t d = 0; d < a->v_dim; d++)
    findings_judge(&row, d, got[d], expected->out[d], expected->out_tolerance[d]);
  double lse = element_round(a->remainder.dtype ? a->remainder.dtype : COVEY_F64, expected->lse);
  if (matrix_exists(&a->lse)) {
    lse = element_load(a->lse.dtype, memory->after + matrix_offset(&a->lse, memory, head, query));
    findings_judge(&row, DIM_OF_LSE, lse, expected->lse, expected->lse_tolerance);
  }
  if (!matrix_exists(&a->remainder)) return row;
  const char *remainder = memory->after + matrix_offset(&a->remainder, memory, head, query);
  double rest = isinf(lse) || isnan(expected->greatest)
                    ? 0
                    : (expected->greatest - lse) + expected->log_total;
  findings_judge(&row, DIM_OF_REMAINDER, element_load(a->remainder.dtype, remainder), rest,
                 expected->sum_tolerance);
  return row;
}

/* So that any byte that still differs afterwards is a stray write. */
static void undo_row(const arena *memory, const attention *a, int64_t query, int64_t head) {
  matrix out = heads_at(&a->out, head);
  matrix_undo(&out, memory, query, 0, a->v_dim);
  if (matrix_exists(&a->lse)) matrix_undo(&a->lse, memory, head, query, 1);
  if (matrix_exists(&a->remainder)) matrix_undo(&a->remainder, memory, head, query, 1);
}

static void check_task(void *argument, int64_t index) {
  const verification *whole = argument;
  const attention_call *call = whole->call;
  task *t = &whole->tasks[index];
  const attention *a = &call->members[t->member];
  int64_t group = a->heads / a->kv_heads;
  int64_t work = (t->end_row - t->first_row) * a->keys * (a->dim + a->v_dim + WORK_PER_KEY);
  uint64_t period = (uint64_t)(work / (REFERENCE_WORK / whole->task_count + 1) + 1);

  expected_row computed, finite;
  finite.lse = finite.log_total = 0;
  finite.lse_tolerance = a->hides_by_lowest ? DBL_MAX : 1e6;
  finite.greatest = (double)NAN;
  finite.sum_tolerance = log((double)a->keys + 1) + 1;
  for (int64_t d = 0; d < a->v_dim; d++) {
    finite.out[d] = 0;
    /* A mean of V's elements, with its rounding. */
    finite.out_tolerance[d] = 1.02 * reference_gain(call);
  }
  kv_reference kv = reference_open(call, a, t->kv_head);
  for (int64_t row = t->first_row; row < t->end_row; row++) {
    int64_t query = row / group, head = t->kv_head * group + row % group;
    if (t->member != call->nan_member) {
      const expected_row *expected = &finite;
      bool is_sampled = row == t->first_row || row == t->end_row - 1 ||
                        rng_at((uint64_t)index, (uint64_t)row) % period == 0;
      if (is_sampled || !reference_sees_a_key(&kv, query, head)) {
        reference_row(&kv, query, head, &computed);
        expected = &computed;
      }
      findings found = check_row(call, a, query, head, expected);
      findings_merge(&t->found, &found);
    }
    undo_row(call->memory, a, query, head);
  }
  reference_close(&kv);
}

static verification plan_tasks(const attention_call *call) {
  int64_t kv_heads = 0;
  for (int64_t m = 0; m < call->member_count; m++)
    if (call->members[m].queries > 0) kv_heads += call->members[m].kv_heads;
  int64_t most_bands = TASKS_WANTED / (kv_heads + 1) + 1;
  verification whole = {call, must_allocate((size_t)(kv_heads * most_bands), sizeof(task)), 0};
  for (int64_t m = 0; m < call->member_count; m++) {
    const attention *a = &call->members[m];
    if (a->queries * a->heads == 0) continue;
    int64_t rows = a->queries * (a->heads / a->kv_heads);
    int64_t bands = least(least(most_bands, reference_most_bands(a)), rows / ROWS_PER_TASK + 1);
    for (int64_t kv_head = 0; kv_head < a->kv_heads; kv_head++)
      for (int64_t band = 0; band < bands; band++)
        whole.tasks[whole.task_count++] =
            (task){m, kv_head, rows * band / bands, rows * (band + 1) / bands, {0}};
  }
  return whole;
}

static void report(FILE *line, const attention_call *call, int64_t member, const findings *found) {
  fprintf(line, "first member %" PRId64 " (", member);
  attention_describe_member(line, call, member);
  key_range seen = keys_seen(&call->options, &call->members[member], found->token);
  fprintf(line, "): ");
  findings_print(line, found, "query");
  fprintf(line,
          " (dim -1 is lse, -2 its remainder); it has in reach keys %" PRId64 " up to %" PRId64,
          seen.first, seen.end);
}

static bool outputs_verify(const attention_call *call, FILE *line) {
  verification whole = plan_tasks(call);
  parallel_for(whole.task_count, check_task, &whole);
  findings found = {0};
  int64_t wrong = 0, first = -1, last = -1;
  for (const task *t = whole.tasks; t < whole.tasks + whole.task_count; t++) {
    if (t->found.rows == 0) continue;
    if (first < 0) first = t->member;
    if (t->member == first) findings_merge(&found, &t->found);
    wrong += t->member != last;
    last = t->member;
  }
  free(whole.tasks);
  if (wrong == 0) return true;
  fprintf(line, "%" PRId64 " members wrong, last %" PRId64 ", ", wrong, last);
  report(line, call, first, &found);
  return false;
}

static bool undo_spoiled_heads(const heads_array *x, const arena *memory) {
  bool is_spoiled = true;
  for (int64_t head = 0; head < x->heads; head++) {
    matrix one = heads_at(x, head);
    is_spoiled &= matrix_undo_spoiled(&one, memory);
  }
  return is_spoiled;
}

/* After bad indices, all that the pass writes is NaN, but the remainder and d_sinks may be
 * anything. */
static bool spoiled_verify(const attention_call *call, FILE *line) {
  const attention *a = &call->whole;
  const arena *memory = call->memory;
  bool is_spoiled = true;
  if (call->pass == PASS_FORWARD) {
    is_spoiled &= undo_spoiled_heads(&a->out, memory);
    if (matrix_exists(&a->lse)) is_spoiled &= matrix_undo_spoiled(&a->lse, memory);
    if (matrix_exists(&a->remainder)) matrix_undo_spoiled(&a->remainder, memory);
  } else {
    is_spoiled &= undo_spoiled_heads(&a->d_k, memory);
    is_spoiled &= undo_spoiled_heads(&a->d_v, memory);
    is_spoiled &= undo_spoiled_heads(&a->d_q, memory);
    if (matrix_exists(&a->d_sinks)) matrix_undo_spoiled(&a->d_sinks, memory);
  }
  if (!is_spoiled) fprintf(line, "bad indices left an output that is not all NaN");
  return is_spoiled;
}

bool attention_verify(const attention_call *call, char verdict[VERDICT_BYTES]) {
  FILE *line = fmemopen(verdict, VERDICT_BYTES, "w");
  if (!line) give_up("fmemopen failed");
  bool is_right =
      call->has_bad_indices
          ? spoiled_verify(call, line)
          : (call->pass == PASS_FORWARD ? outputs_verify : gradients_verify)(call, line);
  const arena *memory = call->memory;
  bool contained = !arena_compare(memory, memory->before, memory->after, "stray writes");
  if (!contained) fprintf(line, "%swritten outside the outputs", is_right ? "" : "; ");
  fclose(line);
  return is_right && contained;
}

/* Null, or what went wrong. */
static const char *run_into(const attention_call *call, char *image) {
  const device *on = call->memory->device;
  if (attention_launch(call) != COVEY_OK) return covey_last_error();
  device_finish(on);
  arena_download(call->memory, image);
  covey_status status = covey_check_errors(on->context, on->stream);
  if (!call->has_bad_indices && !call->pages.has_bad_entry)
    return status == COVEY_OK ? NULL : covey_last_error();
  if (status != COVEY_INVALID_ARGUMENT) return "bad indices were not reported";
  return covey_check_errors(on->context, on->stream) == COVEY_OK ? NULL : "reported twice";
}

const char *attention_prepare_backward(const attention_call *call) {
  const arena *memory = call->memory;
  attention_call forward = *call;
  forward.pass = PASS_FORWARD;
  arena_upload(memory);
  const char *complaint = run_into(&forward, memory->after);
  if (complaint) return complaint;
  for (int64_t m = call->count; m < call->member_count && !matrix_exists(&call->whole.d_sinks);
       m++) {
    const attention *a = &call->members[m];
    for (int64_t row = 0; row < a->queries * a->heads; row++) {
      matrix out = heads_at(&a->out, row % a->heads);
      matrix_undo(&out, memory, row / a->heads, 0, a->v_dim);
    }
  }
  for (int64_t i = 0; i < attention_record_count(call); i++) {
    const attention *a = attention_of_record(call, i);
    const matrix *results[] = {&a->out.first, &a->lse, &a->remainder};
    for (int64_t r = 0; r < COUNT_OF(results); r++) {
      if (!matrix_exists(results[r])) continue;
      const arena_buffer *b = &memory->buffers[results[r]->buffer];
      memcpy(memory->before + b->start, memory->after + b->start, (size_t)b->bytes);
    }
  }
  return NULL;
}

bool attention_try(const attention_call *call, char verdict[VERDICT_BYTES]) {
  const arena *memory = call->memory;
  attention_fill(call);
  bool is_backward = call->pass == PASS_BACKWARD;
  const char *complaint = is_backward ? attention_prepare_backward(call) : NULL;
  if (complaint) {
    snprintf(verdict, VERDICT_BYTES, "in the forward pass: %s", complaint);
    return false;
  }
  arena_upload(memory);
  complaint = run_into(call, memory->after);
  bool repeats = is_backward ? call->options.deterministic : memory->bytes <= MOST_BYTES_REPEATED;
  if (!complaint && repeats) {
    arena_restore(memory);
    complaint = run_into(call, memory->repeat);
    if (!complaint && !arena_equal(memory, memory->after, memory->repeat))
      complaint = "a second run gave other bits";
  }
  if (complaint) snprintf(verdict, VERDICT_BYTES, "%s", complaint);
  char wrong[VERDICT_BYTES];
  if (attention_verify(call, wrong)) return !complaint;
  size_t used = complaint ? strlen(verdict) : 0;
  snprintf(verdict + used, VERDICT_BYTES - used, "%s%.*s", complaint ? "; " : "", VERDICT_BYTES - 3,
           wrong);
  return false;
}
