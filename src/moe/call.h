/* An expert layer's arguments: reading them, and refusing bad ones. */
#ifndef COVEY_MOE_CALL_H
#define COVEY_MOE_CALL_H

#include "moe/step.h"

/* The public functions, as bits. */
enum {
  COVEY_WHOLE_MOE = 1,
  COVEY_UP = 2,
  COVEY_DOWN = 4,
  COVEY_UP_BACKWARD = 8,
  COVEY_DOWN_BACKWARD = 16
};

typedef struct covey_moe_call {
  covey_experts_options options; /* Defaults are resolved. */
  covey_experts_problem problem;
  covey_experts_gradients gradients;
  int64_t projected_width;
} covey_moe_call;

covey_status covey_read_route(const covey_context *context, const covey_route_problem *given,
                              covey_route_problem *route);

/* Only a backward `function` reads `gradients`. */
covey_status covey_read_moe(const covey_context *context, int function,
                            const covey_experts_options *options,
                            const covey_experts_problem *problem,
                            const covey_experts_gradients *gradients, covey_moe_call *call);

#endif
