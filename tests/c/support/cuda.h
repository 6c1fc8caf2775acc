/* Streams and graphs, for tests that run only on a GPU. */
#ifndef TESTS_CUDA_H
#define TESTS_CUDA_H

#include <cuda_runtime_api.h>
#include <stdatomic.h>
#include <stdbool.h>

#include "support/device.h"

#define REQUIRE_CUDA(call) require_cuda(call, #call)
void require_cuda(cudaError_t error, const char *call);

/* Like device_from_arguments, but refuses the CPU. */
device gpu_from_arguments(int argc, char **argv);

/* The same context, with a new non-blocking stream. */
device with_new_stream(device on);

/* In the strictest mode, where an unsafe call on any thread spoils it. */
void capture_begin(const device *on);

/* The graph itself is destroyed: the executable must hold all that it needs. */
cudaGraphExec_t capture_end(const device *on);

/* Holds a stream up until it is opened, or gives way after some seconds. */
typedef struct gate {
  atomic_bool opened, passed;
} gate;

/* It is never freed, since its stream reads it later. */
gate *gate_close(const device *on);

/* False if it had given way, so that something since gate_close waited for the stream. */
bool gate_open(gate *closed);

#endif
