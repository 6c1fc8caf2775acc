#include "support/attention/examples.h"

#include <inttypes.h>

#include "support/attention/verify.h"

#define CAUSAL .options = {.causal = 1}
#define TOP_LEFT .options = {.causal = 1, .anchor = COVEY_TOP_LEFT}
#define NO_QUERIES_OR_NO_KEYS                                                                      \
  "no queries, or no keys", 4, 7, 3, {0, 0, 2, 4}, {0, 3, 3, 7}, {0, 0, 5.5, 5.5},                 \
      {0, 0, 0, 2, 2, 2, 2}, .group = 4
#define THRICE(x) x, x, x
#define FOUR_TIMES(x) x, x, x, x

/* clang-format off */
const example examples[] = {
    {"padding after the last", 10, 10, 2, {0, 3, 8}, {0, 3, 8},
     .out = {2, 2, 2, 6, 6, 6, 6, 6}, .d_v = {1, 1, 1, 1, 1, 1, 1, 1}},
    {"padding before the first", 4, 6, 1, {2, 4}, {3, 6},
     .out = {0, 0, 5, 5}, .d_v = {0, 0, 0, THRICE(2. / 3)}},
    {"no sequences", 3, 3, 0, {0}, {0}, .out = {0, 0, 0}, .d_v = {0, 0, 0}},
    {"unused keys", 2, 16, 2, {0, 1, 2}, {0, 8, 16}, .used_keys = {3, 5},
     .out = {2, 11}, .d_v = {THRICE(1. / 3), [8] = .2, .2, .2, .2, .2}},
    {"a NaN neighbour", 2, 16, 2, {0, 1, 2}, {0, 8, 16}, .last_is_nan = true,
     .out = {4.5, NAN}, .d_v = {FOUR_TIMES(.125), FOUR_TIMES(.125), FOUR_TIMES(NAN), FOUR_TIMES(NAN)}},
    {NO_QUERIES_OR_NO_KEYS},
    {NO_QUERIES_OR_NO_KEYS, .dim = 68},
    {NO_QUERIES_OR_NO_KEYS, .dim = 256},
    {"causal, wide", 2, 5, 1, {0, 2}, {0, 5}, CAUSAL,
     .out = {2.5, 3}, .d_v = {FOUR_TIMES(.45), .2}},
    {"causal, tall", 5, 2, 1, {0, 5}, {0, 2}, CAUSAL, .out = {0, 0, 0, 1, 1.5}, .d_v = {1.5, .5}},
    {"top left, wide", 2, 5, 1, {0, 2}, {0, 5}, TOP_LEFT, .out = {1, 1.5}, .d_v = {1.5, .5}},
    {"top left, tall", 5, 2, 1, {0, 5}, {0, 2}, TOP_LEFT,
     .out = {1, 1.5, 1.5, 1.5, 1.5}, .d_v = {3, 2}},
    {"causal, unused keys", 2, 9, 1, {0, 2}, {0, 9}, .used_keys = {4}, CAUSAL,
     .out = {2, 2.5}, .d_v = {THRICE(7. / 12), .25}},
    {"window", 3, 6, 1, {0, 3}, {0, 6}, .options = {.window_left = 2, .window_right = 3},
     .out = {4.5, 5, 5.5}, .d_v = {0, 0, .25, 7. / 12, 13. / 12, 13. / 12}},
    {"window, top left", 4, 3, 1, {0, 4}, {0, 3},
     .options = {.anchor = COVEY_TOP_LEFT, .window_left = 1, .window_right = 1},
     .out = {1, 2, 3, 0}, .d_v = {1, 1, 1}},
};
/* clang-format on */
const int64_t example_count = COUNT_OF(examples);

const example mostly_empty = {
    "mostly empty", 1,         1, 4, {0, 0, 0, 0, 1}, {0, 0, 0, 0, 1}, .group = 3,
    .kv_heads = 7,  .dim = 120};
const example halves = {"new lengths", 512, 512, 2, {0, 256, 512}, .k_offsets = {0, 256, 512}};
const int64_t one_and_the_rest[3] = {0, 1, 512};

void example_set_offsets(attention_call *call, const int64_t *queries, const int64_t *keys) {
  memcpy(call->q_offsets.values, queries, (size_t)(call->count + 1) * sizeof *queries);
  memcpy(call->k_offsets.values, keys, (size_t)(call->count + 1) * sizeof *keys);
}

