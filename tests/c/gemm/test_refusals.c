/* Each bad argument gets its status and a message that names it, and nothing is written. */
#include <pthread.h>

#include "support/gemm/run.h"
#include "support/refusal.h"

enum { COUNT = 3, M = 5, N = 6, K = 7 };

/* A valid call, which each case copies and breaks. */
typedef struct call {
  const arena *memory;
  covey_context *context;
  covey_gemm_options options;
  covey_gemm_problem problems[COUNT];
  int64_t count;
  covey_plan *plan; /* Of the valid call. */
} call;

static void expect_refusal(int line, const call *c, covey_status status, const char *const *words) {
  const arena *memory = c->memory;
  const char *kernels[COUNT];
  expect_message(line, covey_gemm_explain(c->context, &c->options, c->problems, c->count, kernels),
                 status, words);
  expect_message(line,
                 covey_gemm(c->context, &c->options, c->problems, c->count, memory->device->stream),
                 status, words);
  covey_stream stream = memory->device->stream;
  covey_plan *plan = c->plan;
  expect_message(line,
                 covey_plan_create(c->context, &c->options, c->problems, c->count, stream, &plan),
                 status, words);
  CHECK(plan == NULL);
  expect_nothing_written(line, memory);
}

/* The last problem is the bad one, so a call that checked as it went would have written. */
#define LAST c.problems[2]

static void bad_options(const call *valid) {
  INVALID(c.context = NULL, "context");
  INVALID(c.count = -4, "count", "-4");
  INVALID(c.options.size = 0, "size", "0");
  INVALID(c.options.size = 31, "size", "31");
  INVALID(c.options.size = SIZE_MAX, "size");
  INVALID(c.options.allow_tf32 = 9, "allow_tf32", "9");
  INVALID(c.options.dtype = COVEY_DTYPE_DEFAULT, "options.dtype");
  INVALID(memset(&c.options.dtype, 1, sizeof(covey_dtype)), "options.dtype", "16843009");
  INVALID(memset(&c.options.out_dtype, 0xff, sizeof(covey_dtype)), "out_dtype", "-1");
  INVALID(memset(&c.options.bias_dtype, 0xff, sizeof(covey_dtype)), "bias_dtype", "-1");
  UNSUPPORTED(c.options.out_dtype = COVEY_BF16, "out_dtype", "bf16", " f16");
  UNSUPPORTED(c.options.out_dtype = COVEY_F64, "out_dtype", "f64");
  UNSUPPORTED((c.options.dtype = COVEY_F64, c.options.out_dtype = COVEY_F32), "out_dtype", "f32");
  UNSUPPORTED(c.options.bias_dtype = COVEY_F32, "bias_dtype", "f32");
  INVALID(c.options.kernel = "no_such_kernel", "no_such_kernel");
  INVALID(c.options.kernel = "", "kernel");

  covey_context *context = valid->context;
  FAILS(covey_gemm(context, NULL, valid->problems, COUNT, NULL), COVEY_INVALID_ARGUMENT, "options");
  FAILS(covey_gemm(context, &valid->options, NULL, 2, NULL), COVEY_INVALID_ARGUMENT, "problems");
  FAILS(covey_gemm_explain(context, &valid->options, valid->problems, COUNT, NULL),
        COVEY_INVALID_ARGUMENT, "kernels");
}

/* A program built against a later header works until it sets a field that this library lacks. */
static void later_options(const call *valid) {
  struct {
    covey_gemm_options known;
    int64_t later;
  } options = {valid->options, 0};
  options.known.size = sizeof options;
  CHECK(covey_gemm(valid->context, &options.known, NULL, 0, NULL) == COVEY_OK);
  options.later = 1;
  FAILS(covey_gemm(valid->context, &options.known, NULL, 0, NULL), COVEY_UNSUPPORTED,
        "covey_gemm_options");
}

