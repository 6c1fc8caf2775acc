/* LoRA's formulas in f64, one adapter at a time, with a bound on each element's error. */
#include <inttypes.h>

#include "support/census.h"
#include "support/lora/call.h"
#include "support/moe/bounded.h"
#include "support/moe/scratch.h"

typedef struct judge {
  const lora_call *call;
  arithmetic how;
  int64_t adapter;       /* -1 stands for none, and -2 for every bad index. */
  int64_t *tokens, size; /* Those that have it. */
  FILE *report;
  int64_t wrong;
} judge;

static bool is_stack(lora_role role) { return role == LORA_A || role == LORA_B || role > LORA_D_X; }

/* The adapter's matrix, or else all of the one that has its tokens' rows. */
static matrix matrix_for(const judge *j, lora_role role) {
  return lora_matrix(j->call, role, is_stack(role) ? j->adapter : 0);
}

static grid full_of(const judge *j, lora_role role, double value) {
  const matrix x = matrix_for(j, role);
  const grid all = grid_create(is_stack(role) ? x.rows : j->size, x.cols);
  for (int64_t at = 0; at < all.rows * all.cols; at++) all.at[at].value = value;
  return all;
}

static grid load(const judge *j, lora_role role) {
  const matrix x = matrix_for(j, role);
  const grid all = full_of(j, role, 0);
  for (int64_t i = 0; i < all.rows; i++)
    for (int64_t col = 0; col < all.cols; col++)
      grid_row(all, i)[col].value =
          matrix_at(&x, j->call->memory, is_stack(role) ? i : j->tokens[i], col);
  return all;
}

/* These three take their arguments over. */
static grid transposed(grid x) {
  const grid result = grid_transposed(x);
  free(x.at);
  return result;
}

static grid product(const judge *j, double scale, grid a, grid b) {
  arithmetic how = j->how;
  how.exact = grid_is_integral(a) && grid_is_integral(b);
  const grid result = grid_product(&how, a, b, NULL);
  for (bounded *x = result.at; scale != 1 && x < result.at + result.rows * result.cols; x++)
    *x = bounded_times(&j->how, *x, (bounded){scale, 0});
  free(a.at);
  free(b.at);
  return result;
}

static grid rounded(const judge *j, grid x) {
  for (int64_t at = 0; at < x.rows * x.cols; at++) x.at[at] = bounded_round(j->how.dtype, x.at[at]);
  return x;
}

/* An output starts as NaN too, so a NaN must show other bits. It frees `expected`. */
static void compare(judge *j, lora_role role, grid expected) {
  const arena *memory = j->call->memory;
  const matrix x = matrix_for(j, role);
  for (int64_t i = 0; i < expected.rows && x.cols > 0; i++) {
    const int64_t row = is_stack(role) ? i : j->tokens[i];
    for (int64_t col = 0; col < x.cols; col++) {
      const int64_t at = matrix_offset(&x, memory, row, col);
      const double got = element_load(x.dtype, memory->after + at);
      const bounded right = bounded_round(x.dtype, grid_row(expected, i)[col]);
      const size_t size = (size_t)facts_of(x.dtype)->size;
      if (isnan(right.value)
              ? isnan(got) && memcmp(memory->after + at, memory->before + at, size) != 0
              : !isfinite(right.error) || fabs(got - right.value) <= right.error)
        continue;
      census_count_wrong_element();
      if (j->wrong++) continue;
      fprintf(j->report,
              "%s[%" PRId64 "][%" PRId64 "] of adapter %" PRId64 " is %.9g, not %.9g within %.2g; ",
              lora_role_names[role], row, col, j->adapter, got, right.value, right.error);
    }
    matrix_undo(&x, memory, row, 0, x.cols);
  }
  free(expected.at);
}

static grid shrunk(const judge *j) {
  return rounded(j, product(j, 1, load(j, LORA_X), transposed(load(j, LORA_A))));
}

