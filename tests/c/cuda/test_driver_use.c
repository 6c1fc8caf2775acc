/* The CUDA host code leaves the driver as it found it, whichever call fails. */
#include <stdlib.h>
#include <string.h>

#include "core/error.h"
#include "cuda/context.h"
#include "support/check.h"
#include "support/without_gpu/watch.h"

static covey_status run(covey_context *context, const paper_list *list) {
  return covey_gemm(context, &list->options, list->problems, list->count, NULL);
}

/* The pool keeps the primary context for good, since queued work and graphs outlive contexts. */
static void expect_balance(void) {
  CHECK_THAT(fake.retains == (fake.table.pools != NULL) && fake.depth == 0 &&
                 fake.capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL,
             "%d retains, %d contexts, capture mode %d; what failed: %s", fake.retains, fake.depth,
             fake.capture_mode, fake.failed ? fake.failed : "nothing");
}

static void expect_failure(covey_status status) {
  covey_status wanted = strcmp(fake.failed, "cuInit") == 0 ? COVEY_NO_DEVICE : COVEY_DRIVER_ERROR;
  /* That status invites a retry, so it must not follow a launch. */
  if (fake.failure == CUDA_ERROR_OUT_OF_MEMORY && strstr(fake.failed, "Alloc"))
    wanted = COVEY_OUT_OF_MEMORY;
  CHECK_THAT(status == wanted && strstr(covey_last_error(), fake.failed) &&
                 strstr(covey_last_error(), "a planned failure"),
             "%s failed, which gave %s: %s", fake.failed, covey_status_name(status),
             covey_last_error());
}

static void an_absent_device_is_refused(void) {
  covey_context *context = NULL;
  fake_reset(90, 132);
  CHECK(covey_cuda_context_create(&fake.table, FAKE_DEVICE_COUNT, &context) == COVEY_NO_DEVICE);
  CHECK(!context && strstr(covey_last_error(), "GPU 2"));
  expect_balance();
}

static void contexts_share_the_loaded_code(void) {
  fake_reset(90, 132);
  covey_context *first = open_fake_gpu();
  CHECK(strcmp(covey_context_description(first), "Fake GPU 0, sm_90, 132 multiprocessors") == 0);
  int loaded = fake.libraries_loaded;
  covey_context *second = open_fake_gpu();
  CHECK(loaded > 0 && fake.libraries_loaded == loaded);
  expect_balance();
  covey_context_destroy(first);
  covey_context_destroy(second);
  expect_balance();
}

/* The fake checks that GPU 0's context is current at each launch. */
static void the_thread_keeps_its_context(const paper_list *list, CUcontext own) {
  fake_reset(90, 132);
  fake.stack[0] = own;
  fake.depth = own != NULL;
  covey_context *context = open_fake_gpu();
  CHECK(run(context, list) == COVEY_OK && fake.launches > 2);
  covey_context_destroy(context);
  CHECK(fake.retains == 1 && fake.depth == (own != NULL) && (!own || fake.stack[0] == own));
  if (own == fake_primary_context(0)) CHECK(fake.pushes == 0);
}

static void each_call_of_creation_fails(const paper_list *list) {
  for (int call = 1;; call++) {
    fake_reset(90, 132);
    fake.failing_call = call;
    covey_context *context = NULL;
    covey_status status = covey_cuda_context_create(&fake.table, 0, &context);
    if (!fake.failed) {
      CHECK(status == COVEY_OK && call > fake.kernel_count);
      covey_context_destroy(context);
      return;
    }
    expect_failure(status);
    CHECK(context == NULL);
    expect_balance();

    fake.failed = NULL; /* Nothing half loaded spoils the next try. */
    context = open_fake_gpu();
    CHECK(run(context, list) == COVEY_OK);
    covey_context_destroy(context);
  }
}

static void each_call_of_a_product_fails(const paper_list *list) {
  fake_reset(90, 132);
  covey_context *context = open_fake_gpu();
  for (int call = 1;; call++) {
    fake.failed = NULL;
    fake.failing_call = fake.calls + call;
    covey_status status = run(context, list);
    expect_balance();
    if (!fake.failed) {
      CHECK(status == COVEY_OK && call > 8);
      break;
    }
    expect_failure(status);
  }
  covey_context_destroy(context);
  expect_balance();
}

/* Stops at the first failure. Nothing has been uploaded when the last plan first runs. */
static covey_status use_plans_and_tables(covey_context *context, const paper_list *list,
                                         covey_plan **plan) {
  CUstream slow = fake_stream(1), other = fake_stream(2);
  fake_hold(slow, true);
  COVEY_TRY(covey_plan_create(context, &list->options, list->problems, list->count, slow, plan));
  COVEY_TRY(covey_plan_run(*plan, other));
  COVEY_TRY(covey_plan_rebind(*plan, list->problems, list->count, slow));
  fake_queue *graph = fake_begin_capture(other);
  covey_status status = covey_plan_run(*plan, other);
  if (!status) status = covey_plan_rebind(*plan, list->problems, list->count, other);
  if (!status) status = covey_plan_run(*plan, other);
  fake_end_capture(other);
  fake_destroy_graph(graph);
  COVEY_TRY(status);
  COVEY_TRY(covey_plan_run(*plan, other));
  COVEY_TRY(covey_gemm_table(context, &list->options, list->problems, list->count, NULL,
                             COVEY_INT32, other));
  return covey_check_errors(context, slow);
}

