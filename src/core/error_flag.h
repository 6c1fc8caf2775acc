/* Faults that only the device could see. */
#ifndef COVEY_CORE_ERROR_FLAG_H
#define COVEY_CORE_ERROR_FLAG_H

#include "covey.h"

/* Refuses a call, once, if earlier work has reported a fault. Every function that computes begins
 * with this. It does not wait, and leaves a null context to the call's own checks. */
covey_status covey_take_fault(covey_context *context);

/* Each operation puts its own faults into words, followed by `ending`, and fails. All but the last
 * give COVEY_OK for another operation's fault. */
covey_status covey_word_attention_fault(int fault, int64_t index, const char *ending);
covey_status covey_word_moe_fault(int fault, int64_t index, const char *ending);
covey_status covey_word_lora_fault(int fault, int64_t index, const char *ending);
covey_status covey_word_gemm_fault(int fault, int64_t index, const char *ending);

/* What they say of an entry in any array of offsets. */
#define COVEY_OUT_OF_ORDER "was negative, fell or passed the end"

#endif
