#include <sched.h>
#include <time.h>

#include "support/check.h"
#include "support/cuda.h"

/* A test's kernels take milliseconds, unless a tool slows them; a deadlocked one never ends. */
enum { HANG_SECONDS = 10 };

static void *cuda_allocate(size_t bytes) {
  void *memory = NULL;
  cudaError_t error = cudaMalloc(&memory, bytes);
  if (error == cudaErrorMemoryAllocation) skip_test("the GPU has too little free memory");
  require_cuda(error, "cudaMalloc");
  return memory;
}

static void cuda_release(void *memory) { require_cuda(cudaFree(memory), "cudaFree"); }

static void cuda_copy(const device *on, void *to, const void *from, size_t bytes) {
  require_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, on->stream), "cudaMemcpyAsync");
  require_cuda(cudaStreamSynchronize(on->stream), "cudaStreamSynchronize");
}

static const char *cuda_wait(const device *on) {
  time_t deadline = time(NULL) + HANG_SECONDS;
  for (;;) {
    cudaError_t error = cudaStreamQuery(on->stream);
    if (error == cudaSuccess) return NULL;
    if (error != cudaErrorNotReady) return cudaGetErrorString(error);
    if (!on->may_be_slow && time(NULL) > deadline) return "a kernel hangs";
    sched_yield();
  }
}

void device_attach_cuda(device *on) {
  static const device_memory memory = {cuda_allocate, cuda_release, cuda_copy, cuda_wait};
  cudaStream_t stream = NULL;
  require_cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking),
               "cudaStreamCreateWithFlags");
  on->stream = stream;
  on->memory = &memory;
}
