/* Each reason why a GPU cannot be used gives COVEY_NO_DEVICE, and a message that says what to do.
 */
#include <string.h>

#include "support/check.h"
#include "support/child.h"
#include "support/without_gpu/fake_calls.h"
#include "support/without_gpu/watch.h"

static paper_list list;
static covey_context *context;
static covey_plan *plan;

static void expect_message(covey_status status, const char *cause, const char *remedy) {
  CHECK_THAT(status == COVEY_NO_DEVICE && strstr(covey_last_error(), cause) &&
                 strstr(covey_last_error(), remedy),
             "wanted '%s' and '%s', got %s: %s", cause, remedy, covey_status_name(status),
             covey_last_error());
}

static void expect_no_context(const char *cause, const char *remedy) {
  const int retains = fake.retains;
  covey_context *made = NULL;
  expect_message(covey_cuda_context_create(&fake.table, 0, &made), cause, remedy);
  CHECK(!made && fake.retains == retains);
}

static void old_drivers_and_gpus(void) {
  fake_reset(90, 132);
  fake.version = 12080;
  expect_no_context("too old: it is for CUDA 12.8", "update it to one for CUDA 13");
  fake.version = CUDA_VERSION / 1000 * 1000;
  covey_context_destroy(open_fake_gpu());

  fake_reset(75, 40);
  expect_no_context("Fake GPU 0 is sm_75", "Ampere (sm_80) or newer: choose another GPU");
  CHECK(fake.libraries_loaded == 0);
}

static CUresult fail_to_start(unsigned flags) {
  (void)flags;
  return fake.failure;
}

static CUresult fail_to_load(CUfunction *function, CUkernel kernel) {
  (void)function, (void)kernel;
  return fake.failure;
}

static void expect_remedy(bool starts, CUresult failure, const char *remedy) {
  fake_reset(120, 170);
  fake.failure = failure;
  fake.table.cuKernelGetFunction = fail_to_load;
  if (!starts) fake.table.cuInit = fail_to_start;
  expect_no_context(starts ? "cuKernelGetFunction" : "cuInit", remedy);
}

static void hear_of_no_gpu(void) { expect_no_context("cuInit", "CUDA_VISIBLE_DEVICES"); }

static void drivers_that_fail(void) {
  expect_remedy(true, CUDA_ERROR_NO_BINARY_FOR_GPU, "no machine code for this GPU");
  expect_remedy(true, CUDA_ERROR_JIT_COMPILER_NOT_FOUND, "install the whole driver");
  expect_remedy(true, CUDA_ERROR_JIT_COMPILATION_DISABLED, "unset CUDA_DISABLE_PTX_JIT");
  expect_remedy(true, CUDA_ERROR_UNSUPPORTED_PTX_VERSION, "update the driver");
  expect_remedy(false, CUDA_ERROR_NOT_INITIALIZED, "'spawn'");
  expect_remedy(false, CUDA_ERROR_STUB_LIBRARY, "stubs folder");
  expect_remedy(false, CUDA_ERROR_SYSTEM_DRIVER_MISMATCH, "reboot");
  expect_remedy(false, CUDA_ERROR_NO_DEVICE, "nvidia-smi");
  check_in_child(hear_of_no_gpu);
}

static void expect_fork_message(covey_status status) {
  expect_message(status, "forked", "'spawn'");
}

static void be_refused_a_context(void) {
  const int calls = fake.calls;
  expect_no_context("forked", "'spawn'");
  CHECK(fake.calls == calls);
}

static void be_refused_everything(void) {
  check_in_child(be_refused_a_context);
  const int calls = fake.calls;
  const covey_gemm_options *options = &list.options;
  covey_plan *another = NULL;
  expect_fork_message(covey_gemm(context, options, list.problems, list.count, NULL));
  expect_fork_message(covey_plan_run(plan, NULL));
  expect_fork_message(covey_plan_rebind(plan, list.problems, list.count, NULL));
  expect_fork_message(
      covey_plan_create(context, options, list.problems, list.count, NULL, &another));
  expect_fork_message(
      covey_gemm_table(context, options, list.problems, list.count, NULL, COVEY_INT32, NULL));
  expect_fork_message(covey_check_errors(context, NULL));
  covey_plan_destroy(plan);
  covey_context_destroy(context);
  CHECK(fake.calls == calls);
}

static CUresult fork_while_starting(unsigned flags) {
  check_in_child(be_refused_a_context);
  return fake_cuInit(flags);
}

/* Its caller holds the lock on the list of pools. */
static CUresult fork_while_finding_a_pool(CUcontext primary, unsigned long long *id) {
  check_in_child(be_refused_a_context);
  return fake_cuCtxGetId(primary, id);
}

static void get_a_context(void) { covey_context_destroy(open_fake_gpu()); }

static void forked_children(void) {
  fake_reset(90, 132);
  check_in_child(get_a_context);
  fake.table.cuInit = fork_while_starting;
  fake.table.cuCtxGetId = fork_while_finding_a_pool;
  context = open_fake_gpu();
  REQUIRE_OK(covey_plan_create(context, &list.options, list.problems, list.count, NULL, &plan));

  pthread_mutex_t *lock = &((covey_cuda_context *)context)->pool->lock;
  pthread_mutex_lock(lock);
  check_in_child(be_refused_everything);
  pthread_mutex_unlock(lock);

  watch_begin(&list, NULL);
  CHECK(covey_plan_run(plan, NULL) == COVEY_OK);
  watch_end(NULL);
  covey_plan_destroy(plan);
  covey_context_destroy(context);
}

int main(void) {
  list = paper_list_mixed(8);
  old_drivers_and_gpus();
  drivers_that_fail();
  forked_children();
  paper_list_free(&list);
  return check_summary();
}
