/* Scratch memory in stream order, from the context's allocator or the default pool. */
#ifndef COVEY_CUDA_SCRATCH_H
#define COVEY_CUDA_SCRATCH_H

#include "cuda/context.h"

/* Within covey_enter_relaxed. */
covey_status covey_allocate_scratch(const covey_cuda_context *context, size_t bytes,
                                    CUstream stream, char **scratch);

/* Passes `status` on. */
covey_status covey_release_scratch(const covey_cuda_context *context, char *scratch,
                                   CUstream stream, covey_status status);

#endif
