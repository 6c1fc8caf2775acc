#ifndef BENCH_HOST_EMPTY_KERNEL_H
#define BENCH_HOST_EMPTY_KERNEL_H

#include <cuda_runtime_api.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Launches one warp that takes a pointer and does nothing. */
cudaError_t launch_empty_kernel(const void *table, cudaStream_t stream);

#ifdef __cplusplus
}
#endif

#endif
