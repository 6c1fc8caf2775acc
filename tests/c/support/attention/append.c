#include "support/attention/append.h"

#include <inttypes.h>

#include "support/gemm/draw.h"
#include "support/refusal.h"

/* ---- Drawing --------------------------------------------------------------------------------- */

static bool has_option(const append_call *call, rng *r, int percent) {
  return call->fault != APPEND_SOUND || rng_percent(r, percent);
}

static int64_t draw_count(const append_call *call, rng *r, int64_t most) {
  return has_option(call, r, 92) ? rng_between(r, 1, most) : 0;
}

static void draw_sizes(append_call *call, rng *r) {
  covey_append_problem *p = &call->problem;
  p->sequences = draw_count(call, r, MOST_APPENDED_SEQUENCES);
  p->tokens = draw_count(call, r, 7);
  p->queries = draw_count(call, r, 4);
  p->heads = draw_count(call, r, 4);
  p->kv_heads = draw_count(call, r, 3);
  p->dim = draw_count(call, r, rng_percent(r, 15) ? COVEY_MAX_HEAD_DIM - 1 : 40);
  p->dim += call->fault != APPEND_SOUND;
  p->v_dim = rng_percent(r, 60) ? p->dim : draw_count(call, r, 140);
  p->pages.width = has_option(call, r, 70) ? rng_between(r, 2, MOST_APPEND_ENTRIES) : 1;
  p->pages.size = p->tokens / p->pages.width + rng_between(r, 1, 6);
  p->pages.count = p->sequences * p->pages.width + rng_between(r, 0, 2);
  if (p->dim < 2 || !has_option(call, r, 70)) return;
  p->rotary.dim = 2 * (rng_percent(r, 50) ? p->dim / 2 : rng_between(r, 1, p->dim / 2));
  p->rotary.interleaved = rng_percent(r, 50);
  p->rotary.queries_advance = rng_percent(r, 50);
  if (facts_of(call->options.dtype)->size == 2 && rng_percent(r, 50)) p->rotary.dtype = COVEY_F32;
}

static void draw_heads(const append_call *call, rng *r, heads_array *x, const int64_t sides[4],
                       bool is_output, const char *role) {
  *x = heads_shaped(call->options.dtype, sides[1], sides[2], sides[3]);
  heads_stack(x, sides[0]);
  x->first.values = is_output ? VALUES_PADDING : VALUES_INTEGERS;
  x->first.seed = rng_next(r);
  heads_reserve(x, call->memory, heads_draw_strides(x, r, draw_style(r), is_output), role, 0);
}

static matrix draw_matrix(const append_call *call, rng *r, covey_dtype dtype, int64_t rows,
                          int64_t cols, const char *role) {
  matrix x = {dtype, rows, cols, .values = VALUES_INTEGERS, .seed = rng_next(r)};
  matrix_reserve(&x, call->memory, matrix_draw_strides(&x, r, draw_style(r), true), role, 0);
  return x;
}

static matrix dense_vector(const append_call *call, covey_dtype dtype, int64_t length,
                           const char *role) {
  matrix x = {dtype, 1, length, .row_stride = length, .col_stride = 1};
  matrix_reserve(&x, call->memory, 1, role, 0);
  return x;
}

static matrix draw_indices(const append_call *call, rng *r, const char *role) {
  return dense_vector(call, rng_percent(r, 50) ? COVEY_F32 : COVEY_F64, call->problem.sequences,
                      role);
}

static void draw_arrays(append_call *call, rng *r) {
  const covey_append_problem *p = &call->problem;
  const int64_t count = p->sequences, pages = p->pages.count, size = p->pages.size;
  draw_heads(call, r, &call->q, (const int64_t[]){count, p->queries, p->heads, p->dim}, false, "q");
  draw_heads(call, r, &call->k, (const int64_t[]){count, p->tokens, p->kv_heads, p->dim}, false,
             "k");
  draw_heads(call, r, &call->v, (const int64_t[]){count, p->tokens, p->kv_heads, p->v_dim}, false,
             "v");
  draw_heads(call, r, &call->k_pages, (const int64_t[]){pages, size, p->kv_heads, p->dim}, true,
             "k_pages");
  draw_heads(call, r, &call->v_pages, (const int64_t[]){pages, size, p->kv_heads, p->v_dim}, true,
             "v_pages");
  if (p->pages.width == 1 && count > 0 && rng_percent(r, 60))
    call->own_pages = dense_vector(call, COVEY_F32, count, "own_pages");
  else
    call->table = draw_matrix(call, r, COVEY_F32, count, p->pages.width, "table");
  if (has_option(call, r, 80)) call->ends = draw_indices(call, r, "ends");
  if (has_option(call, r, 30)) call->first_slots = draw_indices(call, r, "first_slots");
  if (has_option(call, r, 80))
    call->q_out =
        dense_vector(call, call->options.dtype, count * p->queries * p->heads * p->dim, "q_out");
  if (has_option(call, r, 80))
    call->q_offsets = dense_vector(call, COVEY_F32, count + 1, "q_offsets");
  if (has_option(call, r, 80)) call->used_keys = dense_vector(call, COVEY_F32, count, "used_keys");
}

