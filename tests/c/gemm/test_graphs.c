/* Lists, plans and tables captured in CUDA graphs. An allocation or a wait that CUDA forbids would
 * break the capture. */
#include <stdio.h>
#include <stdlib.h>

#include "support/check.h"
#include "support/cuda.h"
#include "support/gemm/chain.h"
#include "support/gemm/draw.h"

enum { RIVALS = 8 };

static const list_shape mixed = {"a mixed list", 40, 64, 150, 200, 4, 700, 600, 560};
static const list_shape lengthy = {"a long list", 1500, 2000, 30, 40, 4, 700, 600, 560};

static gemm_list draw(arena *memory, const list_shape *shape, const char *title) {
  printf("%s: %s\n", title, shape->name);
  rng r = {(uint64_t)shape->most_count};
  gemm_list list = gemm_list_draw(memory, &r, shape, COVEY_BF16, NULL);
  gemm_list_fill(&list);
  return list;
}

/* Of the capture so far. */
static void expect_nodes(const device *on, size_t most_kernels, size_t others) {
  enum cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  cudaGraph_t graph = NULL;
  REQUIRE_CUDA(cudaStreamGetCaptureInfo(on->stream, &status, NULL, &graph, NULL, NULL, NULL));
  if (status != cudaStreamCaptureStatusActive) give_up("the capture is broken");
  cudaGraphNode_t nodes[64];
  size_t count = COUNT_OF(nodes), kernels = 0;
  REQUIRE_CUDA(cudaGraphGetNodes(graph, nodes, &count));
  for (size_t i = 0; i < count; i++) {
    enum cudaGraphNodeType type = cudaGraphNodeTypeEmpty;
    REQUIRE_CUDA(cudaGraphNodeGetType(nodes[i], &type));
    kernels += type == cudaGraphNodeTypeKernel;
  }
  CHECK_THAT(kernels >= 1 && kernels <= most_kernels && count == kernels + others,
             "the graph has %zu nodes, of which %zu are kernels", count, kernels);
}

static void expect_result(const gemm_list *list, const char *when) {
  device_finish(list->memory->device);
  arena_download(list->memory, list->memory->after);
  CHECK_THAT(gemm_list_verify(list), "the above, in %s", when);
}

static void expect_replay(cudaGraphExec_t graph, const gemm_list *list, const char *when) {
  arena_upload(list->memory);
  REQUIRE_CUDA(cudaGraphLaunch(graph, list->memory->device->stream));
  expect_result(list, when);
}

/* The context is made during the capture. It and the records are gone before the replays. */
static void lists(arena *memory, const list_shape *shape, size_t most_launches) {
  const device *on = memory->device;
  gemm_list list = draw(memory, shape, "a call");
  capture_begin(on);
  covey_context *context = device_new_context(on);
  REQUIRE_OK(covey_gemm(context, &list.options, list.problems, list.count, on->stream));
  expect_nodes(on, most_launches, 0);
  cudaGraphExec_t graph = capture_end(on);
  covey_context_destroy(context);
  memset(list.problems, 0xff, (size_t)list.count * sizeof *list.problems);
  expect_replay(graph, &list, "the first replay");
  expect_replay(graph, &list, "the second replay");
  REQUIRE_CUDA(cudaGraphExecDestroy(graph));
  gemm_list_free(&list);
}

static covey_plan *plan_of(covey_context *context, const gemm_list *list, covey_stream stream) {
  covey_plan *plan = NULL;
  REQUIRE_OK(
      covey_plan_create(context, &list->options, list->problems, list->count, stream, &plan));
  return plan;
}

/* Overwrites whichever blocks of the list's size the pool thinks free. */
static void churn(const gemm_list *list) {
  const device *on = list->memory->device;
  covey_context *context = device_new_context(on);
  covey_plan *rivals[RIVALS];
  for (int i = 0; i < RIVALS; i++) rivals[i] = plan_of(context, list, on->stream);
  device_finish(on);
  for (int i = 0; i < RIVALS; i++) covey_plan_destroy(rivals[i]);
  covey_context_destroy(context);
}

typedef enum birth { IN_THE_CAPTURE, COPY_STILL_QUEUED, COPY_DONE, BIRTHS } birth;

static cudaGraphExec_t capture_plan(const gemm_list *list, birth when, covey_context **context,
                                    covey_plan **plan) {
  const device *on = list->memory->device;
  arena_upload(list->memory);
  if (when == IN_THE_CAPTURE) capture_begin(on);
  *context = device_new_context(on);
  /* Taken beforehand, so that the pool need not call on the driver behind a closed gate. */
  if (when == COPY_STILL_QUEUED) covey_plan_destroy(plan_of(*context, list, on->stream));
  if (when != IN_THE_CAPTURE) device_finish(on);
  gate *closed = when == COPY_STILL_QUEUED ? gate_close(on) : NULL;
  *plan = plan_of(*context, list, on->stream);
  if (when == COPY_DONE) device_finish(on);
  if (when != IN_THE_CAPTURE) capture_begin(on);
  REQUIRE_OK(covey_plan_run(*plan, on->stream));
  if (closed) CHECK_THAT(gate_open(closed), "a call waited for the stream");
  expect_nodes(on, 2, when != COPY_DONE); /* The copy, or the wait for it. */
  return capture_end(on);
}