attention_call example_call(arena *memory, covey_dtype dtype, const char *kernel,
                            attention_pass pass, const example *e) {
  attention_call call = attention_create(memory, dtype, FORM_PACKED, e->sequences);
  call.pass = pass;
  call.options = e->options;
  call.options.size = sizeof call.options;
  call.options.dtype = dtype;
  call.options.kernel = kernel;
  if (e->last_is_nan) call.nan_member = e->sequences - 1;
  attention *a = &call.whole;
  *a = (attention){.queries = e->queries, .keys = e->keys};
  a->kv_heads = e->kv_heads ? e->kv_heads : 1;
  a->heads = a->kv_heads * (e->group ? e->group : 1);
  a->dim = a->v_dim = e->dim ? e->dim : 64;
  attention_shape_arrays(a, dtype);
  attention_reserve_arrays(a, memory, VALUES_REALS, 0);
  if (pass == PASS_BACKWARD) {
    attention_shape_gradients(a, dtype);
    attention_reserve_gradients(a, memory, VALUES_REALS, 0);
  }
  example_set_offsets(&call, e->q_offsets, e->k_offsets);
  call.q_offsets.type = call.k_offsets.type = COVEY_INT64;
  if (e->used_keys[0])
    call.used_keys.values =
        memcpy(must_allocate(1, sizeof e->used_keys), e->used_keys, sizeof e->used_keys);
  attention_commit(&call);
  attention_explain(&call);
  attention_fill(&call);
  return call;
}

void example_fill_tokens(const attention_call *call, heads_array x, double value) {
  x.first.values = VALUES_CONSTANT;
  x.first.constant = value;
  for (int64_t head = 0; head < x.heads; head++) {
    matrix one = heads_at(&x, head);
    matrix_fill(&one, call->memory);
  }
}

void example_ask_for_means(const attention_call *call) {
  for (int64_t s = 0; s < call->count; s++) {
    if (s == call->nan_member) continue;
    const attention *a = &call->members[s];
    example_fill_tokens(call, a->q, 0);
    example_fill_tokens(call, a->d_out, 1);
    for (int64_t j = 0; j < a->keys; j++)
      example_fill_tokens(call, heads_slice(a->v, j, j + 1),
                          (double)(call->k_offsets.values[s] + j + 1));
  }
}

void example_launch(const attention_call *call, attention_form form) {
  if (form == call->form) {
    REQUIRE_OK(attention_launch(call));
    return;
  }
  covey_attention_problem problems[2 * (MOST_SEQUENCES + 2)];
  covey_attention_gradients gradients[COUNT_OF(problems)];
  attention_call list = *call;
  list.form = FORM_LIST;
  list.count = 2 * call->member_count;
  list.problems = problems;
  list.gradients = gradients;
  for (int64_t i = 0; i < list.count; i++) {
    const attention *a = i % 2 ? &call->unused[i / 2] : &call->members[i / 2];
    problems[i] = attention_record(a, call->memory);
    gradients[i] = attention_gradient_record(a, call->memory);
  }
  REQUIRE_OK(attention_launch(&list));
}

void example_collect(const arena *memory) {
  const device *on = memory->device;
  device_finish(on);
  CHECK_THAT(covey_check_errors(on->context, on->stream) == COVEY_OK, "%s", covey_last_error());
  arena_download(memory, memory->after);
}

void example_run(const attention_call *call, attention_form form) {
  const char *complaint = call->pass == PASS_BACKWARD ? attention_prepare_backward(call) : NULL;
  CHECK_THAT(!complaint, "in the forward pass: %s", complaint);
  arena_upload(call->memory);
  example_launch(call, form);
  example_collect(call->memory);
}

void example_expect_right(const attention_call *call, const char *name, attention_form form) {
  char verdict[VERDICT_BYTES];
  CHECK_THAT(attention_verify(call, verdict), "%s, %s: %s", name, form_names[form], verdict);
}

bool example_gives(const attention_call *call, const char *name, const heads_array *x,
                   const int64_t at[3], double expected, double tolerance) {
  const arena *memory = call->memory;
  matrix one = heads_at(x, at[1]);
  double got = element_load(one.dtype, memory->after + matrix_offset(&one, memory, at[0], at[2]));
  return CHECK_THAT(isnan(expected) || fabs(got - expected) <= tolerance,
                    "%s: %s(%" PRId64 ", %" PRId64 ", %" PRId64 ") is %.9g, not %.9g", name,
                    memory->buffers[one.buffer].role, at[0], at[1], at[2], got, expected);
}
