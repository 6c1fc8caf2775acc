/* Ragged products in stream order, in graphs and back to back. Where there are many rounds, the
 * device adds up their results, so that nothing waits between them and none goes unseen. */
#include <stdlib.h>

#include "support/check.h"
#include "support/cuda.h"
#include "support/ragged/layer.h"

enum { ROUNDS = 1000, TOKENS = 64, WIDTH = 16, EXPERTS = 3, DELAY_STEPS = 2048 };

static void queue(const device *on, covey_dtype dtype, covey_dtype out_dtype,
                  covey_gemm_problem problem) {
  covey_gemm_options options = {
      .size = sizeof options, .dtype = dtype, .out_dtype = out_dtype, .bias_dtype = dtype};
  REQUIRE_OK(covey_gemm(on->context, &options, &problem, 1, on->stream));
}

static void upload(const ragged_call *call) {
  gemm_list_fill(&call->pieces);
  arena_upload(call->pieces.memory);
}

/* The f32 sum of the values that a packed bf16 matrix has had. */
typedef struct running_sum {
  const device *on;
  const void *addend;
  int64_t rows, cols;
  float *on_device, *on_host;
} running_sum;

static running_sum sum_begin(const device *on, const void *addend, int64_t rows, int64_t cols) {
  size_t count = (size_t)(rows * cols);
  float *zeros = must_allocate(count, sizeof *zeros);
  return (running_sum){on,   addend, rows, cols, device_copy_of(on, zeros, count * sizeof *zeros),
                       zeros};
}

static void sum_add(const running_sum *sum) {
  queue(sum->on, COVEY_BF16, COVEY_F32,
        (covey_gemm_problem){.m = sum->rows,
                             .n = sum->cols,
                             .c = {sum->on_device, sum->cols, 1},
                             .bias = {sum->addend, sum->cols, 1},
                             .d = {sum->on_device, sum->cols, 1},
                             .beta = 1});
}

/* Each of `count` equal bands of rows must hold its value. */
static void sum_end(running_sum *sum, const double *values, int64_t count) {
  const device *on = sum->on;
  int64_t elements = sum->rows * sum->cols;
  device_finish(on);
  on->memory->copy(on, sum->on_host, sum->on_device, (size_t)elements * sizeof(float));
  for (int64_t i = 0; i < elements; i++) {
    double got = (double)sum->on_host[i], expected = values[i / (elements / count)];
    if (!CHECK_THAT(got == expected, "row %d, column %d adds up to %.9g, not %.9g",
                    (int)(i / sum->cols), (int)(i % sum->cols), got, expected))
      break;
  }
  CHECK_THAT(covey_check_errors(on->context, on->stream) == COVEY_OK, "%s", covey_last_error());
  on->memory->release(sum->on_device);
  free(sum->on_host);
}

/* A lane's rounds take these in turn. X is full of the turn's number, from 1. */
static const int64_t routings[2][2][EXPERTS] = {{{5, 30, 64}, {0, 41, 50}},
                                                {{64, 64, 64}, {17, 18, 63}}};

typedef struct lane {
  device on;
  arena memory;
  ragged_call call;
  running_sum sum;
  struct sources {
    int64_t ends[2][EXPERTS];
    double zero;
    uint16_t x[2];
  } *sources; /* On the device. */
} lane;

static void lane_open(lane *l, const device *on, int index, const char *kernel) {
  l->on = with_new_stream(*on);
  l->memory = (arena){.device = &l->on};
  l->call = layer_of_ones((setting){&l->memory, COVEY_BF16, kernel}, COVEY_CUT_M, TOKENS, WIDTH,
                          WIDTH, NULL, EXPERTS);
  l->call.offset_type = COVEY_INT64;
  layer_place(&l->call, 0);
  layer_number_groups(&l->call);
  upload(&l->call);
  struct sources sources = {0};
  memcpy(sources.ends, routings[index], sizeof sources.ends);
  for (int turn = 0; turn < 2; turn++) element_store(COVEY_BF16, &sources.x[turn], turn + 1);
  l->sources = device_copy_of(&l->on, &sources, sizeof sources);
  l->sum = sum_begin(&l->on, l->call.problem.whole.d.data, TOKENS, WIDTH);
}

/* The offsets come from the kernel just before, which a launch may overlap; a copy it could not.
 * That kernel is slow, since it first sums many zeros. It moves the offsets as subnormal f64. */
static void lane_round(const lane *l, int turn) {
  const covey_ragged_problem *p = &l->call.problem;
  const covey_input zeros = {&l->sources->zero, 0, 0};
  queue(&l->on, COVEY_BF16, COVEY_BF16,
        (covey_gemm_problem){.m = TOKENS,
                             .n = WIDTH,
                             .bias = {&l->sources->x[turn], 0, 0},
                             .d = {(void *)p->whole.a.data, WIDTH, 1}});
  queue(&l->on, COVEY_F64, COVEY_F64,
        (covey_gemm_problem){1, EXPERTS, DELAY_STEPS, zeros, zeros,
                             .bias = {l->sources->ends[turn], 0, 1},
                             .d = {(void *)p->offsets, EXPERTS, 1}, .alpha = 1});
  REQUIRE_OK(ragged_launch(&l->call));
  sum_add(&l->sum);
}

