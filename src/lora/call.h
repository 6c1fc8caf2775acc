/* A LoRA call's arguments: reading them, and refusing bad ones. */
#ifndef COVEY_LORA_CALL_H
#define COVEY_LORA_CALL_H

#include "lora/operands.h"
#include "lora/schedule.h"

typedef struct covey_lora_call {
  covey_lora_options options;
  covey_lora_problem problem; /* Its scale is rounded. */
  covey_apply_lora_gradients gradients;
} covey_lora_call;

/* `function` is COVEY_LORA_FORWARD or COVEY_LORA_BACKWARD. Only the second reads `gradients`. */
covey_status covey_read_lora(const covey_context *context, int function,
                             const covey_lora_options *options, const covey_lora_problem *problem,
                             const covey_apply_lora_gradients *gradients, covey_lora_call *call);

#endif