static void bad_sizes(const call *valid) {
  INVALID(LAST.m = -11, "problem 2", "m = -11");
  INVALID(LAST.n = -12, "problem 2", "n = -12");
  INVALID((LAST.m = 0, LAST.k = -13), "problem 2", "k = -13");
  INVALID(c.problems[0].k = INT64_MIN, "problem 0", "k = -9223372036854775808");
  UNSUPPORTED(LAST.m = COVEY_MAX_EXTENT + 1, "problem 2", "m = 34359738369");
  UNSUPPORTED(LAST.n = COVEY_MAX_EXTENT + 1, "problem 2", "n = 34359738369");
  UNSUPPORTED(LAST.k = INT64_MAX, "problem 2", "k = 9223372036854775807");
  UNSUPPORTED((LAST.m = 1 << 19, LAST.n = (1 << 19) + 1), "problem 2", "n = 524289");
  UNSUPPORTED(LAST.m = LAST.n = INT64_C(1) << 32, "problem 2", "m * n");
  for (int i = 0; i < 4; i++) INVALID(LAST.reserved[i] = 1, "problem 2", "reserved");
}

static void bad_matrices(const call *valid) {
  INVALID(LAST.a.data = NULL, "problem 2", "A is null");
  INVALID(LAST.b.data = NULL, "problem 2", "B is null");
  INVALID(LAST.c.data = NULL, "problem 2", "C is null");
  INVALID(LAST.d.data = NULL, "problem 2", "D is null");
  INVALID(LAST.a.data = (const char *)LAST.a.data + 1, "problem 2", "A", "aligned");
  INVALID(LAST.b.data = (const char *)LAST.b.data + 1, "problem 2", "B", "aligned");
  INVALID(LAST.c.data = (const char *)LAST.c.data + 1, "problem 2", "C", "aligned");
  INVALID(LAST.bias.data = (const char *)LAST.bias.data + 1, "problem 2", "bias", "aligned");
  INVALID(LAST.d.data = (char *)LAST.d.data + 1, "problem 2", "D", "aligned");
  INVALID((c.options.out_dtype = COVEY_F32, LAST.d.data = (char *)LAST.d.data + 2), "problem 2",
          "D", "4-byte");
  INVALID(LAST.a.row_stride = INT64_MAX, "problem 2", "A", "9223372036854775807");
  INVALID(LAST.d.col_stride = INT64_MIN, "problem 2", "D", "-9223372036854775808");
  INVALID((LAST.m = 1, LAST.a.row_stride = INT64_C(1) << 61), "problem 2", "A", "overflows");
  INVALID(LAST.d.row_stride = 0, "problem 2", "D", "(0, 1)");
  INVALID(LAST.d.col_stride = 0, "problem 2", "D", "(6, 0)");
}

static void overlaps(const call *valid) {
  INVALID(LAST.d = c.problems[0].d, "problem 2", "D of problem 0");
  INVALID(LAST.a.data = LAST.d.data, "problem 2", "A of problem 2");
  INVALID(LAST.b.data = LAST.d.data, "problem 2", "B of problem 2");
  INVALID(c.problems[0].a.data = LAST.d.data, "problem 2", "A of problem 0");
  INVALID(LAST.b.data = c.problems[1].d.data, "problem 1", "B of problem 2");
  INVALID(c.problems[1].c.data = LAST.d.data, "problem 2", "C of problem 1");
  INVALID(c.problems[1].bias.data = LAST.d.data, "problem 2", "bias of problem 1");
  INVALID((LAST.c = (covey_input){LAST.d.data, 1, M}), "problem 2", "C", "strides");
  INVALID(LAST.bias.data = LAST.d.data, "problem 2", "bias", "strides");
}

