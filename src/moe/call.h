/* An expert layer's arguments: reading them, and refusing bad ones. */
#ifndef COVEY_MOE_CALL_H
#define COVEY_MOE_CALL_H

#include "moe/operands.h"
#include "moe/step.h"

typedef struct covey_moe_call {
  /* Defaults are resolved. A quantization is null unless the call reads a quantised stack, and
   * a rank is 0 unless it reads that adapter. */
  covey_experts_options options;
  covey_experts_problem problem;
  covey_experts_gradients gradients;
  int64_t projected_width;
} covey_moe_call;

covey_status covey_read_route(const covey_context *context, const covey_route_problem *given,
                              covey_route_problem *route);

/* `function` has the operand table's bits. Only a backward one reads `gradients`. */
covey_status covey_read_moe(const covey_context *context, int function,
                            const covey_experts_options *options,
                            const covey_experts_problem *problem,
                            const covey_experts_gradients *gradients, covey_moe_call *call);

#endif