/* Returns the greatest end. Entries that no token needs name no page. */
static int64_t draw_slots(append_call *call, rng *r) {
  covey_append_problem *p = &call->problem;
  const int64_t size = p->pages.size, last = size * p->pages.width - p->tokens;
  const int64_t turn = rng_between(r, 0, p->pages.count);
  if (!matrix_exists(&call->ends)) p->end = rng_between(r, 0, last);
  int64_t greatest = 0;
  for (int64_t s = 0; s < p->sequences; s++) {
    const int64_t own = rng_percent(r, 25) ? last : rng_between(r, 0, last);
    const int64_t end = call->end_of[s] = matrix_exists(&call->ends) ? own : p->end;
    if (end > greatest) greatest = end;
    if (matrix_exists(&call->first_slots)) call->first_of[s] = rng_between(r, 0, end);
    for (int64_t entry = 0; entry < p->pages.width; entry++) call->page_of[s][entry] = -1;
    for (int64_t slot = end; slot < end + p->tokens; slot++) {
      const int64_t page = (slot / size * p->sequences + s + turn) % p->pages.count;
      call->page_of[s][slot / size] = (int32_t)(matrix_exists(&call->own_pages) ? s : page);
    }
  }
  return greatest;
}

/* With just enough positions, so that a read past them would meet NaN. */
static void draw_rotary(append_call *call, rng *r, int64_t greatest_end) {
  covey_append_problem *p = &call->problem;
  covey_rotary *rotary = &p->rotary;
  if (rotary->dim == 0) return;
  int64_t queries = matrix_exists(&call->q_out) && p->heads > 0 ? p->queries : 0;
  if (queries > 1 && !rotary->queries_advance) queries = 1;
  rotary->positions = greatest_end + (queries > p->tokens ? queries : p->tokens);
  if (call->fault == APPEND_PAST_THE_POSITIONS) rotary->positions--;
  const covey_dtype dtype = rotary->dtype ? rotary->dtype : call->options.dtype;
  call->cos = draw_matrix(call, r, dtype, rotary->positions, rotary->dim / 2, "cos");
  call->sin = draw_matrix(call, r, dtype, rotary->positions, rotary->dim / 2, "sin");
}

/* It returns the greatest end that needs rotary positions. */
static int64_t spoil(append_call *call, int64_t greatest_end) {
  const covey_append_problem *p = &call->problem;
  const int64_t s = p->sequences - 1;
  switch (call->fault) {
  case APPEND_PAST_THE_TABLE:
    return call->end_of[s] = p->pages.size * p->pages.width - p->tokens + 1;
  case APPEND_NEGATIVE_END: call->end_of[s] = -1; break;
  case APPEND_FIRST_PAST_END: call->first_of[s] = call->end_of[s] + 1; break;
  case APPEND_BAD_PAGE:
    call->page_of[s][call->end_of[s] / p->pages.size] = (int32_t)p->pages.count;
    break;
  default: break;
  }
  return greatest_end;
}

static void write_integer(const matrix *x, const arena *memory, int64_t i, int64_t j,
                          int64_t value) {
  if (matrix_exists(x)) /* The low half of a number comes first. */
    memcpy(memory->before + matrix_offset(x, memory, i, j), &value,
           (size_t)facts_of(x->dtype)->size);
}

static covey_sequences_input filled(const append_call *call, const heads_array *x) {
  for (int64_t at = 0; at < call->problem.sequences * x->heads; at++) {
    const heads_array member = heads_of_member(*x, at / x->heads);
    const matrix one = heads_at(&member, at % x->heads);
    matrix_fill(&one, call->memory);
  }
  const covey_heads_input first = heads_input(x, call->memory);
  return (covey_sequences_input){first.data, x->members.stride, first.token_stride,
                                 first.head_stride, first.dim_stride};
}