static void bad_plans(const call *valid) {
  const covey_status invalid = COVEY_INVALID_ARGUMENT;
  covey_plan *plan = valid->plan, *made = NULL;
  const char *kernels[COUNT];
  call c = *valid;
  FAILS(covey_plan_create(c.context, &c.options, c.problems, COUNT, NULL, NULL), invalid, "plan");
  FAILS(covey_plan_create(c.context, NULL, c.problems, COUNT, NULL, &made), invalid, "options");
  FAILS(covey_plan_create(c.context, &c.options, NULL, COUNT, NULL, &made), invalid, "problems");
  FAILS(covey_plan_create(c.context, &c.options, c.problems, COVEY_MAX_RESIDENT_PROBLEMS + 1, NULL,
                          &made),
        COVEY_UNSUPPORTED, "4194305", "4194304");
  FAILS(covey_plan_run(NULL, NULL), invalid, "plan");
  FAILS(covey_plan_explain(NULL, kernels, COUNT), invalid, "plan");
  FAILS(covey_plan_explain(plan, NULL, COUNT), invalid, "kernels");
  FAILS(covey_plan_explain(plan, kernels, 2), invalid, "count is 2", "3");
  FAILS(covey_plan_rebind(NULL, c.problems, COUNT, NULL), invalid, "plan");
  FAILS(covey_plan_rebind(plan, NULL, COUNT, NULL), invalid, "problems");
  FAILS(covey_plan_rebind(plan, c.problems, 2, NULL), invalid, "count is 2", "3");
}

/* The first problem changes too, so a rebind that half took effect would show in the next run. */
#define NO_REBIND(change, ...)                                                                     \
  do {                                                                                             \
    call c = *valid;                                                                               \
    c.problems[0].alpha = 9;                                                                       \
    (change);                                                                                      \
    FAILS(covey_plan_rebind(c.plan, c.problems, COUNT, NULL), COVEY_INVALID_ARGUMENT,              \
          __VA_ARGS__);                                                                            \
  } while (0)

static void bad_rebinds(const call *valid) {
  NO_REBIND(LAST.m = 4, "problem 2", "(4, 6, 7)", "(5, 6, 7)");
  NO_REBIND(LAST.n = 0, "problem 2", "(5, 0, 7)");
  NO_REBIND(LAST.k = 8, "problem 2", "(5, 6, 8)");
  NO_REBIND(LAST.b.data = NULL, "problem 2", "B is null");
  NO_REBIND(LAST.reserved[3] = 1, "problem 2", "reserved");
  NO_REBIND(LAST.d = c.problems[0].d, "problem 2", "D of problem 0");
}

static void bad_tables(const call *valid) {
  const covey_status invalid = COVEY_INVALID_ARGUMENT;
  const device *on = valid->memory->device;
  covey_context *context = valid->context;
  covey_gemm_options options = valid->options;
  char *bytes = device_copy_of(on, valid->problems, sizeof valid->problems);
  const covey_gemm_problem *table = (void *)bytes, *shifted = (void *)(bytes + 4);
  covey_index_type type = COVEY_INT32;
  FAILS(covey_gemm_table(NULL, &options, table, COUNT, NULL, type, NULL), invalid, "context");
  FAILS(covey_gemm_table(context, NULL, table, COUNT, NULL, type, NULL), invalid, "options");
  FAILS(covey_gemm_table(context, &options, NULL, COUNT, NULL, type, NULL), invalid, "table", "3");
  FAILS(covey_gemm_table(context, &options, table, -6, NULL, type, NULL), invalid, "capacity",
        "-6");
  FAILS(
      covey_gemm_table(context, &options, table, COVEY_MAX_RESIDENT_PROBLEMS + 1, NULL, type, NULL),
      COVEY_UNSUPPORTED, "capacity", "4194304");
  FAILS(covey_gemm_table(context, &options, shifted, 1, NULL, type, NULL), invalid, "table",
        "8 bytes");
  FAILS(covey_gemm_table(context, &options, table, 1, bytes + 2, type, NULL), invalid, "count",
        "4 bytes");
  FAILS(covey_gemm_table(context, &options, table, 1, bytes + 4, COVEY_INT64, NULL), invalid,
        "count", "8 bytes");
  options.kernel = "no_such_kernel";
  FAILS(covey_gemm_table(context, &options, table, 1, NULL, type, NULL), invalid, "no_such_kernel");
  options.kernel = NULL;
  memset(&type, 0xff, sizeof type);
  FAILS(covey_gemm_table(context, &options, table, 1, bytes, type, NULL), invalid, "count_type",
        "-1");
  FAILS(covey_check_errors(NULL, NULL), invalid, "context");
  CHECK(covey_check_errors(context, NULL) == COVEY_OK); /* A refusal is not reported again. */
  on->memory->release(bytes);
}

