/* Attention's scratch in both passes, and backward launches that write each gradient once. */
#include "attention/backward_schedule.h"
#include "attention/decode_schedule.h"
#include "support/without_gpu/lender.h"
#include "support/without_gpu/watch.h"

/* After the library's headers, whose local names would shadow these types. */
#include "support/attention/alike.h"
#include "support/attention/draw.h"
#include "support/check.h"
#include "support/each_kernel.h"
#include "support/without_gpu/repacked.h"

#define STREAM fake_stream(1)

enum {
  MOST_PROBLEMS = 200,
  KEYS_WITHOUT_SCRATCH = 128,
  QUERIES_WITHOUT_SCRATCH = 512,
  ROWS_WITHOUT_SCRATCH = 1 << 15,
  MOST_DECODE_BYTES = 20 << 20
};

static const attention_shape shapes[] = {
    {"short", {0, 6}, {0, 300}, {0, KEYS_WITHOUT_SCRATCH}, 10, 30000, 0},
    {"few", {1, 6}, {0, 300}, {0, 300}, 10, 30000, 0},
    {"mixed", {70, MOST_PROBLEMS}, {0, 8}, {0, 200}, 80, 30000, 1},
    {"long", {1, 2}, {1, 40}, {3100, 3200}, 0, 1200000, 1},
    {"broad", {1, 3}, {260, 300}, {1020, 1040}, 0, 100000, 1}};

typedef struct extent {
  const char *start, *end;
} extent;

/* Launches so far that write each part of one problem. */
typedef struct writes {
  int summaries, deltas, q_sums, d_q, d_k_and_d_v, d_bias, d_sinks;
  extent scratch, summary;
} writes;

static struct {
  const attention_call *call;
  writes of[MOST_PROBLEMS];
  int stage; /* Of the latest launch. */
  bool has_merged;
} seen;

static int64_t problem_count(void) { return attention_record_count(seen.call); }

static const attention *problem_at(int64_t index) { return attention_of_record(seen.call, index); }

static int64_t members(void) { return seen.call->form == FORM_BATCHED ? seen.call->count : 1; }

static bool is_pass(const fake_kernel *kernel, const char *pass) {
  return strcmp(kernel->variant, pass) == 0;
}

/* Or problem_count(). A gradient without elements may have lost its address. */
static int64_t index_of(const fake_launch *launch, const covey_backward_record *r) {
  const covey_attention_table *table = launch->parameters;
  int64_t index = 0;
  for (; index < problem_count(); index++) {
    const covey_attention_gradients *g = &seen.call->gradients[index];
    const void *first = table->rows_are_keys ? g->d_k.data : g->d_q.data;
    if (is_pass(launch->kernel, "BIAS_GRADIENT")) first = g->d_bias.data;
    if (is_pass(launch->kernel, "SINKS_GRADIENT")) first = g->d_sinks;
    if (r->first.out.data ? r->first.out.data == first
        : table->rows_are_keys
            ? r->second_gradient.data == g->d_v.data
            : r->first.lse.data == matrix_input(&problem_at(index)->lse, seen.call->memory).data)
      break;
  }
  return index;
}

static void check_scratch(const covey_backward_record *r, const attention *a, writes *w) {
  int64_t rows = members() * a->queries * a->heads;
  size_t delta_bytes = (size_t)(rows * facts_of(a->lse.dtype)->size);
  size_t sum_bytes = (size_t)(rows * covey_q_sums_pitch((int)a->dim)) * sizeof(float);
  CHECK(!r->deltas || fake_room_at(r->deltas, FAKE_DEVICE) >= delta_bytes);
  CHECK(!r->q_sums ||
        (fake_room_at(r->q_sums, FAKE_DEVICE) >= sum_bytes && (uintptr_t)r->q_sums % 16 == 0 &&
         (uintptr_t)r->q_sums >= (uintptr_t)r->deltas + delta_bytes &&
         !seen.call->options.deterministic));
  CHECK(!w->scratch.start || w->scratch.start == r->deltas);
  if (!r->deltas) return;
  CHECK((uintptr_t)r->deltas % (uintptr_t)facts_of(a->lse.dtype)->size == 0);
  CHECK(members() == 1 || r->scratch_heads == a->heads);
  w->scratch.start = r->deltas;
  w->scratch.end = r->q_sums ? (char *)r->q_sums + sum_bytes : (char *)r->deltas + delta_bytes;
}

