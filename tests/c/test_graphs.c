/* Calls captured in a CUDA graph. A copy, an allocation or a wait would break the capture or show
 * as a node that is no kernel. */
#include <cuda_runtime_api.h>
#include <stdlib.h>

#include "gemm/draw.h"
#include "gemm/verify.h"
#include "support/check.h"

#define REQUIRE_CUDA(call) require_cuda(call, #call)

static void require_cuda(cudaError_t error, const char *call) {
  if (error != cudaSuccess) give_up("%s: %s", call, cudaGetErrorString(error));
}

static void expect_only_kernels(cudaGraph_t graph, size_t most) {
  cudaGraphNode_t nodes[64];
  size_t count = COUNT_OF(nodes);
  REQUIRE_CUDA(cudaGraphGetNodes(graph, nodes, &count));
  CHECK_THAT(count >= 1 && count <= most, "the graph has %zu nodes", count);
  for (size_t i = 0; i < count; i++) {
    enum cudaGraphNodeType type = cudaGraphNodeTypeEmpty;
    REQUIRE_CUDA(cudaGraphNodeGetType(nodes[i], &type));
    CHECK(type == cudaGraphNodeTypeKernel);
  }
}

/* The context is made during the capture. It and the records are gone before the replays. */
static void replays(arena *memory, const list_shape *shape, size_t most_launches) {
  rng r = {(uint64_t)shape->most_count};
  gemm_list list = gemm_list_draw(memory, &r, shape, COVEY_BF16, NULL);
  gemm_list_fill(&list);
  cudaStream_t stream = memory->device->stream;
  covey_context_options where = {.size = sizeof where, .backend = COVEY_BACKEND_CUDA};
  covey_context *context = NULL;
  cudaGraph_t graph = NULL;
  REQUIRE_CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  if (covey_context_create(&where, &context) != COVEY_OK ||
      covey_gemm(context, &list.options, list.problems, list.count, stream) != COVEY_OK)
    give_up("during a capture: %s", covey_last_error());
  REQUIRE_CUDA(cudaStreamEndCapture(stream, &graph));
  covey_context_destroy(context);
  memset(list.problems, 0xff, (size_t)list.count * sizeof *list.problems);

  expect_only_kernels(graph, most_launches);
  cudaGraphExec_t executable = NULL;
  REQUIRE_CUDA(cudaGraphInstantiate(&executable, graph, 0));
  for (int replay = 0; replay < 2; replay++) {
    arena_upload(memory);
    REQUIRE_CUDA(cudaGraphLaunch(executable, stream));
    device_finish(memory->device);
    arena_download(memory, memory->after);
    CHECK_THAT(gemm_list_verify(&list), "the above, in replay %d of %s", replay, shape->name);
  }
  REQUIRE_CUDA(cudaGraphExecDestroy(executable));
  REQUIRE_CUDA(cudaGraphDestroy(graph));
  gemm_list_free(&list);
}

int main(int argc, char **argv) {
  device on = device_from_arguments(argc, argv);
  if (on.backend != COVEY_BACKEND_CUDA) give_up("graphs need --backend cuda");
  device_close(&on); /* Its stream and memory stay, and no context outlives a capture. */
  arena memory = {.device = &on};
  replays(&memory, &(list_shape){"a mixed list", 40, 64, 150, 200, 4, 700, 600, 560}, 2);
  replays(&memory, &(list_shape){"a long list", 1500, 2000, 30, 40, 4, 700, 600, 560}, 63);
  arena_free(&memory);
  return check_summary();
}
