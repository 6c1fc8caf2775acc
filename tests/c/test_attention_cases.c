/* Attentions of the kinds that go wrong, in both forms and on every kernel and dtype. With q zero
 * and v's row j full of j + 1, an output is the mean of the rows that it sees. */
#include <inttypes.h>

#include "attention/verify.h"
#include "support/each_kernel.h"
#ifdef COVEY_HAS_CUDA
#include "support/cuda.h"
#endif

enum { MOST_SEQUENCES = 4, MOST_QUERIES = 10 };

typedef struct example {
  const char *name;
  int64_t queries, keys, sequences, q_offsets[MOST_SEQUENCES + 1], k_offsets[MOST_SEQUENCES + 1];
  double out[MOST_QUERIES];          /* NaN for anything. */
  int64_t used_keys[MOST_SEQUENCES]; /* None if the first is 0. */
  int64_t group, kv_heads, dim;      /* 0 for 1, 1 and 64. */
  bool last_is_nan;
  covey_attention_options options;
} example;

#define CAUSAL .options = {.causal = 1}
#define TOP_LEFT .options = {.causal = 1, .anchor = COVEY_TOP_LEFT}
#define NO_QUERIES_OR_NO_KEYS                                                                      \
  "no queries, or no keys", 4, 7, 3, {0, 0, 2, 4}, {0, 3, 3, 7}, .out = {0, 0, 5.5, 5.5}, .group = 4

static const example examples[] = {
    {"padding after the last", 10, 10, 2, {0, 3, 8}, {0, 3, 8}, .out = {2, 2, 2, 6, 6, 6, 6, 6}},
    {"padding before the first", 4, 6, 1, {2, 4}, {3, 6}, .out = {0, 0, 5, 5}},
    {"no sequences", 3, 3, 0, {0}, {0}, .out = {0, 0, 0}},
    {"unused keys", 2, 16, 2, {0, 1, 2}, {0, 8, 16}, .out = {2, 11}, .used_keys = {3, 5}},
    {"a NaN neighbour", 2, 16, 2, {0, 1, 2}, {0, 8, 16}, .out = {4.5, NAN}, .last_is_nan = true},
    {NO_QUERIES_OR_NO_KEYS},
    {NO_QUERIES_OR_NO_KEYS, .dim = 68},
    {NO_QUERIES_OR_NO_KEYS, .dim = 256},
    {"causal, wide", 2, 5, 1, {0, 2}, {0, 5}, .out = {2.5, 3}, CAUSAL},
    {"causal, tall", 5, 2, 1, {0, 5}, {0, 2}, .out = {0, 0, 0, 1, 1.5}, CAUSAL},
    {"top left, wide", 2, 5, 1, {0, 2}, {0, 5}, .out = {1, 1.5}, TOP_LEFT},
    {"top left, tall", 5, 2, 1, {0, 5}, {0, 2}, .out = {1, 1.5, 1.5, 1.5, 1.5}, TOP_LEFT},
    {"causal, unused keys", 2, 9, 1, {0, 2}, {0, 9}, .out = {2, 2.5}, .used_keys = {4}, CAUSAL},
    {"window",
     3,
     6,
     1,
     {0, 3},
     {0, 6},
     .out = {4.5, 5, 5.5},
     .options = {.window_left = 2, .window_right = 3}},
    {"window, top left",
     4,
     3,
     1,
     {0, 4},
     {0, 3},
     .out = {1, 2, 3, 0},
     .options = {.anchor = COVEY_TOP_LEFT, .window_left = 1, .window_right = 1}},
};

static void set_offsets(attention_call *call, const int64_t *queries, const int64_t *keys) {
  memcpy(call->q_offsets.values, queries, (size_t)(call->count + 1) * sizeof *queries);
  memcpy(call->k_offsets.values, keys, (size_t)(call->count + 1) * sizeof *keys);
}