/* In place, the rows of tokens without a good adapter are left to the search for stray writes. */
static void judge_forward(judge *j) {
  if (j->size == 0 || (j->adapter < 0 && j->call->is_in_place)) return;
  const bool has_base = matrix_exists(&j->call->stacks[LORA_BASE].first) && j->adapter >= -1;
  const grid out =
      has_base ? load(j, LORA_BASE) : full_of(j, LORA_OUT, j->adapter < -1 ? (double)NAN : 0);
  if (j->adapter >= 0) {
    const grid added = product(j, j->call->problem.scale, shrunk(j), transposed(load(j, LORA_B)));
    for (int64_t at = 0; at < out.rows * out.cols; at++) {
      bounded_sum sum = {0};
      bounded_add(&sum, out.at[at]);
      bounded_add(&sum, bounded_may_round(&j->how, added.at[at]));
      out.at[at] = bounded_total(&j->how, sum);
    }
    free(added.at);
  }
  compare(j, LORA_OUT, out);
}

static grid gradient(const judge *j, lora_role role) {
  if (j->adapter == -1 || j->call->has_bad_index)
    return full_of(j, role, j->adapter == -1 ? 0 : (double)NAN);
  if (j->size == 0) return full_of(j, role, 0);
  const double scale = j->call->problem.scale;
  /* grid_product allows for TF32's rounding of integers in its first factor alone. */
  if (role == LORA_D_B)
    return transposed(product(j, scale, transposed(shrunk(j)), load(j, LORA_D_OUT)));
  const grid d_shrunk = rounded(j, product(j, scale, load(j, LORA_D_OUT), load(j, LORA_B)));
  return role == LORA_D_X ? product(j, 1, d_shrunk, load(j, LORA_A))
                          : product(j, 1, transposed(d_shrunk), load(j, LORA_X));
}

static void judge_backward(judge *j) {
  for (lora_role role = LORA_D_X; role < (j->adapter < 0 ? LORA_D_A : LORA_ROLES); role++)
    if (matrix_exists(&j->call->stacks[role].first)) compare(j, role, gradient(j, role));
}

static bool verify(const lora_call *call, char verdict[VERDICT_BYTES]) {
  const covey_lora_problem *p = &call->problem;
  const covey_dtype dtype = call->options.dtype;
  verdict[0] = '\0';
  judge j = {call,
             {dtype, dtype == COVEY_F64 ? 0x1p-52 : 0x1p-23, .tf32 = call->options.allow_tf32},
             .tokens = must_allocate((size_t)p->tokens, sizeof *j.tokens),
             .report = fmemopen(verdict, VERDICT_BYTES, "w")};
  if (!j.report) give_up("fmemopen failed");
  for (j.adapter = -2; j.adapter < p->adapters; j.adapter++) {
    j.size = 0;
    for (int64_t token = 0; token < p->tokens; token++) {
      const int64_t own = lora_index_at(call, token);
      if ((own < -1 || own >= p->adapters ? -2 : own) == j.adapter) j.tokens[j.size++] = token;
    }
    (call->is_backward ? judge_backward : judge_forward)(&j);
  }
  if (j.wrong) fprintf(j.report, "%" PRId64 " are wrong; ", j.wrong);
  const arena *memory = call->memory;
  const arena_buffer *stray = arena_compare(memory, memory->before, memory->after, "stray writes");
  if (stray) fprintf(j.report, "bytes that are no output changed, in or beside %s", stray->role);
  fclose(j.report);
  free(j.tokens);
  return verdict[0] == '\0';
}

/* Null, or what went wrong. */
static const char *run_into(const lora_call *call, char *image) {
  const device *on = call->memory->device;
  if (lora_launch(call) != COVEY_OK) return covey_last_error();
  device_finish(on);
  arena_download(call->memory, image);
  const bool has_report = covey_check_errors(on->context, on->stream) != COVEY_OK;
  const char *complaint = scratch_complaint();
  if (complaint) return complaint;
  const bool is_due = call->has_bad_index && (call->is_backward || call->problem.n > 0);
  if (!has_report) return is_due ? "no bad index was reported" : NULL;
  return is_due && strstr(covey_last_error(), "LoRA") ? NULL : covey_last_error();
}

bool lora_try(const lora_call *call, char verdict[VERDICT_BYTES]) {
  const arena *memory = call->memory;
  arena_upload(memory);
  const char *complaint = run_into(call, memory->after);
  if (!complaint) {
    arena_restore(memory);
    complaint = run_into(call, memory->repeat);
    if (!complaint && !arena_equal(memory, memory->after, memory->repeat))
      complaint = "a second run gave other bits";
    /* A wrong element says more than a difference does. */
    if (!verify(call, verdict)) return false;
  }
  if (complaint) snprintf(verdict, VERDICT_BYTES, "%s", complaint);
  return !complaint;
}