static void lane_close(lane *l, int index) {
  double expected[TOKENS] = {0};
  for (int turn = 0; turn < 2; turn++)
    for (int g = 0, row = 0; g < EXPERTS; g++)
      for (; row < routings[index][turn][g]; row++)
        expected[row] += 0.5 * ROUNDS * WIDTH * (turn + 1) * (g + 1);
  sum_end(&l->sum, expected, TOKENS);
  l->on.memory->release(l->sources);
  ragged_free(&l->call);
  arena_free(&l->memory);
}

static void each_stream_sees_its_own_offsets(const device *on, const char *kernel) {
  lane lanes[2];
  for (int i = 0; i < 2; i++) lane_open(&lanes[i], on, i, kernel);
  for (int round = 0; round < ROUNDS; round++)
    for (int i = 0; i < 2; i++) lane_round(&lanes[i], round % 2);
  for (int i = 0; i < 2; i++) lane_close(&lanes[i], i);
}

static ragged_call routed(setting in, const int64_t *ends, int64_t groups) {
  ragged_call call = layer_of_ones(in, COVEY_CUT_M, 512, WIDTH, WIDTH, ends, groups);
  layer_place(&call, 0);
  layer_number_groups(&call);
  upload(&call);
  return call;
}

/* The captured call is its context's first, and the graph outlives that context. */
static void replays_follow_new_offsets(const device *shared, covey_dtype dtype,
                                       const char *kernel) {
  device on = *shared;
  on.context = device_new_context(shared);
  arena memory = {.device = &on}, elsewhere = {.device = &on};
  ragged_call call = routed((setting){&memory, dtype, kernel}, ENDS(128, 256, 512));
  capture_begin(&on);
  REQUIRE_OK(ragged_launch(&call));
  cudaGraphExec_t graph = capture_end(&on);
  REQUIRE_CUDA(cudaGraphLaunch(graph, on.stream));
  CHECK(layer_holds(&call, VALUES(16, 32, 48)));

  ragged_call other = routed((setting){&elsewhere, dtype, kernel}, ENDS(7, 100, 100, 300));
  for (int round = 0; round < ROUNDS; round++) REQUIRE_OK(ragged_launch(&other));
  CHECK(layer_holds(&other, VALUES(16, 32, 48, 64, 0)));
  device_close(&on);

  /* The arena gives the same sizes the same addresses. */
  ragged_call rerouted = routed((setting){&memory, dtype, kernel}, ENDS(0, 511, 512));
  CHECK(rerouted.problem.offsets == call.problem.offsets);
  REQUIRE_CUDA(cudaGraphLaunch(graph, on.stream));
  CHECK(layer_holds(&rerouted, VALUES(16, 32, 48)));
  CHECK(gemm_list_verify(&rerouted.pieces));
  REQUIRE_CUDA(cudaGraphExecDestroy(graph));
  ragged_free(&call);
  ragged_free(&other);
  ragged_free(&rerouted);
  arena_free(&memory);
  arena_free(&elsewhere);
}

/* A tensor map that changed under a load would mix up groups, but only now and then. */
static void gradients_never_mix(const device *on, bool a_is_transposed) {
  enum { M = 768, N = 2048 };
  arena memory = {.device = on};
  ragged_call call = layer_of_ones((setting){&memory, COVEY_BF16, NULL}, COVEY_CUT_K, M, N, 1664,
                                   ENDS(128, 256, 512, 768, 896, 1152, 1408, 1664));
  if (a_is_transposed) {
    call.whole.a.row_stride = 1;
    call.whole.a.col_stride = M;
  }
  layer_place(&call, 0);
  layer_number_groups(&call);
  upload(&call);
  running_sum sum = sum_begin(on, call.problem.whole.d.data, call.groups * M, N);
  for (int round = 0; round < ROUNDS; round++) {
    REQUIRE_OK(ragged_launch(&call));
    sum_add(&sum);
  }
  double values[] = {128, 256, 768, 1024, 640, 1536, 1792, 2048};
  CHECK(layer_holds(&call, values, COUNT_OF(values)));
  for (int g = 0; g < COUNT_OF(values); g++) values[g] *= ROUNDS;
  sum_end(&sum, values, COUNT_OF(values));
  ragged_free(&call);
  arena_free(&memory);
}

int main(int argc, char **argv) {
  device on = gpu_from_arguments(argc, argv);
  const char *kernels[] = {covey_kernel_name(on.context, COVEY_BF16, 0), "general_64x64"};
  for (int i = 0; i < 2; i++) {
    each_stream_sees_its_own_offsets(&on, kernels[i]);
    replays_follow_new_offsets(&on, COVEY_BF16, kernels[i]);
    gradients_never_mix(&on, i);
  }
  replays_follow_new_offsets(&on, COVEY_F16, NULL);
  replays_follow_new_offsets(&on, COVEY_F32, NULL);
  device_close(&on);
  return check_summary();
}