static void bad_contexts(covey_backend backend) {
  covey_context *context = (covey_context *)&context;
  covey_context_options where = {.size = sizeof where, .backend = backend};
  FAILS(covey_context_create(&where, NULL), COVEY_INVALID_ARGUMENT, "context");
  where.device = -3;
  FAILS(covey_context_create(&where, &context), COVEY_INVALID_ARGUMENT, "device", "-3");
  CHECK(context == NULL);
  where.device = 4096;
  FAILS(covey_context_create(&where, &context),
        backend == COVEY_BACKEND_CPU ? COVEY_INVALID_ARGUMENT : COVEY_NO_DEVICE, "4096");
  where.device = 0;
  where.size = 8;
  FAILS(covey_context_create(&where, &context), COVEY_INVALID_ARGUMENT, "size", "8");
  where.size = offsetof(covey_context_options, max_threads);
  FAILS(covey_context_create(&where, &context), COVEY_INVALID_ARGUMENT, "size", "64");
  where.size = sizeof where;
  memset(&where.backend, 0xff, sizeof where.backend);
  FAILS(covey_context_create(&where, &context), COVEY_INVALID_ARGUMENT, "backend", "-1");
  CHECK(context == NULL);
}

static void *fail_in_a_new_thread(void *unused) {
  CHECK(covey_last_error()[0] == '\0');
  FAILS(covey_context_create(NULL, NULL), COVEY_INVALID_ARGUMENT, "context");
  return unused;
}

static void each_thread_has_its_own_message(const call *valid) {
  FAILS(covey_gemm(valid->context, &valid->options, NULL, -77, NULL), COVEY_INVALID_ARGUMENT,
        "-77");
  pthread_t thread;
  if (pthread_create(&thread, NULL, fail_in_a_new_thread, NULL) != 0) give_up("no thread");
  pthread_join(thread, NULL);
  CHECK(strstr(covey_last_error(), "-77"));
}

int main(int argc, char **argv) {
  device on = device_from_arguments(argc, argv);
  arena memory = {.device = &on};
  gemm_list list = gemm_list_create(&memory, COVEY_F16, COUNT);
  for (product *p = list.products; p < list.products + COUNT; p++) {
    *p = (product){.m = M, .n = N, .k = K, .alpha = 1, .beta = 1, .exact = true};
    p->a = matrix_of(&memory, COVEY_F16, M, K, K, 1, 1);
    p->b = matrix_of(&memory, COVEY_F16, K, N, N, 1, 2);
    p->c = matrix_of(&memory, COVEY_F16, M, N, N, 1, 3);
    p->bias = matrix_of(&memory, COVEY_F16, M, N, 0, 1, 4);
    p->d = matrix_of(&memory, COVEY_F16, M, N, N, 1, (double)NAN);
  }
  gemm_list_commit(&list);
  gemm_list_fill(&list);
  arena_upload(&memory);
  call valid = {&memory, on.context, list.options, .count = COUNT};
  memcpy(valid.problems, list.problems, sizeof valid.problems);

  REQUIRE_OK(
      covey_plan_create(on.context, &list.options, list.problems, COUNT, on.stream, &valid.plan));

  bad_plans(&valid);
  bad_rebinds(&valid);
  bad_tables(&valid);
  bad_options(&valid);
  later_options(&valid);
  bad_sizes(&valid);
  bad_matrices(&valid);
  overlaps(&valid);
  bad_contexts(on.backend);
  each_thread_has_its_own_message(&valid);
  REQUIRE_OK(covey_plan_run(valid.plan, on.stream));
  covey_plan_destroy(valid.plan);
  arena_download(&memory, memory.after);
  CHECK(gemm_list_verify(&list));
  CHECK(gemm_list_run_and_verify(&list)); /* The unbroken call was valid, and still runs. */

  gemm_list_free(&list);
  arena_free(&memory);
  device_close(&on);
  return check_summary();
}
