/* LoRA as routing, gathers and ragged products, composed once for every back end. */
#ifndef COVEY_LORA_COMPOSED_H
#define COVEY_LORA_COMPOSED_H

#include "lora/backend.h"
#include "lora/call.h"

/* Scratch rows start on whole cache lines, and suit TMA. */
static inline int64_t covey_lora_padded(int64_t length) { return covey_ceil_div(length, 64) * 64; }

/* It is never 0, so that an allocator has no reason to return null. */
size_t covey_lora_routing_bytes(const covey_lora_problem *problem);

/* The routing of the problem's index, with its arrays in that many bytes from `scratch`. */
covey_route_problem covey_lora_routing(const covey_lora_problem *problem, char *scratch);

covey_status covey_compose_lora(covey_context *context, const covey_lora_call *call,
                                covey_stream stream);
covey_status covey_compose_lora_backward(covey_context *context, const covey_lora_call *call,
                                         covey_stream stream);

#endif
