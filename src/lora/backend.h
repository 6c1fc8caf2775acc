/* What a back end supplies for LoRA, beside an expert layer's gather, ragged products and scratch.
 */
#ifndef COVEY_LORA_BACKEND_H
#define COVEY_LORA_BACKEND_H

#include "core/backend.h"
#include "lora/choose.h"

/* The CPU refuses a bad index when it routes. A GPU sorts it among the tokens without an adapter.
 * Going forward it reports it in the scatter. Going backward it reports it in the routing, and
 * spoils the offsets. */
typedef struct covey_lora_backend {
  covey_status (*route)(covey_context *context, const covey_lora_work *work, covey_route_use use,
                        covey_stream stream);
  /* Each token's row of out becomes that of base, plus its own among the work's rows. */
  covey_status (*scatter)(covey_context *context, const covey_lora_work *work, covey_route_use use,
                          covey_stream stream);
  /* Only a GPU has these. The second takes any path but the composed one, after the routing. */
  covey_lora_choice (*choose)(const covey_context *context, const covey_lora_work *work);
  covey_status (*run)(covey_context *context, const covey_lora_choice *choice,
                      const covey_lora_work *work, covey_stream stream);
} covey_lora_backend;

#endif