static covey_indices indices_of(const matrix *x, const arena *memory) {
  return (covey_indices){matrix_input(x, memory).data,
                         x->dtype == COVEY_F64 ? COVEY_INT64 : COVEY_INT32};
}

static void commit(append_call *call) {
  const arena *memory = call->memory;
  covey_append_problem *p = &call->problem;
  arena_commit(call->memory);
  for (int64_t s = 0; s < p->sequences; s++) {
    write_integer(&call->ends, memory, 0, s, call->end_of[s]);
    write_integer(&call->first_slots, memory, 0, s, call->first_of[s]);
    for (int64_t entry = 0; entry < p->pages.width; entry++)
      write_integer(&call->table, memory, s, entry, call->page_of[s][entry]);
  }
  matrix_fill(&call->cos, memory);
  matrix_fill(&call->sin, memory);
  p->q = filled(call, &call->q);
  p->k = filled(call, &call->k);
  p->v = filled(call, &call->v);
  p->k_pages = heads_output(&call->k_pages, memory);
  p->v_pages = heads_output(&call->v_pages, memory);
  p->pages.k_stride = call->k_pages.members.stride;
  p->pages.v_stride = call->v_pages.members.stride;
  p->pages.table = matrix_input(&call->table, memory);
  p->pages.first_slots = indices_of(&call->first_slots, memory);
  p->ends = indices_of(&call->ends, memory);
  p->rotary.cos = matrix_input(&call->cos, memory);
  p->rotary.sin = matrix_input(&call->sin, memory);
  p->q_out = matrix_output(&call->q_out, memory).data;
  p->q_offsets = matrix_output(&call->q_offsets, memory).data;
  p->used_keys = matrix_output(&call->used_keys, memory).data;
  p->own_pages = matrix_output(&call->own_pages, memory).data;
}

append_call append_draw(arena *memory, rng *r, covey_dtype dtype, append_fault fault) {
  arena_clear(memory);
  append_call call = {memory,
                      {.size = sizeof call.options, .dtype = dtype},
                      {.size = sizeof call.problem},
                      .fault = fault};
  draw_sizes(&call, r);
  /* Of several sequences, any that has the greatest end would be bad. */
  if (fault == APPEND_PAST_THE_POSITIONS) call.problem.sequences = 1;
  draw_arrays(&call, r);
  draw_rotary(&call, r, spoil(&call, draw_slots(&call, r)));
  commit(&call);
  return call;
}

/* ---- Checking -------------------------------------------------------------------------------- */

covey_status append_launch(const append_call *call) {
  const device *on = call->memory->device;
  return covey_append_keys(on->context, &call->options, &call->problem, NULL, on->stream);
}

static void rotate(const append_call *call, int64_t position, double *values) {
  const covey_rotary *rotary = &call->problem.rotary;
  for (int64_t pair = 0; pair < rotary->dim / 2; pair++) {
    double *x = &values[rotary->interleaved ? 2 * pair : pair];
    double *y = x + (rotary->interleaved ? 1 : rotary->dim / 2);
    const double cosine = matrix_at(&call->cos, call->memory, position, pair),
                 sine = matrix_at(&call->sin, call->memory, position, pair);
    const double turned = *x * cosine - *y * sine;
    *y = *x * sine + *y * cosine;
    *x = turned;
  }
}

/* What is right gets its earlier bits back, so that all else shows as a stray write. */
static void expect_row(const arena *memory, const matrix *x, int64_t i, const double *right) {
  double got[COVEY_MAX_HEAD_DIM];
  matrix_load_row(x, memory, memory->after, i, got);
  for (int64_t d = 0; d < x->cols; d++) {
    if (!CHECK_THAT(got[d] == right[d], "element %" PRId64 " of a row of %s is %g, not %g", d,
                    memory->buffers[x->buffer].role, got[d], right[d]))
      return;
  }
  matrix_undo(x, memory, i, 0, x->cols);
}

