/* In every operation on the fake driver, each request to the host's heap, the driver and a caller's
 * allocator fails in turn. */
#include "support/any/heap.h"
#include "support/any/workload.h"
#include "support/check.h"
#include "support/without_gpu/lender.h"
#include "support/without_gpu/watch.h"

typedef enum giver { HEAP, DRIVER, LENDER, GIVER_COUNT } giver;

/* Returns whether the call got as far as that request. */
static bool survives(const any_call *call, int launches, giver who, int request) {
  const char *name = operation_name(call->operation);
  fake_reset(90, 132);
  fake.failure = CUDA_ERROR_OUT_OF_MEMORY;
  heap = (heap_state){.first_refused = request, .last_refused = who == HEAP ? request : 0};
  lender = (lender_state){.refuses = request == 1, .refuses_nested = request == 2};
  covey_context *context = NULL;
  covey_status status = covey_cuda_context_create(&fake.table, 0, &context);
  if (context) {
    if (who == LENDER) context->allocator = lender_for(NULL);
    if (who == DRIVER) fake.failing_call = fake.calls + request;
    status = any_call_run(context, call);
  }
  const bool refused = who == LENDER ? status != COVEY_OK : heap.refusals > 0 || fake.failed;
  const bool ran_out = status == COVEY_OUT_OF_MEMORY && fake.launches == 0;
  CHECK_THAT(refused ? ran_out || (who == DRIVER && status == COVEY_DRIVER_ERROR) : !status,
             "%s, giver %d, request %d: %s after %d launches: %s", name, who, request,
             covey_status_name(status), fake.launches, covey_last_error());
  CHECK_THAT(!lender.lent && !fake.scratch_in_use && !fake.depth,
             "%s, giver %d, request %d: scratch or a context is kept", name, who, request);

  heap.last_refused = fake.failing_call = fake.launches = 0;
  fake.failed = NULL;
  lender.refuses = lender.refuses_nested = false;
  if (!context) context = open_fake_gpu();
  CHECK_THAT(any_call_run(context, call) == COVEY_OK && fake.launches == launches,
             "%s, giver %d, request %d: the next call is wrong", name, who, request);
  covey_context_destroy(context);
  fake_free_pools(heap_free);
  CHECK_THAT(heap.live == 0, "%s, giver %d, request %d: %d allocations leak", name, who, request,
             heap.live);
  return refused;
}

static int launches_of(const any_call *call) {
  fake_reset(90, 132);
  covey_context *context = open_fake_gpu();
  REQUIRE_OK(any_call_run(context, call));
  covey_context_destroy(context);
  fake_free_pools(heap_free);
  return fake.launches;
}

static void refuse_each_request(const any_call *call, int refusals[GIVER_COUNT]) {
  const int launches = launches_of(call);
  CHECK(launches > 0);
  for (giver who = 0; who < GIVER_COUNT; who++)
    for (int request = 1; survives(call, launches, who, request); request++) refusals[who]++;
}

int main(void) {
  int refusals[GIVER_COUNT] = {0};
  for (operation which = 0; which < OPERATION_COUNT; which++) {
    any_call call = workload_of(which,
                                which <= ANY_RAGGED ? 1100
                                : which < ANY_ROUTE ? 520
                                                    : 16,
                                64, true);
    refuse_each_request(&call, refusals);
    if (workload_quantize(&call)) refuse_each_request(&call, refusals);
    any_call_free(&call);
  }
  /* A context takes two allocations; a layer takes scratch for itself and for its routing. */
  CHECK(refusals[HEAP] > 2 * OPERATION_COUNT && refusals[DRIVER] > 0 && refusals[LENDER] > 10);
  return check_summary();
}
