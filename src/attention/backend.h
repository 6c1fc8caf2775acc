/* What a back end supplies for attention. */
#ifndef COVEY_ATTENTION_BACKEND_H
#define COVEY_ATTENTION_BACKEND_H

#include "attention/append.h"
#include "attention/call.h"
#include "core/backend.h"

/* For both passes. A packed or batched call has an output; a list's problems need not. */
typedef struct covey_attention_backend {
  covey_status (*run)(covey_context *context, const covey_attention_call *call,
                      covey_stream stream);
  /* *split_kv starts at 1. */
  covey_status (*explain)(const covey_context *context, const covey_attention_call *call,
                          const char **kernels, int32_t *split_kv);
  covey_status (*append)(covey_context *context, covey_append *append, covey_stream stream);
} covey_attention_backend;

#endif