/* It has a byte for each 64 by 64 of the bias's own elements, and is written before it is read. */
static void check_bias_summary(const fake_launch *launch, const covey_attention_record *r) {
  const covey_attention_table *table = launch->parameters;
  const covey_score_arrays *arrays = covey_arrays_after(table, r);
  if (!CHECK(arrays->index >= 0 && arrays->index < problem_count())) return;
  const attention *a = problem_at(arrays->index);
  writes *w = &seen.of[arrays->index];
  const covey_score_array *s = &arrays->summary;
  w->summaries += launch->kernel->summarises;
  CHECK(w->summaries == (s->data != NULL) && (!w->summary.start || w->summary.start == s->data));
  if (!s->data) return;
  CHECK(arrays->bias.data == matrix_input(&a->bias.first, seen.call->memory).data);
  const int64_t down = (a->queries + 63) / 64, across = (a->keys + 63) / 64;
  const int64_t bytes =
      (a->bias.members.stride ? members() : 1) * (a->bias.head_stride ? a->heads : 1) *
      (a->bias.first.row_stride ? down : 1) * (a->bias.first.col_stride ? across : 1);
  const int64_t last = (members() - 1) * s->member_stride + (a->heads - 1) * s->head_stride +
                       ((table->rows_are_keys ? across : down) - 1) * s->row_stride +
                       ((table->rows_are_keys ? down : across) - 1) * s->column_stride;
  CHECK(last == bytes - 1 && fake_room_at(s->data, FAKE_DEVICE) >= (size_t)bytes);
  w->summary = (extent){s->data, (const char *)s->data + bytes};
}

static void check_record(const fake_launch *launch, const covey_backward_record *r) {
  const covey_attention_table *table = launch->parameters;
  const fake_kernel *kernel = launch->kernel;
  int64_t index = index_of(launch, r);
  if (!CHECK(index < problem_count())) return;
  writes *w = &seen.of[index];
  check_scratch(r, problem_at(index), w);
  CHECK(!table->arrays_at || covey_arrays_after(table, &r->first)->index == index);
  if (is_pass(kernel, "DELTAS")) {
    w->deltas++;
    return;
  }
  CHECK(w->deltas == (r->deltas != NULL));
  if (is_pass(kernel, "BIAS_GRADIENT") || is_pass(kernel, "SINKS_GRADIENT")) {
    CHECK(r->deltas || r->first.queries == 0);
    ++*(is_pass(kernel, "BIAS_GRADIENT") ? &w->d_bias : &w->d_sinks);
    return;
  }
  if (is_pass(kernel, "ROUNDING")) {
    CHECK(w->q_sums == 1);
    w->d_q++;
    return;
  }
  /* A packed batch is explained as if it were one sequence. */
  CHECK_THAT(seen.call->form == FORM_PACKED || strcmp(kernel->tile, seen.call->kernels[index]) == 0,
             "%s ran, not %s", kernel->name, seen.call->kernels[index]);
  w->q_sums += is_pass(kernel, "ALL_GRADIENTS");
  ++*(table->rows_are_keys ? &w->d_k_and_d_v : &w->d_q);
}

/* 0 to 2: a launch must wait for those of earlier stages, which one that `follows` does not. */
static int stage_of(const fake_kernel *kernel) {
  if (kernel->summarises || is_pass(kernel, "DELTAS")) return 0;
  return is_pass(kernel, "ROUNDING") ? 2 : 1;
}

static void check_merging(const fake_launch *launch) {
  const covey_decode_plan *plan = launch->parameters;
  CHECK(fake_room_at(plan->scratch, FAKE_DEVICE) >= launch->blocks * sizeof *plan->scratch);
  seen.has_merged = true;
}

static void on_launch(const fake_launch *launch) {
  if (launch->kernel->merges) {
    check_merging(launch);
    return;
  }
  const covey_attention_table *table = launch->parameters;
  const bool is_forward = !launch->kernel->backward && !launch->kernel->summarises;
  CHECK(launch->stream == STREAM && (is_forward || launch->cluster_blocks == 1));
  CHECK(launch->kernel->summarises || is_forward == (seen.call->pass == PASS_FORWARD));
  CHECK(launch->kernel->dtype == seen.call->options.dtype);
  CHECK(!launch->kernel->is_bare || !seen.call->batched.key_mask.data);
  int stage = stage_of(launch->kernel);
  CHECK(stage >= seen.stage && (stage == seen.stage || !table->follows));
  seen.stage = stage;
  int32_t records = seen.call->form == FORM_LIST ? table->sequences : 1;
  const char *end = (const char *)covey_attention_record_at(table, records - 1) +
                    (is_forward ? sizeof(covey_attention_record) : sizeof(covey_backward_record));
  if (!CHECK(end <= (const char *)table + table->maps_at &&
             table->maps_at <= (uint32_t)launch->kernel->parameter_bytes))
    return;
  CHECK(table->arrays_at || !launch->kernel->summarises);
  for (int32_t at = 0; at < records; at++) {
    const covey_attention_record *record = covey_attention_record_at(table, at);
    if (table->arrays_at) check_bias_summary(launch, record);
    if (launch->kernel->backward) check_record(launch, covey_backward_of(record));
  }
}