/* Whatever failed, a plan that exists still computes its list, and all can be tried again. */
static void each_call_of_plans_and_tables_fails(const paper_list *list, CUresult failure) {
  for (int call = 1;; call++) {
    fake_reset(90, 132);
    covey_context *context = open_fake_gpu();
    fake.failing_call = fake.calls + call;
    fake.failure = failure;
    covey_plan *plan = NULL;
    covey_status status = use_plans_and_tables(context, list, &plan);
    const char *failed = fake.failed;
    if (failed)
      expect_failure(status);
    else
      CHECK(status == COVEY_OK && call > 50);
    expect_balance();
    CHECK_THAT(fake.user_objects == 0 && fake.scratch_in_use == 0, "after %s failed", failed);
    if (!plan && fake.events == 0)
      CHECK_THAT(fake.device_allocations == 0, "after %s failed", failed);

    fake.failed = NULL;
    fake.failing_call = 0;
    fake_hold(fake_stream(1), false);
    covey_plan *again = NULL;
    CHECK(use_plans_and_tables(context, list, &again) == COVEY_OK);
    watch_begin(list, NULL);
    CHECK(covey_plan_run(plan ? plan : again, NULL) == COVEY_OK);
    watch_end(NULL);
    covey_plan_destroy(plan);
    covey_plan_destroy(again);
    covey_context_destroy(context);
    expect_balance();
    if (!failed) return;
  }
}

static void a_refusal_reaches_no_driver(paper_list *list) {
  fake_reset(90, 132);
  covey_context *context = open_fake_gpu();
  int calls = fake.calls;
  covey_gemm_problem *last = &list->problems[list->count - 1];
  const covey_gemm_problem valid = *last;
  last->k = -1;
  CHECK(run(context, list) == COVEY_INVALID_ARGUMENT);
  last->k = COVEY_MAX_EXTENT + 1;
  CHECK(run(context, list) == COVEY_UNSUPPORTED);
  *last = valid;
  last->d = list->problems[0].d;
  CHECK(run(context, list) == COVEY_INVALID_ARGUMENT);
  *last = valid;
  CHECK(fake.calls == calls);
  covey_context_destroy(context);
}

static void ampere_refuses_a_hopper_kernel(paper_list list) {
  fake_reset(80, 108);
  covey_context *context = open_fake_gpu();
  list.options.kernel = covey_shape_name(COVEY_SM90_128X256);
  CHECK(run(context, &list) == COVEY_INVALID_ARGUMENT && fake.launches == 0);
  CHECK(strstr(covey_last_error(), list.options.kernel) && strstr(covey_last_error(), "sm_80"));
  covey_context_destroy(context);
}

static int count_names(const covey_context *context, const char *prefix,
                       const char *(*name_at)(const covey_context *, covey_dtype, int32_t)) {
  int count = 0;
  const char *name = NULL;
  for (int32_t index = 0; (name = name_at(context, COVEY_F16, index)); index++)
    count += strncmp(name, prefix, strlen(prefix)) == 0;
  return count;
}

static void the_environment_can_rule_out_hoppers_kernels(const paper_list *list) {
  fake_reset(90, 132);
  setenv("COVEY_GPU_KERNEL", "", 1);
  covey_context *earlier = open_fake_gpu(), *refused = NULL;
  setenv("COVEY_GPU_KERNEL", "general", 1);
  covey_context *generic = open_fake_gpu();
  setenv("COVEY_GPU_KERNEL", "wide", 1);
  CHECK(covey_cuda_context_create(&fake.table, 0, &refused) == COVEY_INVALID_ARGUMENT);
  CHECK(strstr(covey_last_error(), "COVEY_GPU_KERNEL is \"wide\""));
  unsetenv("COVEY_GPU_KERNEL");

  CHECK(count_names(earlier, "wide", covey_kernel_name) > 0);
  CHECK(count_names(earlier, "hopper", covey_attention_kernel_name) > 0);
  CHECK(count_names(generic, "wide", covey_kernel_name) == 0);
  CHECK(count_names(generic, "hopper", covey_attention_kernel_name) == 0);
  CHECK(run(generic, list) == COVEY_OK && fake.launches > 0);
  covey_context_destroy(earlier);
  covey_context_destroy(generic);
  expect_balance();
}

int main(void) {
  paper_list list = paper_list_mixed(1200);
  an_absent_device_is_refused();
  contexts_share_the_loaded_code();
  the_thread_keeps_its_context(&list, NULL);
  the_thread_keeps_its_context(&list, fake_primary_context(0));
  the_thread_keeps_its_context(&list, fake_primary_context(1));
  each_call_of_creation_fails(&list);
  each_call_of_a_product_fails(&list);
  each_call_of_plans_and_tables_fails(&list, CUDA_ERROR_UNKNOWN);
  each_call_of_plans_and_tables_fails(&list, CUDA_ERROR_OUT_OF_MEMORY);
  a_refusal_reaches_no_driver(&list);
  ampere_refuses_a_hopper_kernel(list);
  the_environment_can_rule_out_hoppers_kernels(&list);
  paper_list_free(&list);
  return check_summary();
}