/* Filled with random values. */
static attention_call call_of(arena *memory, covey_dtype dtype, const char *kernel,
                              const example *e) {
  attention_call call = attention_create(memory, dtype, FORM_PACKED, e->sequences);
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
  set_offsets(&call, e->q_offsets, e->k_offsets);
  call.q_offsets.type = call.k_offsets.type = COVEY_INT64;
  if (e->used_keys[0])
    call.used_keys.values =
        memcpy(must_allocate(1, sizeof e->used_keys), e->used_keys, sizeof e->used_keys);
  attention_commit(&call);
  attention_explain(&call);
  attention_fill(&call);
  return call;
}

static void fill_tokens(const attention_call *call, heads_array x, double value) {
  x.first.values = VALUES_CONSTANT;
  x.first.constant = value;
  for (int64_t head = 0; head < x.heads; head++) {
    matrix one = heads_at(&x, head);
    matrix_fill(&one, call->memory);
  }
}

static void ask_for_means(const attention_call *call) {
  for (int64_t s = 0; s < call->count; s++) {
    if (s == call->nan_member) continue;
    const attention *a = &call->members[s];
    fill_tokens(call, a->q, 0);
    for (int64_t j = 0; j < a->keys; j++)
      fill_tokens(call, heads_slice(a->v, j, j + 1), (double)(call->k_offsets.values[s] + j + 1));
  }
}

/* As a list, each sequence is a problem, and so are the queries outside them. */
static void launch(const attention_call *call, attention_form form) {
  if (form == FORM_PACKED) {
    REQUIRE_OK(attention_launch(call));
    return;
  }
  covey_attention_problem problems[MOST_SEQUENCES + 2];
  for (int64_t i = 0; i < call->member_count; i++)
    problems[i] = attention_record(&call->members[i], call->memory);
  const device *on = call->memory->device;
  REQUIRE_OK(
      covey_attention(on->context, &call->options, problems, call->member_count, on->stream));
}

static void collect(const arena *memory) {
  const device *on = memory->device;
  device_finish(on);
  CHECK_THAT(covey_check_errors(on->context, on->stream) == COVEY_OK, "%s", covey_last_error());
  arena_download(memory, memory->after);
}

static void run(const attention_call *call, attention_form form) {
  arena_upload(call->memory);
  launch(call, form);
  collect(call->memory);
}

/* Exact in 16 bits. A wider result may show that the sum was multiplied by a rounded reciprocal. */
static bool gives(const attention_call *call, const char *name, int64_t query, int64_t head,
                  int64_t d, double expected) {
  matrix out = heads_at(&call->whole.out, head);
  const dtype_facts *facts = facts_of(out.dtype);
  double got =
      element_load(out.dtype, call->memory->after + matrix_offset(&out, call->memory, query, d));
  double tolerance = facts->size == 2 ? 0 : 4 * facts->roundoff * fabs(expected);
  return CHECK_THAT(isnan(expected) || fabs(got - expected) <= tolerance,
                    "%s: (%" PRId64 ", %" PRId64 ", %" PRId64 ") is %.9g, not %.9g", name, query,
                    head, d, got, expected);
}

static bool query_gives(const attention_call *call, const char *name, int64_t query, double mean) {
  int64_t dim = call->whole.v_dim;
  for (int64_t i = 0; i < call->whole.heads * dim; i++)
    if (!gives(call, name, query, i / dim, i % dim, mean)) return false;
  return true;
}

static void expect_right(const attention_call *call, const char *name, attention_form form) {
  char verdict[VERDICT_BYTES];
  CHECK_THAT(attention_verify(call, verdict), "%s, %s: %s", name, form_names[form], verdict);
}

static void check_example(attention_call *call, const example *e, attention_form form) {
  run(call, form);
  expect_right(call, e->name, form);
  ask_for_means(call);
  run(call, form);
  for (int64_t query = 0; query < e->queries; query++)
    if (!query_gives(call, e->name, query, e->out[query])) break;
  expect_right(call, e->name, form);
}

static void check_lone_key(const attention_call *call, const example *e, attention_form form) {
  run(call, form);
  for (int64_t i = 0; i < call->whole.heads * e->dim; i++) {
    int64_t head = i / e->dim, d = i % e->dim;
    matrix v = heads_at(&call->whole.v, head / e->group);
    if (!gives(call, e->name, 0, head, d, matrix_at(&v, call->memory, 0, d))) break;
  }
  expect_right(call, e->name, form);
}