static void plans(arena *memory, const list_shape *shape, birth when) {
  static const char *const titles[] = {"a plan made in the capture", "a plan made just before",
                                       "a plan that is ready"};
  const device *on = memory->device;
  gemm_list list = draw(memory, shape, titles[when]);
  covey_context *context = NULL;
  covey_plan *plan = NULL;
  cudaGraphExec_t graph = capture_plan(&list, when, &context, &plan);
  expect_replay(graph, &list, "the first replay");
  arena_upload(memory);
  REQUIRE_OK(covey_plan_run(plan, on->stream));
  expect_result(&list, "a run outside the graph");

  for (int64_t i = 0; i < list.count; i++) list.problems[i].alpha *= -2;
  REQUIRE_OK(covey_plan_rebind(plan, list.problems, list.count, on->stream));
  churn(&list);
  expect_replay(graph, &list, "the replay after a rebind");
  covey_plan_destroy(plan);
  covey_context_destroy(context);
  churn(&list);
  expect_replay(graph, &list, "the replay after plan and context are gone");
  REQUIRE_CUDA(cudaGraphExecDestroy(graph));
  gemm_list_free(&list);
}

/* Makes the table hold `count` of the list's problems from `first` on, and leaves the rest. */
static void expect_part(cudaGraphExec_t graph, gemm_list part, covey_gemm_problem *table,
                        int32_t *counter, int32_t first, int32_t count) {
  const device *on = part.memory->device;
  if (count > 0) on->memory->copy(on, table, part.problems + first, (size_t)count * sizeof *table);
  on->memory->copy(on, counter, &count, sizeof count);
  part.products += first;
  part.count = count > 0 ? count : 0;
  char when[64];
  snprintf(when, sizeof when, "the replay of %d problems from %d on", count, first);
  expect_replay(graph, &part, when);
}

static void tables(arena *memory, const list_shape *shape) {
  const device *on = memory->device;
  gemm_list list = draw(memory, shape, "a table");
  int32_t count = (int32_t)list.count;
  covey_gemm_problem *table = on->memory->allocate((size_t)count * sizeof *table);
  int32_t *counter = on->memory->allocate(sizeof *counter);
  capture_begin(on);
  covey_context *context = device_new_context(on);
  REQUIRE_OK(
      covey_gemm_table(context, &list.options, table, count, counter, COVEY_INT32, on->stream));
  CHECK(covey_check_errors(context, on->stream) == COVEY_UNSUPPORTED);
  expect_nodes(on, 3, 2); /* The scratch's allocation and release. */
  cudaGraphExec_t graph = capture_end(on);

  expect_part(graph, list, table, counter, 0, count);
  expect_part(graph, list, table, counter, 0, count / 3);
  expect_part(graph, list, table, counter, count / 2, count / 2);
  expect_part(graph, list, table, counter, 0, 0);
  REQUIRE_OK(covey_check_errors(context, on->stream));
  expect_part(graph, list, table, counter, 0, -1);
  CHECK(covey_check_errors(context, on->stream) == COVEY_INVALID_ARGUMENT);
  covey_context_destroy(context);
  expect_part(graph, list, table, counter, 0, -1); /* It reports to a context that is gone. */
  expect_part(graph, list, table, counter, 1, count - 1);
  REQUIRE_CUDA(cudaGraphExecDestroy(graph));
  on->memory->release(table);
  on->memory->release(counter);
  gemm_list_free(&list);
}

static void dependent_calls(arena *memory) {
  printf("a chain of calls\n");
  const device *on = memory->device;
  chain c = chain_draw(memory, 1);
  capture_begin(on);
  chain_run(&c);
  cudaGraphExec_t graph = capture_end(on);
  for (int replay = 0; replay < 3; replay++) {
    arena_upload(memory);
    REQUIRE_CUDA(cudaGraphLaunch(graph, on->stream));
    CHECK(chain_verify(&c));
  }
  REQUIRE_CUDA(cudaGraphExecDestroy(graph));
  chain_free(&c);
}

int main(int argc, char **argv) {
  device on = gpu_from_arguments(argc, argv);
  device_close(&on); /* Its stream and memory stay. Each case makes its own context. */
  arena memory = {.device = &on};
  lists(&memory, &mixed, 2);
  lists(&memory, &lengthy, 63);
  /* The process's first table and first plan are made in captures. */
  tables(&memory, &mixed);
  tables(&memory, &lengthy);
  for (int when = 0; when < BIRTHS; when++) {
    plans(&memory, &mixed, (birth)when);
    plans(&memory, &lengthy, (birth)when);
  }
  on.context = device_new_context(&on);
  dependent_calls(&memory);
  arena_free(&memory);
  device_close(&on);
  return check_summary();
}
