/* Attention on the CPU, over a list or a packed batch. */
#ifndef COVEY_CPU_ATTENTION_H
#define COVEY_CPU_ATTENTION_H

#include "base/attention_call.h"

static inline bool covey_cpu_attention_runs(const covey_attention_call *call,
                                            const covey_attention_problem *p) {
  if (!call->gradients) return covey_attention_has_output(p);
  return covey_has_query_gradient(p) || covey_has_key_gradients(p);
}

covey_status covey_cpu_attention(covey_context *context, const covey_attention_call *call,
                                 covey_stream stream);

#endif
