/* Attention on the CPU, over a list or a packed batch. */
#ifndef COVEY_CPU_ATTENTION_H
#define COVEY_CPU_ATTENTION_H

#include "attention/call.h"

covey_status covey_cpu_attention(covey_context *context, const covey_attention_call *call,
                                 covey_stream stream);

#endif