static covey_status launch_watched(const attention_call *call) {
  memset(&seen, 0, sizeof seen);
  seen.call = call;
  seen.stage = -1;
  lender.bytes = 0;
  fake.scratch_stream = NULL;
  return attention_launch(call);
}

/* Returns the scratch that the header allows for them. */
static int64_t check_gradients(const attention *a, const writes *w) {
  const int64_t rows = members() * a->heads * a->queries;
  const bool has_d_bias = matrix_exists(&a->d_bias.first), has_d_sinks = matrix_exists(&a->d_sinks);
  CHECK(w->d_q == (rows * a->dim > 0));
  CHECK(w->d_k_and_d_v == (members() * a->keys * a->kv_heads * (a->dim + a->v_dim) > 0));
  CHECK(w->d_bias == (has_d_bias && rows * a->keys > 0));
  CHECK(w->d_sinks == (has_d_sinks && members() * a->heads > 0));
  const bool is_long = a->keys > KEYS_WITHOUT_SCRATCH || a->queries > QUERIES_WITHOUT_SCRATCH ||
                       rows > ROWS_WITHOUT_SCRATCH;
  return is_long || has_d_bias || has_d_sinks ? 4 * (a->dim + 16) * rows : 0;
}

static void check_follows_on(extent part, const char **taken) {
  if (!part.start) return;
  CHECK(part.start >= *taken);
  *taken = part.end;
}

static void check_call(attention_call *call) {
  int calls = fake.calls;
  CHECK(strcmp(attention_explain(call), "refused") != 0 && fake.calls == calls);
  if (runs_on_copies(call)) return;
  REQUIRE_OK(launch_watched(call));
  int64_t allowed = seen.has_merged ? MOST_DECODE_BYTES : 0;
  const char *taken = NULL;
  for (int64_t i = 0; i < problem_count(); i++) {
    if (call->pass == PASS_BACKWARD) allowed += check_gradients(problem_at(i), &seen.of[i]);
    check_follows_on(seen.of[i].scratch, &taken);
  }
  for (const writes *w = seen.of; w < seen.of + problem_count(); w++) {
    if (w->summaries) allowed += w->summary.end - w->summary.start;
    check_follows_on(w->summary, &taken);
  }
  CHECK_THAT((int64_t)lender.bytes <= allowed, "%zu bytes of scratch, not at most %ld",
             lender.bytes, (long)allowed);
  CHECK(!lender.lent && fake.scratch_in_use == 0 && (allowed > 0 || !fake.scratch_stream));
  CHECK(lender.bytes == 0 || lender.launches_at_release == fake.launches);
}

static void check_draws(arena *memory, covey_dtype dtype, const char *kernel) {
  kernel_reach reach = attention_reach(memory, dtype, kernel);
  rng r = {dtype};
  for (int i = 0; i < 75; i++) {
    const attention_shape *shape = &shapes[i / FORM_COUNT % COUNT_OF(shapes)];
    attention_call call = attention_draw(memory, &r, shape, i < 60 ? PASS_BACKWARD : PASS_FORWARD,
                                         (attention_form)(i % FORM_COUNT), &reach);
    check_call(&call);
    attention_free(&call);
  }
}

static void calls_only_launch(int capability, bool lends) {
  device on = open_fake_device(capability, on_launch, STREAM, lends);
  arena memory = {.device = &on};
  int allocations = fake.allocations;
  for_each_kernel(&memory, covey_attention_kernel_name, check_draws);
  CHECK(fake.allocations <= allocations + !lends); /* The pool. */
  CHECK(fake.copies == 0 && fake.synchronisations == 0 && fake.waits == 0 && fake.depth == 0);
  for (const fake_kernel *kernel = fake.kernels; kernel->name[0]; kernel++) {
    if (kernel->repacks || (kernel->attention && !kernel->backward && !kernel->summarises))
      continue;
    bool has_sm90 = capability == 90 && facts_of(kernel->dtype)->size == 2;
    bool needs_sm90 = kernel->is_sm90 || strstr(kernel->name, "ROUNDING");
    CHECK_THAT((kernel->launches > 0) == (kernel->attention && (has_sm90 || !needs_sm90)),
               "%s was launched %d times on sm_%d", kernel->name, kernel->launches, capability);
  }
  arena_free(&memory);
  device_close(&on);
}

