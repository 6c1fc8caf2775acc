/* Takes the report of what a back end met in data that only the device could read. */
#include "core/error_flag.h"

#include "core/backend.h"
#include "core/error.h"
#include "core/fault.h"

static covey_status take_report(covey_context *context, const char *ending) {
  const uint64_t report = atomic_exchange(context->error_flag, 0);
  if (report == 0) return COVEY_OK;
  const int fault = (int)(report % (1U << COVEY_FAULT_BITS));
  const int64_t index = (int64_t)(report >> COVEY_FAULT_BITS);
  COVEY_TRY(covey_word_attention_fault(fault, index, ending));
  COVEY_TRY(covey_word_moe_fault(fault, index, ending));
  COVEY_TRY(covey_word_lora_fault(fault, index, ending));
  return covey_word_gemm_fault(fault, index, ending);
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
