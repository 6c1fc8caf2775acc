/* A fault that earlier work reported refuses the next call that computes, once. */
#include <string.h>

#include "support/any/workload.h"
#include "support/check.h"
#include "support/rng.h"

enum { COUNT = 3 };

/* A table's record is the one fault that the CPU reports late, as a GPU does. */
static void leave_a_fault(covey_context *context) {
  const covey_gemm_options options = {.size = sizeof options, .dtype = COVEY_F32};
  const covey_gemm_problem table[] = {{.m = 0}, {.m = -1}, {.n = -1}};
  REQUIRE_OK(covey_gemm_table(context, &options, table, COUNT_OF(table), NULL, COVEY_INT32, NULL));
}

static void is_refused_once(covey_context *context, operation which) {
  const char *name = operation_name(which);
  any_call call = workload_of(which, COUNT, 8, false);
  const uint64_t untouched = any_call_digest(&call, true);
  leave_a_fault(context);

  const char *kernels[COUNT];
  covey_status explained = COVEY_OK;
  any_call_explain(context, &call, kernels, &explained);
  CHECK_THAT(explained == COVEY_OK, "%s: explaining took the fault", name);

  CHECK_THAT(any_call_run(context, &call) == COVEY_INVALID_ARGUMENT, "%s was not refused", name);
  CHECK_THAT(strstr(covey_last_error(), "problem 1 of an earlier table") &&
                 strstr(covey_last_error(), "did nothing"),
             "%s: %s", name, covey_last_error());
  CHECK_THAT(any_call_digest(&call, true) == untouched, "%s wrote", name);

  CHECK_THAT(any_call_run(context, &call) == COVEY_OK, "%s: %s", name, covey_last_error());
  CHECK(any_call_digest(&call, true) != untouched);
  CHECK(covey_check_errors(context, NULL) == COVEY_OK);
  any_call_free(&call);
}

int main(void) {
  covey_context *context = NULL;
  REQUIRE_OK(covey_context_create(NULL, &context));
  for (operation which = 0; which < OPERATION_COUNT; which++) is_refused_once(context, which);
  covey_context_destroy(context);
  return check_summary();
}
