/* Puts into words what a back end met in data that only the device could read. */
#include <inttypes.h>

#include "api/gemm_check.h"
#include "base/backend.h"
#include "base/error.h"
#include "base/fault.h"

static covey_status refuse_offset(const char *name, int64_t index, const char *owner) {
  return COVEY_FAIL(COVEY_INVALID_ARGUMENT,
                    "%s[%" PRId64 "] of %s was negative, fell or passed the end, and was clamped",
                    name, index, owner);
}

static covey_status status_of_report(uint64_t report) {
  static const char *const reasons[] = {
      [COVEY_FAULT_NEGATIVE_SIZE] = "a size is negative",
      [COVEY_FAULT_TOO_LARGE] = "it passes the limit of 2^35 for a size or 2^38 for m * n",
      [COVEY_FAULT_RESERVED] = "reserved must be zero",
      [COVEY_FAULT_TOO_MANY] = "with its neighbours it passes the limit of 2^31 tiles",
      [COVEY_FAULT_NULL] = " is null",
      [COVEY_FAULT_MISALIGNED] = "'s address is not aligned to its elements",
      [COVEY_FAULT_OVERFLOW] = "'s strides overflow the address space",
      [COVEY_FAULT_ZERO_STRIDE] = " has a zero stride along a side longer than 1"};
  if (report == 0) return COVEY_OK;
  const int fault = (int)(report % (1U << COVEY_FAULT_BITS));
  const int64_t index = (int64_t)(report >> COVEY_FAULT_BITS);
  if (fault == COVEY_FAULT_COUNT) {
    return COVEY_FAIL(
        COVEY_INVALID_ARGUMENT,
        "a table's count was outside 0 to its capacity of %" PRId64 ", and was clamped", index);
  }
  if (fault == COVEY_FAULT_OFFSET) return refuse_offset("offsets", index, "a ragged product");
  if (fault == COVEY_FAULT_Q_OFFSET) return refuse_offset("q_offsets", index, "a packed attention");
  if (fault == COVEY_FAULT_K_OFFSET) return refuse_offset("k_offsets", index, "a packed attention");
  if (fault == COVEY_FAULT_CHOICE) {
    return COVEY_FAIL(COVEY_INVALID_ARGUMENT,
                      "choice %" PRId64 " had a negative index as its expert, and was skipped",
                      index);
  }
  if (fault == COVEY_FAULT_USED_KEYS) {
    return COVEY_FAIL(
        COVEY_INVALID_ARGUMENT,
        "used_keys[%" PRId64
        "] of a packed attention was negative or passed its sequence's keys, and was clamped",
        index);
  }
  return COVEY_FAIL(COVEY_INVALID_ARGUMENT, "problem %" PRId64 " of a table was skipped: %s%s",
                    index, covey_faulty_matrix(fault), reasons[fault & COVEY_FAULT_KIND]);
}

covey_status covey_check_errors(covey_context *context, covey_stream stream) {
  if (!context) return COVEY_FAIL(COVEY_INVALID_ARGUMENT, "context is null");
  COVEY_TRY(context->backend->wait(context, stream));
  return status_of_report(atomic_exchange(context->error_flag, 0));
}
