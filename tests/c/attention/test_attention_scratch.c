/* The host's part in attention's backward pass: scratch, and launches that write each gradient
 * once. */
#include "attention/backward_schedule.h"
#include "support/without_gpu/lender.h"
#include "support/without_gpu/watch.h"

/* After the library's headers, whose local names would shadow these types. */
#include "support/attention/draw.h"
#include "support/check.h"
#include "support/each_kernel.h"

#define STREAM fake_stream(1)

enum { MOST_PROBLEMS = 200, KEYS_WITHOUT_SCRATCH = 128 };

static const attention_shape shapes[] = {
    {"short", {0, 6}, {0, 300}, {0, KEYS_WITHOUT_SCRATCH}, 10, 30000, 0},
    {"few", {1, 6}, {0, 300}, {0, 300}, 10, 30000, 0},
    {"mixed", {70, MOST_PROBLEMS}, {0, 8}, {0, 200}, 80, 30000, 1},
    {"long", {1, 2}, {1, 40}, {3100, 3200}, 0, 1200000, 1}};

/* Launches so far that write each part of one problem. */
typedef struct writes {
  int deltas, q_sums, d_q, d_k_and_d_v;
  const char *scratch_start, *scratch_end;
} writes;

static struct {
  const attention_call *call;
  writes of[MOST_PROBLEMS];
  int stage; /* Of the latest launch. */
} seen;

static int64_t problem_count(void) { return seen.call->form == FORM_LIST ? seen.call->count : 1; }

static const attention *problem_at(int64_t index) {
  return seen.call->form == FORM_LIST ? &seen.call->members[index] : &seen.call->whole;
}

/* Or problem_count(). A gradient without elements may have lost its address. */
static int64_t index_of(const covey_attention_table *table, const covey_backward_record *r) {
  int64_t index = 0;
  for (; index < problem_count(); index++) {
    const covey_attention_gradients *g = &seen.call->gradients[index];
    const void *first = table->rows_are_keys ? g->d_k.data : g->d_q.data;
    if (r->first.out.data ? r->first.out.data == first
        : table->rows_are_keys
            ? r->second_gradient.data == g->d_v.data
            : r->first.lse.data == matrix_input(&problem_at(index)->lse, seen.call->memory).data)
      break;
  }
  return index;
}

static void check_scratch(const covey_backward_record *r, const attention *a, writes *w) {
  int64_t rows = a->queries * a->heads;
  size_t delta_bytes = (size_t)(rows * facts_of(a->lse.dtype)->size);
  size_t sum_bytes = (size_t)(rows * covey_q_sums_pitch((int)a->dim)) * sizeof(float);
  CHECK(!r->deltas || fake_room_at(r->deltas, FAKE_DEVICE) >= delta_bytes);
  CHECK(!r->q_sums ||
        (fake_room_at(r->q_sums, FAKE_DEVICE) >= sum_bytes && (uintptr_t)r->q_sums % 16 == 0 &&
         (uintptr_t)r->q_sums >= (uintptr_t)r->deltas + delta_bytes &&
         !seen.call->options.deterministic));
  CHECK(!w->scratch_start || w->scratch_start == r->deltas);
  if (!r->deltas) return;
  w->scratch_start = r->deltas;
  w->scratch_end = r->q_sums ? (char *)r->q_sums + sum_bytes : (char *)r->deltas + delta_bytes;
}

static void check_record(const fake_launch *launch, const covey_backward_record *r) {
  const covey_attention_table *table = launch->parameters;
  const char *name = launch->kernel->name;
  int64_t index = index_of(table, r);
  if (!CHECK(index < problem_count())) return;
  writes *w = &seen.of[index];
  check_scratch(r, problem_at(index), w);
  if (strstr(name, "DELTAS")) {
    w->deltas++;
    return;
  }
  CHECK(w->deltas == (r->deltas != NULL));
  if (strstr(name, "ROUNDING")) {
    CHECK(w->q_sums == 1);
    w->d_q++;
    return;
  }
  CHECK_THAT(strstr(name, seen.call->kernels[index]), "%s ran, not %s", name,
             seen.call->kernels[index]);
  w->q_sums += strstr(name, "ALL_GRADIENTS") != NULL;
  ++*(table->rows_are_keys ? &w->d_k_and_d_v : &w->d_q);
}

