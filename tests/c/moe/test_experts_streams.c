/* Routing and expert layers read their choices in stream order, and at each replay of a graph. */
#include "support/cuda.h"
#include "support/moe/examples.h"

enum { EXPERTS = 4, SOURCE_CHOICES = 4096 };

/* One token; a few; a generic product; an sm90 one; and too many choices for one block to sort. */
static const layer_sizes layers[] = {{1, 3, EXPERTS, 32, 16},
                                     {20, 2, EXPERTS, 32, 16},
                                     {50, 2, EXPERTS, 21, 9},
                                     {300, 2, EXPERTS, 192, 128},
                                     {2100, 2, EXPERTS, 16, 8}};

static int64_t first_expert(int64_t choice) { return (void)choice, 0; }
static int64_t scattered(int64_t choice) { return (3 + choice * choice / 2) % (EXPERTS + 1); }
static int64_t last_two(int64_t choice) { return EXPERTS - 1 - choice % 2; }

/* It is a new context's first call, and the context is gone before any replay. */
static cudaGraphExec_t capture_first_call(const experts_call *call) {
  const device *usual = call->memory->device;
  device fresh = *usual;
  fresh.context = device_new_context(usual);
  call->memory->device = &fresh;
  capture_begin(&fresh);
  REQUIRE_OK(experts_launch(call));
  cudaGraphExec_t graph = capture_end(&fresh);
  call->memory->device = usual;
  covey_context_destroy(fresh.context);
  return graph;
}

static void replays(experts_call *call) {
  int64_t (*const rules[])(int64_t) = {scattered, last_two};
  experts_choose(call, first_expert);
  arena_upload(call->memory);
  cudaGraphExec_t graph = capture_first_call(call);
  for (int64_t i = 0; i < COUNT_OF(rules); i++) {
    experts_choose(call, rules[i]);
    arena_upload(call->memory);
    REQUIRE_CUDA(cudaGraphLaunch(graph, call->memory->device->stream));
    experts_collect(call);
    experts_expect_right(call, "a replay with new choices");
  }
  REQUIRE_CUDA(cudaGraphExecDestroy(graph));
}

static void clear_choices(const experts_call *call) {
  REQUIRE_CUDA(cudaMemsetAsync((void *)call->route.choices.index.data, 0,
                               (size_t)choice_count(call) * sizeof(int32_t),
                               call->memory->device->stream));
}

/* The kernel just before the call is a sort whose `offsets` are the call's choices: they climb from
 * 0 to past the last expert. Until it has run, they all name the first expert. */
static void written_just_before(experts_call *call) {
  const device *on = call->memory->device;
  int64_t choices = choice_count(call);
  arena memory = {.device = on};
  experts_call source = experts_example(&memory, CALL_ROUTE, COVEY_F32,
                                        (layer_sizes){SOURCE_CHOICES, 1, choices, 0, 0});
  for (int64_t i = 0; i < SOURCE_CHOICES; i++)
    experts_set_choice(&source, i, i < EXPERTS ? (i + 1) * choices / (EXPERTS + 1) : choices);
  experts_sort(&source);
  arena_upload(&memory);
  source.route.offsets = (int32_t *)call->route.choices.index.data;

  for (int64_t i = 0; i < choices; i++) experts_set_choice(call, i, source.offsets[i]);
  experts_fill(call);
  arena_upload(call->memory);
  /* Loading a kernel may wait for the GPU, so both run once before the gate closes. */
  clear_choices(call);
  REQUIRE_OK(experts_launch(call));
  REQUIRE_OK(experts_launch(&source));
  arena_restore(call->memory);
  clear_choices(call);
  gate *closed = gate_close(on);
  REQUIRE_OK(experts_launch(&source));
  REQUIRE_OK(experts_launch(call));
  CHECK_THAT(gate_open(closed), "%s waited for its stream", function_names[call->function]);
  experts_collect(call);
  experts_expect_right(call, "choices written by the kernel before");
  experts_free(&source);
  arena_free(&memory);
}

static void for_each_layer(arena *memory, covey_dtype dtype, void (*test)(experts_call *)) {
  for (int64_t i = 0; i < COUNT_OF(layers) * FUNCTION_COUNT; i++) {
    experts_call call =
        experts_example(memory, i % FUNCTION_COUNT, dtype, layers[i / FUNCTION_COUNT]);
    test(&call);
    experts_free(&call);
  }
}

int main(int argc, char **argv) {
  device on = gpu_from_arguments(argc, argv);
  arena memory = {.device = &on};
  const covey_dtype dtypes[] = {COVEY_BF16, COVEY_F32};
  for (int64_t d = 0; d < COUNT_OF(dtypes); d++) {
    for_each_layer(&memory, dtypes[d], replays); /* First, to meet kernels that have never run. */
    for_each_layer(&memory, dtypes[d], written_just_before);
  }
  arena_free(&memory);
  device_close(&on);
  return check_summary();
}
