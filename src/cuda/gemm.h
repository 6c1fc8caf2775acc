/* The list call on a GPU. */
#ifndef COVEY_CUDA_GEMM_H
#define COVEY_CUDA_GEMM_H

#include "cuda/context.h"

/* The GPU's context must be current. */
covey_status covey_cuda_gemm(const covey_cuda_context *context, const covey_gemm_call *call,
                             CUstream stream);

covey_status covey_cuda_explain(const covey_context *context, const covey_gemm_call *call,
                                const char **kernels);

const char *covey_cuda_kernel_name(const covey_context *context, covey_dtype dtype, int32_t index);

#endif
