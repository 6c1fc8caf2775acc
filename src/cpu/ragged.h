/* The ragged product on the CPU. */
#ifndef COVEY_CPU_RAGGED_H
#define COVEY_CPU_RAGGED_H

#include "gemm/ragged_call.h"

covey_status covey_cpu_gemm_ragged(covey_context *context, const covey_ragged_call *call,
                                   covey_stream stream);

#endif
