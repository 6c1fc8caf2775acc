#include "support/moe/verify.h"

#include <inttypes.h>

#include "support/census.h"
#include "support/moe/reference.h"
#include "support/moe/scratch.h"

static void verify_integers(const experts_call *call, layer_role role, const int32_t *expected,
                            FILE *report) {
  const matrix *x = &call->arrays[role].first;
  if (x->cols == 0) return;
  const int32_t *got = (const void *)(call->memory->after + matrix_offset(x, call->memory, 0, 0));
  for (int64_t j = 0, wrong = 0; j < x->cols; j++) {
    if (got[j] == expected[j]) continue;
    census_count_wrong_element();
    if (wrong++) continue;
    fprintf(report, "%s[%" PRId64 "] is %d, not %d; ", role_names[role], j, got[j], expected[j]);
  }
  matrix_undo(x, call->memory, 0, 0, x->cols);
}

static void verify_offsets(const experts_call *call, FILE *report) {
  int32_t *expected = must_allocate((size_t)call->sizes.experts, sizeof *expected);
  for (int64_t e = 0; e < call->sizes.experts; e++)
    expected[e] = call->has_bad_choice ? -1 : call->offsets[e];
  verify_integers(call, OFFSETS, expected, report);
  free(expected);
}

static bool is_right(const experts_call *call, layer_role role, double got, bounded expected) {
  /* A slope of 0 may stop a NaN, and a NaN's own slope is not defined. */
  if (isnan(expected.value))
    return isnan(got) ||
           (role == D_PROJECTED && (!call->has_bad_choice || call->sizes.experts == 0));
  return !isfinite(expected.error) || fabs(got - expected.value) <= expected.error;
}

static void name_row(const experts_call *call, layer_role role, int64_t row, FILE *report) {
  if (role != PROJECTED && role != D_PROJECTED) return;
  int32_t choice = call->order[row], expert = call->expert_of[choice];
  fprintf(report, " (choice %d, row %" PRId64 " of expert %d)", choice,
          row - first_row_of(call, expert), expert);
}

static void verify_reals(const experts_call *call, layer_role role, grid expected, FILE *report) {
  const layer_array *array = &call->arrays[role];
  const arena *memory = call->memory;
  int64_t wrong = 0, last_row = 0, least_column = INT64_MAX, most_column = 0;
  for (int64_t row = 0; row < expected.rows && expected.cols > 0; row++) {
    int64_t e = row / array->first.rows, i = row % array->first.rows;
    matrix x = array_matrix(array, e);
    for (int64_t j = 0; j < x.cols; j++) {
      double got = element_load(x.dtype, memory->after + matrix_offset(&x, memory, i, j));
      bounded right = bounded_round(x.dtype, grid_row(expected, row)[j]);
      /* An output starts as NaN too, so one that a bad choice spoils must show other bits. But
       * a NaN token may hand those same bits on. */
      int64_t at = matrix_offset(&x, memory, i, j);
      bool is_stale =
          call->has_bad_choice && call->nan_token < 0 && isnan(got) &&
          memcmp(memory->after + at, memory->before + at, (size_t)facts_of(x.dtype)->size) == 0;
      if (!is_stale && is_right(call, role, got, right)) continue;
      census_count_wrong_element();
      last_row = row;
      if (j < least_column) least_column = j;
      if (j > most_column) most_column = j;
      if (wrong++) continue;
      fprintf(report, "%s[%" PRId64 "][%" PRId64 "][%" PRId64 "]", role_names[role], e, i, j);
      name_row(call, role, i, report);
      fprintf(report, " is %.9g, not %.9g within %.2g", got, right.value, right.error);
    }
    matrix_undo(&x, memory, i, 0, x.cols);
  }
  if (wrong)
    fprintf(report,
            ", first of %" PRId64 " up to [%" PRId64 "][%" PRId64 "] in columns %" PRId64
            " to %" PRId64 "; ",
            wrong, last_row / array->first.rows, last_row % array->first.rows, least_column,
            most_column);
}

bool experts_verify(const experts_call *call, char verdict[VERDICT_BYTES]) {
  verdict[0] = '\0';
  FILE *report = fmemopen(verdict, VERDICT_BYTES, "w");
  if (!report) give_up("fmemopen failed");
  if (call->function == CALL_ROUTE) {
    verify_offsets(call, report);
    verify_integers(call, ORDER, call->order, report);
    verify_integers(call, ROWS, call->rows, report);
  } else {
    grid expected[ROLE_COUNT] = {0};
    experts_reference(call, expected);
    for (layer_role role = 0; role < ROLE_COUNT; role++) {
      if (!call->arrays[role].is_null) verify_reals(call, role, expected[role], report);
      free(expected[role].at);
    }
  }
  const arena *memory = call->memory;
  const arena_buffer *stray = arena_compare(memory, memory->before, memory->after, "stray writes");
  if (stray) fprintf(report, "bytes that are no output changed, in or beside %s", stray->role);
  fclose(report);
  return verdict[0] == '\0';
}

/* A call whose outputs are all empty or zero need not look. */
static bool must_read_choices(const experts_call *call) {
  const layer_sizes *sizes = &call->sizes;
  if (call->function == CALL_ROUTE) return true;
  bool has_output = false;
  for (layer_role role = 0; role < ROLE_COUNT; role++)
    has_output |= experts_writes(call->function, role) && !call->arrays[role].is_null;
  return has_output && sizes->experts > 0 && sizes->hidden_size > 0 && sizes->width > 0;
}

/* Null, or what went wrong. */
static const char *run_into(const experts_call *call, char *image) {
  const device *on = call->memory->device;
  if (experts_launch(call) != COVEY_OK) return covey_last_error();
  device_finish(on);
  arena_download(call->memory, image);
  covey_status status = covey_check_errors(on->context, on->stream);
  const char *complaint = scratch_complaint();
  if (complaint) return complaint;
  if (!call->has_bad_choice) return status == COVEY_OK ? NULL : covey_last_error();
  if (status != COVEY_OK &&
      !strstr(covey_last_error(), call->function == CALL_ROUTE ? "routing" : "expert layer"))
    return covey_last_error();
  if (status == COVEY_OK) return must_read_choices(call) ? "no bad choice was reported" : NULL;
  return covey_check_errors(on->context, on->stream) == COVEY_OK ? NULL : "reported twice";
}

bool experts_try(const experts_call *call, char verdict[VERDICT_BYTES]) {
  const arena *memory = call->memory;
  arena_upload(memory);
  const char *complaint = run_into(call, memory->after);
  if (!complaint) {
    arena_restore(memory);
    complaint = run_into(call, memory->repeat);
    if (!complaint && !arena_equal(memory, memory->after, memory->repeat))
      complaint = "a second run gave other bits";
    /* A wrong element says more than a difference does. */
    if (!experts_verify(call, verdict)) return false;
  }
  if (complaint) snprintf(verdict, VERDICT_BYTES, "%s", complaint);
  return !complaint;
}
