/* Pages and decoding whose results are known, on every kernel and dtype. q is zero and v's row j is
 * full of j + 1, so an output is a weighted mean of those numbers. */
#include "support/attention/examples.h"
#include "support/attention/pages.h"
#include "support/attention/verify.h"
#include "support/each_kernel.h"
#include "support/refusal.h"

#ifdef COVEY_HAS_CUDA
#include "support/cuda.h"
#endif

enum { DIM = 64, HEADS = 2, SEQUENCES = 2, UNPAGED = 0 };

/* Each sequence has one query. */
typedef struct decoding {
  const char *name;
  int64_t page_size, keys[SEQUENCES];
  double out[SEQUENCES];
  int64_t window, first_slot;
  double sink, slope; /* 0 for none. */
  bool has_ones_in_v;
} decoding;

static void reserve_each_head(matrix *x, const attention_call *call, double value) {
  if (value != 0) *x = matrix_of(call->memory, COVEY_F64, 1, HEADS, HEADS, 1, value);
}

static void write_inputs(const attention_call *call, const decoding *c) {
  for (const attention *a = call->members; a < call->members + SEQUENCES; a++) {
    example_fill_tokens(call, a->q, 0);
    example_fill_tokens(call, a->k, 1);
    example_fill_tokens(call, a->v, 1);
    for (int64_t j = 1; j < a->keys && !c->has_ones_in_v; j++)
      example_fill_tokens(call, heads_slice(a->v, j, j + 1), (double)(j + 1));
  }
  matrix_fill(&call->whole.sinks, call->memory);
  matrix_fill(&call->whole.slopes, call->memory);
  if (c->page_size != UNPAGED) pages_fill(call);
}

static attention_call call_of(arena *memory, covey_dtype dtype, const char *kernel,
                              const decoding *c) {
  attention_call call = attention_create(memory, dtype, FORM_PACKED, SEQUENCES);
  call.options.kernel = kernel;
  call.options.window_left = c->window;
  call.options.sinks_dtype = call.options.slopes_dtype = COVEY_F64;
  attention *a = &call.whole;
  *a = (attention){SEQUENCES, c->keys[0] + c->keys[1], HEADS, 1, DIM, .v_dim = DIM};
  attention_shape_arrays(a, dtype);
  attention_reserve_arrays(a, memory, VALUES_REALS, 0);
  reserve_each_head(&a->sinks, &call, c->sink);
  reserve_each_head(&a->slopes, &call, c->slope);
  example_set_offsets(&call, (const int64_t[]){0, 1, 2}, (const int64_t[]){0, c->keys[0], a->keys});
  call.used_keys.values = memcpy(must_allocate(1, sizeof c->keys), c->keys, sizeof c->keys);
  if (c->first_slot) {
    call.pages.first_slots.values = must_allocate(SEQUENCES, sizeof(int64_t));
    call.pages.first_slots.values[1] = c->first_slot;
  }
  const paging_plan plan = {c->page_size, .spare_pages = 1, .is_dense = true};
  if (c->page_size != UNPAGED) pages_lay_out(&call, &(rng){1}, &plan);
  attention_commit(&call);
  attention_explain(&call);
  write_inputs(&call, c);
  return call;
}

/* A 16-bit result shows the rounding of the weights and its own. A wider one shows that of the sink
 * or the slope, and of the exponentials. */
static void expect_mean(const attention_call *call, const char *name, int64_t sequence,
                        double expected) {
  const dtype_facts *facts = facts_of(call->options.dtype);
  example_gives(call, name, &call->whole.out, (const int64_t[]){sequence, HEADS - 1, DIM - 1},
                expected, (facts->size == 2 ? 2 : 64) * facts->roundoff * expected);
}

static void check_case(arena *memory, covey_dtype dtype, const char *kernel, const decoding *c) {
  attention_call call = call_of(memory, dtype, kernel, c);
  example_run(&call, FORM_PACKED);
  for (int64_t s = 0; s < SEQUENCES; s++) expect_mean(&call, c->name, s, c->out[s]);
  example_expect_right(&call, c->name, FORM_PACKED);
  attention_free(&call);
}

/* ---- What only the device can see ------------------------------------------------------------ */

static const decoding two_rows = {"two rows", 16, {40, 48}, {20.5, 24.5}, .first_slot = 16};

