/* The ragged product, for the operations that are composed of it. */
#ifndef COVEY_API_RAGGED_H
#define COVEY_API_RAGGED_H

#include "covey.h"

/* covey_gemm_ragged in the middle of another call: it neither takes a fault nor reports one. */
covey_status covey_inner_gemm_ragged(covey_context *context, const covey_gemm_options *options,
                                     const covey_ragged_problem *problem, covey_stream stream);

#endif
