#include "support/cuda.h"

#include <time.h>
#include <unistd.h>

#include "support/check.h"

enum { GATE_SECONDS = 5 };

void require_cuda(cudaError_t error, const char *call) {
  if (error != cudaSuccess) give_up("%s: %s", call, cudaGetErrorString(error));
}

device gpu_from_arguments(int argc, char **argv) {
  device on = device_from_arguments(argc, argv);
  if (on.backend != COVEY_BACKEND_CUDA) give_up("this test needs --backend cuda");
  return on;
}

device with_new_stream(device on) {
  device_attach_cuda(&on);
  return on;
}

void capture_begin(const device *on) {
  REQUIRE_CUDA(cudaStreamBeginCapture(on->stream, cudaStreamCaptureModeGlobal));
}

cudaGraphExec_t capture_end(const device *on) {
  cudaGraph_t graph = NULL;
  cudaGraphExec_t executable = NULL;
  REQUIRE_CUDA(cudaStreamEndCapture(on->stream, &graph));
  REQUIRE_CUDA(cudaGraphInstantiate(&executable, graph, 0));
  REQUIRE_CUDA(cudaGraphDestroy(graph));
  return executable;
}

static void wait_at_gate(void *argument) {
  gate *closed = argument;
  for (time_t deadline = time(NULL) + GATE_SECONDS; !closed->opened && time(NULL) <= deadline;)
    usleep(100);
  closed->passed = true;
}

gate *gate_close(const device *on) {
  gate *closed = must_allocate(1, sizeof *closed);
  REQUIRE_CUDA(cudaLaunchHostFunc(on->stream, wait_at_gate, closed));
  return closed;
}

bool gate_open(gate *closed) {
  usleep(20000); /* Work that wrongly ignores the gate gets time to run, and so to show. */
  bool held = !closed->passed;
  closed->opened = true;
  return held;
}