/* The CPU refuses the call. A GPU spoils sequence 1 at least, and reports it later. */
static void expect_fault(int line, attention_call *call, const char *culprit) {
  const arena *memory = call->memory;
  const device *on = memory->device;
  attention_cut(call);
  arena_upload(memory);
  covey_status status = attention_launch(call);
  if (on->backend == COVEY_BACKEND_CPU) {
    expect_message(line, status, COVEY_INVALID_ARGUMENT, WORDS(culprit));
    expect_nothing_written(line, memory);
    return;
  }
  REQUIRE_OK(status);
  expect_message(line, covey_check_errors(on->context, on->stream), COVEY_INVALID_ARGUMENT,
                 WORDS(culprit, "earlier"));
  arena_download(memory, memory->after);
  for (int64_t head = 0; head < HEADS && !call->has_bad_indices; head++) {
    const matrix out = heads_at(&call->members[1].out, head);
    CHECK_THAT(matrix_undo_spoiled(&out, memory), "line %d: out is not NaN", line);
  }
  CHECK_THAT(call->has_bad_indices || matrix_undo_spoiled(&call->members[1].lse, memory),
             "line %d: lse is not NaN", line);
  call->nan_member = 1;
  example_expect_right(call, culprit, FORM_PACKED);
}

#define FAULT(change, culprit)                                                                     \
  do {                                                                                             \
    attention_call call = call_of(memory, dtype, kernel, &two_rows);                               \
    (change);                                                                                      \
    expect_fault(__LINE__, &call, culprit);                                                        \
    attention_free(&call);                                                                         \
  } while (0)

static void faults(arena *memory, covey_dtype dtype, const char *kernel) {
  FAULT(*pages_entry(&call, 1, 3) = (int32_t)call.pages.count, "pages.table[1");
  FAULT(*pages_entry(&call, 1, 1) = -1, "pages.table[1");
  FAULT(*pages_entry(&call, 1, 2) = INT32_MAX, "pages.table[1");
  FAULT(call.used_keys.values[1] = 49, "used_keys[1]");
  FAULT(call.used_keys.values[1] = -1, "used_keys[1]");
  FAULT(call.pages.first_slots.values[1] = 17, "used_keys[1]");
  FAULT(call.pages.first_slots.values[1] = 65, "pages.first_slots[1]");
  FAULT(call.pages.first_slots.values[1] = -1, "pages.first_slots[1]");
  FAULT(call.q_offsets.values[2] = 3, "q_offsets[2]");
}

#ifdef COVEY_HAS_CUDA
/* It is captured while the second sequence is short, and has other pages. */
static void a_replay_follows_lengths_and_pages(arena *memory, covey_dtype dtype,
                                               const char *kernel) {
  const decoding c = {"a replay", 16, {3, 9000}, .window = 0};
  const device *on = memory->device;
  attention_call call = call_of(memory, dtype, kernel, &c);
  attention_fill(&call);
  const int32_t page = *pages_entry(&call, 1, 0);
  call.used_keys.values[1] = 1;
  *pages_entry(&call, 1, 0) = *pages_entry(&call, 0, 0);
  attention_cut(&call);
  arena_upload(memory);
  capture_begin(on);
  example_launch(&call, FORM_PACKED);
  cudaGraphExec_t graph = capture_end(on);
  call.used_keys.values[1] = c.keys[1];
  *pages_entry(&call, 1, 0) = page;
  attention_cut(&call);
  for (int replay = 0; replay < 2; replay++) {
    arena_upload(memory);
    REQUIRE_CUDA(cudaGraphLaunch(graph, on->stream));
    example_collect(memory);
    example_expect_right(&call, c.name, FORM_PACKED);
  }
  REQUIRE_CUDA(cudaGraphExecDestroy(graph));
  attention_free(&call);
}
#endif