/* 0 to 2: a launch must wait for those of earlier stages, which one that `follows` does not. */
static int stage_of(const fake_kernel *kernel) {
  return strstr(kernel->name, "DELTAS") ? 0 : strstr(kernel->name, "ROUNDING") ? 2 : 1;
}

static void on_launch(const fake_launch *launch) {
  const covey_attention_table *table = launch->parameters;
  CHECK(launch->stream == STREAM && launch->kernel->backward && launch->cluster_blocks == 1);
  CHECK(launch->kernel->dtype == seen.call->options.dtype);
  int stage = stage_of(launch->kernel);
  CHECK(stage >= seen.stage && (stage == seen.stage || !table->follows));
  seen.stage = stage;
  int32_t records = seen.call->form == FORM_LIST ? table->sequences : 1;
  const char *end = (const char *)covey_attention_record_at(table, records);
  if (!CHECK(end - (const char *)table <= launch->kernel->parameter_bytes)) return;
  for (int32_t at = 0; at < records; at++)
    check_record(launch, covey_backward_of(covey_attention_record_at(table, at)));
}

static covey_status launch_watched(const attention_call *call) {
  memset(&seen, 0, sizeof seen);
  seen.call = call;
  seen.stage = -1;
  lender.bytes = 0;
  fake.scratch_stream = NULL;
  return attention_launch(call);
}

static void check_call(attention_call *call) {
  int calls = fake.calls;
  CHECK(strcmp(attention_explain(call), "refused") != 0 && fake.calls == calls);
  REQUIRE_OK(launch_watched(call));
  int64_t allowed = 0;
  const char *taken = NULL;
  for (int64_t i = 0; i < problem_count(); i++) {
    const attention *a = problem_at(i);
    const writes *w = &seen.of[i];
    CHECK(w->d_q == (a->queries * a->heads * a->dim > 0));
    CHECK(w->d_k_and_d_v == (a->keys * a->kv_heads * (a->dim + a->v_dim) > 0));
    if (a->keys > KEYS_WITHOUT_SCRATCH) allowed += 4 * (a->dim + 16) * a->heads * a->queries;
    if (!w->scratch_start) continue;
    CHECK(w->scratch_start >= taken);
    taken = w->scratch_end;
  }
  CHECK_THAT((int64_t)lender.bytes <= allowed, "%zu bytes of scratch, not at most %ld",
             lender.bytes, (long)allowed);
  CHECK(!lender.lent && fake.scratch_in_use == 0 && (allowed > 0 || !fake.scratch_stream));
  CHECK(lender.bytes == 0 || lender.launches_at_release == fake.launches);
}

static void check_draws(arena *memory, covey_dtype dtype, const char *kernel) {
  kernel_reach reach = attention_reach(memory, dtype, kernel);
  rng r = {dtype};
  for (int i = 0; i < 32; i++) {
    attention_call call = attention_draw(memory, &r, &shapes[i / 2 % COUNT_OF(shapes)],
                                         PASS_BACKWARD, (attention_form)(i % 2), &reach);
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
    bool has_sm90 = capability == 90 && facts_of(kernel->dtype)->size == 2;
    bool needs_sm90 = kernel->is_sm90 || strstr(kernel->name, "ROUNDING");
    CHECK_THAT((kernel->launches > 0) == (kernel->backward && (has_sm90 || !needs_sm90)),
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

int main(void) {
  calls_only_launch(90, true);
  calls_only_launch(90, false);
  calls_only_launch(80, true);
  for (int i = 0; i < 4; i++) {
    bool lends = i / 2;
    device on = open_fake_device(90, on_launch, STREAM, lends);
    arena memory = {.device = &on};
    attention_call call = long_call(&memory, (attention_form)(i % 2));
    no_memory_means_no_launch(&call, lends);
    each_driver_failure_is_reported(&call);
    attention_free(&call);
    arena_free(&memory);
    device_close(&on);
  }
  return check_summary();
}