static const example halves = {
    "new lengths", 512, 512, 2, {0, 256, 512}, .k_offsets = {0, 256, 512}};
static const int64_t one_and_the_rest[] = {0, 1, 512};

static void expect_one_and_the_rest(const attention_call *call, const char *name) {
  collect(call->memory);
  for (int64_t query = 0; query < halves.queries; query++)
    if (!query_gives(call, name, query, query == 0 ? 1 : 257)) break;
}

/* A launch may overlap the kernel before it, which here is slow, since it first sums many zeros.
 * It moves the offsets as subnormal f64. */
static void offsets_from_the_kernel_before(const attention_call *call) {
  const device *on = call->memory->device;
  int64_t *ends = device_copy_of(on, one_and_the_rest, sizeof one_and_the_rest);
  const covey_input zeros = {ends, 0, 0};
  covey_gemm_problem moves[2] = {{1, 3, 8192, zeros, zeros, .bias = {ends, 0, 1}, .alpha = 1}};
  moves[1] = moves[0];
  moves[0].d = (covey_output){(void *)call->batch.q_offsets.data, 3, 1};
  moves[1].d = (covey_output){(void *)call->batch.k_offsets.data, 3, 1};
  covey_gemm_options in_f64 = {.size = sizeof in_f64, .dtype = COVEY_F64};
  arena_upload(call->memory);
  REQUIRE_OK(covey_gemm(on->context, &in_f64, moves, 2, on->stream));
  launch(call, FORM_PACKED);
  expect_one_and_the_rest(call, "offsets from the kernel before");
  on->memory->release(ends);
}

#ifdef COVEY_HAS_CUDA
/* The batch is captured with its old offsets, and the list with the new lengths. */
static void replays(attention_call *call) {
  const device *on = call->memory->device;
  for (int form = FORM_PACKED; form >= FORM_LIST; form--) {
    arena_upload(call->memory);
    capture_begin(on);
    launch(call, (attention_form)form);
    cudaGraphExec_t graph = capture_end(on);
    set_offsets(call, one_and_the_rest, one_and_the_rest);
    attention_cut(call);
    arena_upload(call->memory);
    REQUIRE_CUDA(cudaGraphLaunch(graph, on->stream));
    expect_one_and_the_rest(call, form == FORM_LIST ? "a list's replay" : "a batch's replay");
    REQUIRE_CUDA(cudaGraphExecDestroy(graph));
  }
}
#endif

static void all_cases(arena *memory, covey_dtype dtype, const char *kernel) {
  static const example mostly_empty = {
      "mostly empty", 1,         1, 4, {0, 0, 0, 0, 1}, {0, 0, 0, 0, 1}, .group = 3,
      .kv_heads = 7,  .dim = 120};
  for (int form = 0; form < FORM_COUNT; form++) {
    for (const example *e = examples; e < examples + COUNT_OF(examples); e++) {
      attention_call call = call_of(memory, dtype, kernel, e);
      check_example(&call, e, (attention_form)form);
      attention_free(&call);
    }
    attention_call call = call_of(memory, dtype, kernel, &mostly_empty);
    check_lone_key(&call, &mostly_empty, (attention_form)form);
    attention_free(&call);
  }
  if (dtype == COVEY_BF16) return; /* It lacks the odd numbers from 257. */
  attention_call call = call_of(memory, dtype, kernel, &halves);
  ask_for_means(&call);
  offsets_from_the_kernel_before(&call);
#ifdef COVEY_HAS_CUDA
  if (memory->device->backend == COVEY_BACKEND_CUDA) replays(&call);
#endif
  attention_free(&call);
}

int main(int argc, char **argv) {
  device on = device_from_arguments(argc, argv);
  arena memory = {.device = &on};
  for_each_kernel(&memory, covey_attention_kernel_name, all_cases);
  arena_free(&memory);
  device_close(&on);
  return check_summary();
}
