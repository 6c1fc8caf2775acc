#include "empty_kernel.h"

static __global__ void do_nothing(const void * /* table */) {}

cudaError_t launch_empty_kernel(const void *table, cudaStream_t stream) {
  do_nothing<<<1, 32, 0, stream>>>(table);
  return cudaGetLastError();
}
