/* Puts into words what a back end met in data that only the device could read. */
#include "core/error_flag.h"

#include <inttypes.h>

#include "core/backend.h"
#include "core/error.h"
#include "core/fault.h"

#define OUT_OF_ORDER "was negative, fell or passed the end"
#define NO_EXPERT "had an index below -1 or above the number of experts"

/* Faults in an array of the device's: the words before the index, and those after it. */
static const char *const array_faults[COVEY_FAULT_KIND + 1][2] = {
    [COVEY_FAULT_COUNT] = {"the count of an earlier table was outside 0 to its capacity of ",
                           ", and was clamped"},
    [COVEY_FAULT_OFFSET] = {"offsets[", "] of an earlier ragged product " OUT_OF_ORDER
                                        ", so its output is NaN, or unchanged if it accumulates"},
    [COVEY_FAULT_Q_OFFSET] = {"q_offsets[", "] of an earlier packed attention " OUT_OF_ORDER
                                            ", so its outputs are NaN"},
    [COVEY_FAULT_K_OFFSET] = {"k_offsets[", "] of an earlier packed attention " OUT_OF_ORDER
                                            ", so its outputs are NaN"},
    [COVEY_FAULT_USED_KEYS] = {"used_keys[", "] of an earlier packed attention was negative or "
                                             "passed its sequence's keys, so its outputs are NaN"},
    [COVEY_FAULT_CHOICE] = {"choice ", " of an earlier expert layer " NO_EXPERT
                                       ", so its token's result and the layer's gradients are NaN"},
    [COVEY_FAULT_ROUTE] = {"choice ",
                           " of an earlier routing " NO_EXPERT ", so all its offsets are -1"}};

static const char *const record_faults[COVEY_FAULT_KIND + 1] = {
    [COVEY_FAULT_NEGATIVE_SIZE] = "a size is negative",
    [COVEY_FAULT_TOO_LARGE] = "it passes the limit of 2^35 for a size or 2^38 for m * n",
    [COVEY_FAULT_RESERVED] = "reserved must be zero",
    [COVEY_FAULT_TOO_MANY] = "with its neighbours it passes the limit of 2^31 tiles",
    [COVEY_FAULT_NULL] = " is null",
    [COVEY_FAULT_MISALIGNED] = "'s address is not aligned to its elements",
    [COVEY_FAULT_OVERFLOW] = "'s strides overflow the address space",
    [COVEY_FAULT_ZERO_STRIDE] = " has a zero stride along a side longer than 1"};

/* "A", "B" and so on, or "" for a fault that is in no matrix. */
static const char *faulty_matrix(int fault) {
  static const char *const names[] = {"", "A", "B", "C", "bias", "D"};
  return names[(fault & COVEY_FAULT_MATRIX) / COVEY_IN_A];
}

static covey_status take_report(covey_context *context, const char *ending) {
  const uint64_t report = atomic_exchange(context->error_flag, 0);
  if (report == 0) return COVEY_OK;
  const int fault = (int)(report % (1U << COVEY_FAULT_BITS)), kind = fault & COVEY_FAULT_KIND;
  const int64_t index = (int64_t)(report >> COVEY_FAULT_BITS);
  if (array_faults[kind][0]) {
    return COVEY_FAIL(COVEY_INVALID_ARGUMENT, "%s%" PRId64 "%s%s", array_faults[kind][0], index,
                      array_faults[kind][1], ending);
  }
  return COVEY_FAIL(COVEY_INVALID_ARGUMENT,
                    "problem %" PRId64 " of an earlier table was not computed: %s%s%s", index,
                    faulty_matrix(fault), record_faults[kind], ending);
}

covey_status covey_take_fault(covey_context *context) {
  if (!context) return COVEY_OK;
  if (context->backend->is_inherited && context->backend->is_inherited(context)) return COVEY_OK;
  if (atomic_load_explicit(context->error_flag, memory_order_relaxed) == 0) return COVEY_OK;
  return take_report(context, "; the present call did nothing");
}

covey_status covey_check_errors(covey_context *context, covey_stream stream) {
  if (!context) return COVEY_FAIL(COVEY_INVALID_ARGUMENT, "context is null");
  COVEY_TRY(context->backend->wait(context, stream));
  return take_report(context, "");
}
