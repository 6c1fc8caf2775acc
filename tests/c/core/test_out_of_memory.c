/* In every operation on the CPU, each request for memory or a thread fails in turn. */
#include <limits.h>
#include <string.h>

#include "cpu/context.h"
#include "support/any/heap.h"
#include "support/any/workload.h"
#include "support/check.h"

/* Lists are long enough that checking them takes memory, and all is worth several threads. */
static int64_t count_for(operation which) {
  if (which <= ANY_RAGGED) return 1100;
  return which >= ANY_ROUTE ? 2 : which >= ANY_PACKED ? 40 : 520;
}

/* Three threads, however many processors this machine has. */
static covey_status open_cpu(covey_context **context) {
  const covey_status status = covey_context_create(NULL, context);
  if (*context) ((covey_cpu_context *)*context)->pool.processors = 3;
  return status;
}

/* Returns whether the call got as far as that request. */
static bool survives(const any_call *call, uint64_t expected, int first, int last) {
  const char *name = operation_name(call->operation);
  workload_clear_outputs(call);
  const uint64_t untouched = any_call_digest(call, true);
  heap = (heap_state){
      .first_refused = first, .last_refused = last, .refused_threads = heap.refused_threads};
  covey_context *context = NULL;
  covey_status status = open_cpu(&context);
  if (status == COVEY_OK) status = any_call_run(context, call);
  const bool refused = heap.refusals > 0;
  heap.last_refused = 0;

  CHECK_THAT(status == COVEY_OK ||
                 (status == COVEY_OUT_OF_MEMORY && refused && strstr(covey_last_error(), "memory")),
             "%s, request %d: %s: %s", name, first, covey_status_name(status), covey_last_error());
  CHECK_THAT(any_call_digest(call, true) == (status ? untouched : expected),
             "%s, request %d: wrong outputs after %s", name, first, covey_status_name(status));
  if (context && refused) {
    workload_clear_outputs(call);
    CHECK_THAT(any_call_run(context, call) == COVEY_OK && any_call_digest(call, true) == expected,
               "%s, request %d: the next call is wrong", name, first);
  }
  covey_context_destroy(context);
  CHECK_THAT(heap.live == 0, "%s, request %d: %d allocations leak", name, first, heap.live);
  return refused;
}

static void refuse_each_request(const any_call *call) {
  covey_context *context = NULL;
  workload_clear_outputs(call);
  REQUIRE_OK(open_cpu(&context));
  REQUIRE_OK(any_call_run(context, call));
  covey_context_destroy(context);
  const uint64_t expected = any_call_digest(call, true);

  heap.refused_threads = 0;
  for (int request = 1; survives(call, expected, request, request); request++)
    survives(call, expected, request, INT_MAX);
  CHECK_THAT(heap.refused_threads > 0 || call->operation == ANY_ROUTE, "%s started no thread",
             operation_name(call->operation));
}

int main(void) {
  for (operation which = 0; which < OPERATION_COUNT; which++) {
    any_call call = workload_of(which, count_for(which), which >= ANY_ROUTE ? 48 : 8, false);
    refuse_each_request(&call);
    if (workload_quantize(&call)) refuse_each_request(&call);
    any_call_free(&call);
  }
  return check_summary();
}