static void all_cases(arena *memory, covey_dtype dtype, const char *kernel) {
  const decoding cases[] = {{"stale slots", 16, {3, 17}, .out = {2, 9}},
                            {"no keys", 16, {0, 1}, .out = {0, 1}},
                            {"no keys and no entries", 16, {0, 0}, .out = {0, 0}},
                            {"pages of one token", 1, {5, 200}, .out = {3, 100.5}},
                            {"pages behind the window", 7, {200, 30}, {198, 28}, .window = 5},
                            {"padding on the left", 256, {3, 100}, {2, 50.5}, .first_slot = 77},
                            {"ALiBi in decoding", 1, {2, 1}, {1.75, 1}, .slope = log(3)},
                            {"a sink and no keys", 16, {0, 2}, {0, .75}, .sink = log(2)}};
  for (const decoding *c = cases; c < cases + COUNT_OF(cases); c++)
    check_case(memory, dtype, kernel, c);
  faults(memory, dtype, kernel);
  const bool is_gpu = memory->device->backend == COVEY_BACKEND_CUDA;
#ifdef COVEY_HAS_CUDA
  if (is_gpu) a_replay_follows_lengths_and_pages(memory, dtype, kernel);
#endif

  /* A GPU splits so many keys among its blocks. The CPU does not, so once is enough there. */
  const bool runs_long = is_gpu || (!kernel && dtype == COVEY_F16);
  for (int64_t size = UNPAGED; size <= 16 && runs_long; size += 16) {
    const decoding long_cases[] = {
        {"an empty split", size, {1, 100000}, {1, 1}, .has_ones_in_v = true},
        {"a sink in each split",
         size,
         {9000, 9000},
         {.5, .5},
         .sink = log(9000),
         .has_ones_in_v = true}};
    for (const decoding *c = long_cases; c < long_cases + COUNT_OF(long_cases); c++)
      check_case(memory, dtype, kernel, c);
  }
}

/* ---- Refusals -------------------------------------------------------------------------------- */

typedef attention_call call;

static void expect_refusal(int line, const call *c, covey_status status, const char *const *words) {
  expect_message(line, attention_launch(c), status, words);
  expect_nothing_written(line, c->memory);
}

static void refusals(const call *valid) {
  const covey_varlen_problem *p = &valid->packed;
  arena_upload(valid->memory);
  INVALID(c.packed.pages.size = 0, "pages.size is 0");
  INVALID(c.packed.pages.size = -1, "pages.size is negative");
  INVALID(c.packed.pages.count = -1, "pages.count is negative");
  INVALID(c.packed.pages.width = -1, "pages.width is negative");
  UNSUPPORTED(c.packed.pages.size = COVEY_MAX_TOKENS + 1, "pages.size", "limit");
  UNSUPPORTED(c.packed.pages.count = INT64_C(1) << 31, "pages.count", "limit");
  UNSUPPORTED(c.packed.pages.width = INT64_C(1) << 31, "pages.width", "limit");
  INVALID(c.packed.whole.keys = 88, "whole.keys is set");
  INVALID(c.packed.k_offsets = p->q_offsets, "k_offsets is set");
  INVALID(c.packed.used_keys.data = NULL, "used_keys is null");
  INVALID(c.packed.pages.table.data = NULL, "pages.table", "null");
  INVALID(c.packed.pages.table.data = (const char *)p->pages.table.data + 2, "pages.table",
          "aligned");
  INVALID(c.packed.pages.table.row_stride = INT64_MAX, "pages.table");
  INVALID(memset(&c.packed.pages.first_slots.type, 0xff, sizeof(covey_index_type)),
          "pages.first_slots.type");
  INVALID(c.packed.pages.v_stride = INT64_C(1) << 57, "v");
  INVALID(c.packed.whole.k.data = NULL, "k", "null");
  INVALID(c.packed.whole.out.data = (float *)p->whole.v.data + 5 * p->pages.v_stride, "out",
          "overlaps v");
  UNSUPPORTED(c.options.dropout = .5, "dropout", "paged");
  UNSUPPORTED(c.packed.whole.lse_remainder = p->whole.lse.data, "lse_remainder", "paged");
  UNSUPPORTED(c.pass = PASS_BACKWARD, "no backward pass");
}

int main(int argc, char **argv) {
  device on = device_from_arguments(argc, argv);
  arena memory = {.device = &on};
  for_each_kernel(&memory, covey_attention_kernel_name, all_cases);
  call valid = call_of(&memory, COVEY_F32, NULL, &two_rows);
  refusals(&valid);
  attention_free(&valid);
  arena_free(&memory);
  device_close(&on);
  return check_summary();
}
