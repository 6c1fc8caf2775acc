/* What a back end supplies for an expert layer, beside ragged products and scratch. */
#ifndef COVEY_MOE_BACKEND_H
#define COVEY_MOE_BACKEND_H

#include "core/backend.h"
#include "moe/step.h"

typedef struct covey_moe_backend {
  covey_status (*route)(covey_context *context, const covey_route_problem *route,
                        covey_route_use use, covey_stream stream);
  covey_status (*step)(covey_context *context, const covey_step *step, covey_stream stream);
  /* Only a GPU has these. */
  covey_fusion (*choose_fusion)(const covey_context *context, const covey_fused_moe *moe);
  covey_status (*run_fused)(covey_context *context, covey_fusion fusion, const covey_fused_moe *moe,
                            covey_stream stream);
  bool (*can_gather)(const covey_context *context, const covey_gathering *product);
  covey_status (*run_gathering)(covey_context *context, const covey_gathering *product,
                                covey_stream stream);
} covey_moe_backend;

#endif