/* It adds d_q up in scratch, at a dim that pads the sums most. A list has a short member too. */
static attention_call long_call(arena *memory, attention_form form) {
  attention_call call = attention_create(memory, COVEY_BF16, form, 2);
  call.pass = PASS_BACKWARD;
  for (int64_t i = 0; i < (form == FORM_LIST ? 2 : 1); i++) {
    attention *a = form == FORM_LIST ? &call.members[i] : &call.whole;
    *a = (attention){50, i ? 50 : 7000, .heads = 2, .kv_heads = 1, .dim = 72, .v_dim = 72};
    attention_shape_arrays(a, COVEY_BF16);
    attention_shape_gradients(a, COVEY_BF16);
    attention_reserve_arrays(a, memory, VALUES_PADDING, i);
    attention_reserve_gradients(a, memory, VALUES_PADDING, i);
  }
  attention_commit(&call);
  check_call(&call);
  CHECK(seen.of[0].q_sums == 1);
  return call;
}

/* Two biases that are large enough for a summary. */
static attention_call biased_call(arena *memory, attention_pass pass, attention_form form) {
  const alike spec = {2, 260, 1024, 1, 8, .has_bias = true, .has_sinks = true};
  attention_call call = alike_call(memory, COVEY_BF16, NULL, pass, form, &spec);
  check_call(&call);
  CHECK(seen.of[problem_count() - 1].summaries == 1);
  return call;
}

static attention_call decoded_call(arena *memory, attention_form form) {
  const alike spec = {2, 1, 4096, 1, .dim = 64};
  attention_call call = alike_call(memory, COVEY_BF16, NULL, PASS_FORWARD, form, &spec);
  check_call(&call);
  CHECK(seen.has_merged);
  return call;
}

static void no_memory_means_no_launch(const attention_call *call, bool lends) {
  int launches = fake.launches, failing = 0;
  lender.refuses = true;
  fake.failure = CUDA_ERROR_OUT_OF_MEMORY;
  covey_status status = COVEY_OK;
  do {
    fake.failed = NULL;
    fake.failing_call = lends ? 0 : fake.calls + ++failing;
    status = launch_watched(call);
  } while (fake.failed && strcmp(fake.failed, "cuMemAllocFromPoolAsync") != 0);
  CHECK(status == COVEY_OUT_OF_MEMORY && fake.launches == launches && fake.depth == 0);
  lender.refuses = false;
  fake.failure = CUDA_ERROR_UNKNOWN;
}

static void each_driver_failure_is_reported(const attention_call *call) {
  int failing = 0;
  do {
    fake.failed = NULL;
    fake.failing_call = fake.calls + ++failing;
    covey_status status = launch_watched(call);
    CHECK(status == (fake.failed ? COVEY_DRIVER_ERROR : COVEY_OK) && fake.depth == 0);
    CHECK_THAT(!fake.failed || strstr(covey_last_error(), fake.failed), "%s", covey_last_error());
    CHECK(!lender.lent && fake.scratch_in_use == 0 &&
          fake.capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL);
  } while (fake.failed);
  CHECK(failing > 4); /* Each launch, and the maps. */
  fake.failing_call = 0;
}

static void check_failures(attention_call call, bool lends) {
  no_memory_means_no_launch(&call, lends);
  each_driver_failure_is_reported(&call);
  attention_free(&call);
}

int main(void) {
  calls_only_launch(90, true);
  calls_only_launch(90, false);
  calls_only_launch(80, true);
  for (int i = 0; i < 4; i++) {
    bool lends = i / 2;
    device on = open_fake_device(90, on_launch, STREAM, lends);
    arena memory = {.device = &on};
    check_failures(long_call(&memory, i % 2 ? FORM_PACKED : FORM_LIST), lends);
    for (attention_pass pass = PASS_FORWARD; pass < PASS_COUNT; pass++)
      check_failures(biased_call(&memory, pass, i % 2 ? FORM_BATCHED : FORM_LIST), lends);
    check_failures(decoded_call(&memory, i % 2 ? FORM_BATCHED : FORM_LIST), lends);
    arena_free(&memory);
    device_close(&on);
  }
  return check_summary();
}
