/* The ragged product, for the operations that are composed of it. */
#ifndef COVEY_GEMM_RAGGED_H
#define COVEY_GEMM_RAGGED_H

#include "gemm/call.h"

/* covey_gemm_ragged in the middle of another call: it neither takes a fault nor reports one. With
 * null for `scratch`, it allocates what it needs. */
covey_status covey_inner_gemm_ragged(covey_context *context, const covey_gemm_options *options,
                                     const covey_ragged_problem *problem, char *scratch,
                                     covey_offsets_state offsets_are, covey_stream stream);

/* On a GPU, raises *most_bytes to the scratch that the product needs. */
covey_status covey_measure_gemm_ragged(const covey_context *context,
                                       const covey_gemm_options *options,
                                       const covey_ragged_problem *problem, size_t *most_bytes);

#endif
