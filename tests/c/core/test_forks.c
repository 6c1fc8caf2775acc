/* A forked child goes on with the CPU, is told why it cannot with a GPU, and never hangs. */
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>

#include "support/check.h"
#include "support/child.h"
#include "support/device.h"

enum { FORKS = 40 }; /* The other thread holds the plan's lock at only some of them. */

static const covey_gemm_options options = {.size = sizeof options, .dtype = COVEY_F32};
static device on;
static float *numbers; /* A, B and D. */
static covey_gemm_problem problem;
static covey_plan *plan;
static atomic_bool started, finished;

static void *keep_using_the_plan(void *unused) {
  for (const char *kernel = NULL; !finished; started = true)
    REQUIRE_OK(covey_plan_explain(plan, &kernel, 1));
  return unused;
}

static void expect_product(void) {
  float d = 0;
  on.memory->copy(&on, &d, &numbers[2], sizeof d);
  CHECK(d == 15);
}

static void expect_outcome(covey_status status) {
  if (on.backend == COVEY_BACKEND_CPU) {
    REQUIRE_OK(status);
    return;
  }
  CHECK_THAT(status == COVEY_NO_DEVICE && strstr(covey_last_error(), "'spawn'"), "%s: %s",
             covey_status_name(status), covey_last_error());
}

static void use_what_is_inherited(void) {
  expect_outcome(covey_plan_run(plan, on.stream));
  if (on.backend == COVEY_BACKEND_CPU) expect_product();
  expect_outcome(covey_plan_rebind(plan, &problem, 1, on.stream));
  expect_outcome(covey_gemm(on.context, &options, &problem, 1, on.stream));
  expect_outcome(covey_check_errors(on.context, on.stream));
  covey_plan_destroy(plan);
  covey_context_destroy(on.context);

  const covey_context_options where = {.size = sizeof where, .backend = on.backend};
  covey_context *context = NULL;
  expect_outcome(covey_context_create(&where, &context));
  covey_context_destroy(context);
}

int main(int argc, char **argv) {
  on = device_from_arguments(argc, argv);
  numbers = device_copy_of(&on, (float[]){3, 5, 0}, 3 * sizeof *numbers);
  problem = (covey_gemm_problem){.m = 1,
                                 .n = 1,
                                 .k = 1,
                                 .alpha = 1,
                                 .a = {&numbers[0], 1, 1},
                                 .b = {&numbers[1], 1, 1},
                                 .d = {&numbers[2], 1, 1}};
  REQUIRE_OK(covey_plan_create(on.context, &options, &problem, 1, on.stream, &plan));

  pthread_t other;
  if (pthread_create(&other, NULL, keep_using_the_plan, NULL) != 0) give_up("no thread");
  while (!started) continue;
  for (int i = 0; i < FORKS && !check_failure_count(); i++) check_in_child(use_what_is_inherited);
  finished = true;
  pthread_join(other, NULL);

  REQUIRE_OK(covey_plan_run(plan, on.stream)); /* The children took nothing from their parent. */
  expect_product();
  covey_plan_destroy(plan);
  on.memory->release(numbers);
  device_close(&on);
  return check_summary();
}
