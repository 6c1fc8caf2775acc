/* A fault that earlier work reported refuses the next call that computes, once. */
#include <string.h>

#include "core/backend.h"
#include "core/fault.h"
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

#define PAST_THE_TABLE                                                                             \
  " of an earlier packed attention was negative or passed its row of the page table, so its "      \
  "outputs are NaN"
#define OUT_OF_ORDER " was negative, fell or passed the end, so its "
#define NO_EXPERT " had an index below -1 or above the number of experts, so "

/* Only a GPU reports these, so the test writes its reports. */
static void are_worded_in_each_language(covey_context *context) {
  static const struct {
    int fault;
    const char *in_c, *in_python, *rest;
  } faults[] = {
      {COVEY_FAULT_OFFSET, "offsets[7]", "offs[7]",
       " of an earlier ragged product" OUT_OF_ORDER
       "output is NaN, or unchanged if it accumulates"},
      {COVEY_FAULT_Q_OFFSET, "q_offsets[7]", "cu_q[7]",
       " of an earlier packed attention" OUT_OF_ORDER "outputs are NaN"},
      {COVEY_FAULT_K_OFFSET, "k_offsets[7]", "cu_k[7]",
       " of an earlier packed attention" OUT_OF_ORDER "outputs are NaN"},
      {COVEY_FAULT_USED_KEYS, "used_keys[7]", "seqused_k[7]",
       " of an earlier packed attention was negative or passed its sequence's keys, so its outputs "
       "are NaN"},
      {COVEY_FAULT_FIRST_SLOT, "pages.first_slots[7]", "first_slots[7]", PAST_THE_TABLE},
      {COVEY_FAULT_PAGED_KEYS, "used_keys[7]", "seqused_k[7]", PAST_THE_TABLE},
      {COVEY_FAULT_PAGE, "pages.table[7]", "page_table[7]",
       " of an earlier packed attention used a page outside the cache, so its outputs are NaN"},
      {COVEY_FAULT_APPEND_END, "ends[7]", "cache_seqlens[7]",
       " of an earlier append was negative or left no room for the new keys, so keys were left "
       "out"},
      {COVEY_FAULT_CHOICE, "choice 7", "choice 7",
       " of an earlier expert layer" NO_EXPERT
       "its token's result and the layer's gradients are NaN"},
      {COVEY_FAULT_ROUTE, "choice 7", "choice 7",
       " of an earlier routing" NO_EXPERT "all its offsets are -1"},
      {COVEY_FAULT_COUNT, "", "",
       "the count of an earlier table was outside 0 to its capacity of 7, and was clamped"}};
  for (size_t at = 0; at < COUNT_OF(faults); at++) {
    *context->error_flag = covey_fault_report(7, faults[at].fault);
    CHECK(covey_check_errors(context, NULL) == COVEY_INVALID_ARGUMENT);
    for (covey_language in = COVEY_LANGUAGE_C; in <= COVEY_LANGUAGE_PYTHON; in++) {
      const char *message = covey_last_error_in(in);
      const char *name = in == COVEY_LANGUAGE_C ? faults[at].in_c : faults[at].in_python;
      CHECK_THAT(strncmp(message, name, strlen(name)) == 0 &&
                     strcmp(message + strlen(name), faults[at].rest) == 0,
                 "%s", message);
    }
  }
}

int main(void) {
  covey_context *context = NULL;
  REQUIRE_OK(covey_context_create(NULL, &context));
  for (operation which = 0; which < OPERATION_COUNT; which++) is_refused_once(context, which);
  are_worded_in_each_language(context);
  covey_context_destroy(context);
  return check_summary();
}