static void expect_integer(const matrix *x, const arena *memory, int64_t at, int64_t right) {
  if (!matrix_exists(x)) return;
  int32_t got = 0;
  memcpy(&got, memory->after + matrix_offset(x, memory, 0, at), sizeof got);
  CHECK_THAT(got == right, "%s[%" PRId64 "] is %d, not %" PRId64, memory->buffers[x->buffer].role,
             at, got, right);
  matrix_undo(x, memory, 0, at, 1);
}

static void expect_tokens(const append_call *call, int64_t s, bool are_keys) {
  const covey_append_problem *p = &call->problem;
  const arena *memory = call->memory;
  const heads_array from = heads_of_member(are_keys ? call->k : call->v, s);
  for (int64_t row = 0; row < p->tokens * p->kv_heads; row++) {
    const int64_t token = row / p->kv_heads, slot = call->end_of[s] + token;
    const int64_t page = call->page_of[s][slot / p->pages.size];
    if (page == p->pages.count) continue;
    double right[COVEY_MAX_HEAD_DIM];
    heads_load_row(&from, memory, memory->before, token, row % p->kv_heads, right);
    if (are_keys) rotate(call, slot, right);
    const heads_array to = heads_of_member(are_keys ? call->k_pages : call->v_pages, page);
    const matrix head = heads_at(&to, row % p->kv_heads);
    expect_row(memory, &head, slot % p->pages.size, right);
  }
}

static void expect_queries(const append_call *call, int64_t s, bool is_bad) {
  const covey_append_problem *p = &call->problem;
  const arena *memory = call->memory;
  const heads_array from = heads_of_member(call->q, s);
  const int64_t rows = p->queries * p->heads;
  matrix to = matrix_moved(call->q_out, s * rows * p->dim);
  to.rows = rows;
  to.cols = to.row_stride = p->dim;
  if (is_bad) CHECK_THAT(matrix_undo_spoiled(&to, memory), "a bad sequence's q_out is not NaN");
  for (int64_t row = 0; row < rows && !is_bad; row++) {
    double right[COVEY_MAX_HEAD_DIM];
    heads_load_row(&from, memory, memory->before, row / p->heads, row % p->heads, right);
    rotate(call, call->end_of[s] + (p->rotary.queries_advance ? row / p->heads : 0), right);
    expect_row(memory, &to, row, right);
  }
}

static void expect_results(const append_call *call) {
  const covey_append_problem *p = &call->problem;
  const arena *memory = call->memory;
  expect_integer(&call->q_offsets, memory, 0, 0);
  for (int64_t s = 0; s < p->sequences; s++) {
    const bool is_bad =
        s == p->sequences - 1 && call->fault != APPEND_SOUND && call->fault != APPEND_BAD_PAGE;
    expect_integer(&call->q_offsets, memory, s + 1, (s + 1) * p->queries);
    expect_integer(&call->own_pages, memory, s, s);
    expect_integer(&call->used_keys, memory, s,
                   is_bad ? -1 : call->end_of[s] + p->tokens - call->first_of[s]);
    if (matrix_exists(&call->q_out)) expect_queries(call, s, is_bad);
    if (!is_bad) expect_tokens(call, s, true);
    if (!is_bad) expect_tokens(call, s, false);
  }
  CHECK(!arena_compare(memory, memory->before, memory->after, "stray writes"));
}

void append_check(const append_call *call) {
  static const char *const culprits[APPEND_FAULT_COUNT][2] = {
      [APPEND_PAST_THE_TABLE] = {"ends[", NULL},
      [APPEND_NEGATIVE_END] = {"ends[", NULL},
      [APPEND_FIRST_PAST_END] = {"pages.first_slots[", NULL},
      [APPEND_PAST_THE_POSITIONS] = {"rotary position", NULL},
      [APPEND_BAD_PAGE] = {"pages.table[", NULL}};
  const arena *memory = call->memory;
  const device *on = memory->device;
  const covey_status expected = call->fault == APPEND_SOUND ? COVEY_OK : COVEY_INVALID_ARGUMENT;
  arena_upload(memory);
  const covey_status status = append_launch(call);
  if (on->backend == COVEY_BACKEND_CPU && expected != COVEY_OK) {
    expect_message(__LINE__, status, expected, culprits[call->fault]);
    expect_nothing_written(__LINE__, memory);
    return;
  }
  REQUIRE_OK(status);
  expect_message(__LINE__, covey_check_errors(on->context, on->stream), expected,
                 culprits[call->fault]);
  arena_download(memory, memory->after);
  expect_results(call);
}
