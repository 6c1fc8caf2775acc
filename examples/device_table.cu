/* A batch of padded sequences, each multiplied by a weight of its own. Only the GPU knows the
 * lengths: a kernel finds where each sequence's padding starts, and writes a covey record for each
 * that is not empty. That kernel and covey_gemm_table are captured in one graph, which is replayed
 * on new batches. The host never reads the table or its count. */
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <random>

#include <covey.h>
#include <cuda_bf16.h>

namespace {

constexpr int sequences = 24, most_rows = 200, inputs = 64, outputs = 48;
constexpr int padding_token = 0;
constexpr float untouched = -0.5F; /* No sum of integers. */
constexpr int exit_without_gpu = 77;

struct Batch {
  int tokens[sequences][most_rows];
  alignas(16) nv_bfloat16 x[sequences][most_rows][inputs];
  alignas(16) nv_bfloat16 weight[sequences][inputs][outputs];
  alignas(16) float y[sequences][most_rows][outputs];
};

struct Table {
  covey_gemm_problem records[sequences];
  int32_t count;
};

/* One warp, with a thread for each sequence. The vote packs the records in the sequences' order;
 * an atomic counter would order them differently from run to run. */
__global__ void write_table(Batch *batch, Table *table) {
  static_assert(sequences <= 32);
  const unsigned s = threadIdx.x;
  int rows = 0;
  while (s < sequences && rows < most_rows && batch->tokens[s][rows] != padding_token) rows++;

  const unsigned live = __ballot_sync(~0U, rows > 0);
  if (s == 0) table->count = __popc(live);
  if (rows == 0) return;

  covey_gemm_problem record = {}; /* No C, no bias, and the reserved words zero. */
  record.m = rows;
  record.n = outputs;
  record.k = inputs;
  record.alpha = 1;
  record.a = {batch->x[s], inputs, 1};
  record.b = {batch->weight[s], outputs, 1};
  record.d = {batch->y[s], outputs, 1};
  table->records[__popc(live & ((1U << s) - 1))] = record;
}

void require(bool condition, const char *message, int line) {
  if (condition) return;
  fprintf(stderr, "device_table.cu:%d: %s\n", line, message);
  exit(EXIT_FAILURE);
}

void check(cudaError_t error, int line = __builtin_LINE()) {
  require(error == cudaSuccess, cudaGetErrorString(error), line);
}

void check(covey_status status, int line = __builtin_LINE()) {
  require(status == COVEY_OK, covey_last_error(), line);
}

cudaGraphExec_t capture(covey_context *context, Batch *batch, Table *table, cudaStream_t stream) {
  covey_gemm_options options = {};
  options.size = sizeof options;
  options.dtype = COVEY_BF16;
  options.out_dtype = COVEY_F32;

  cudaGraph_t graph = nullptr;
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  write_table<<<1, 32, 0, stream>>>(batch, table);
  check(cudaGetLastError());
  check(covey_gemm_table(context, &options, table->records, sequences, &table->count, COVEY_INT32,
                         stream));
  check(cudaStreamEndCapture(stream, &graph));

  cudaGraphExec_t executable = nullptr;
  check(cudaGraphInstantiate(&executable, graph));
  check(cudaGraphDestroy(graph));
  return executable;
}

/* Small integers, so that the products are exact. About a fifth of the sequences are empty. */
void draw(Batch &batch, int seed) {
  std::minstd_rand random(seed);
  const auto between = [&](int low, int high) {
    return std::uniform_int_distribution<>(low, high)(random);
  };
  for (int s = 0; s < sequences; s++) {
    const int length = between(-most_rows / 4, most_rows);
    for (int i = 0; i < most_rows; i++) {
      batch.tokens[s][i] = i < length ? between(1, 50000) : padding_token;
      for (nv_bfloat16 &value : batch.x[s][i]) value = static_cast<float>(between(-4, 4));
      std::fill_n(batch.y[s][i], outputs, untouched);
    }
    for (auto &row : batch.weight[s]) {
      for (nv_bfloat16 &value : row) value = static_cast<float>(between(-4, 4));
    }
  }
}

float expected(const Batch &batch, int s, int i, int j) {
  if (batch.tokens[s][i] == padding_token) return untouched;
  float sum = 0;
  for (int l = 0; l < inputs; l++) {
    sum += static_cast<float>(batch.x[s][i][l]) * static_cast<float>(batch.weight[s][l][j]);
  }
  return sum;
}

/* Returns the number of rows that are not padding. */
int verify(const Batch &batch) {
  int rows = 0;
  for (int s = 0; s < sequences; s++) {
    for (int i = 0; i < most_rows; i++) {
      rows += batch.tokens[s][i] != padding_token;
      for (int j = 0; j < outputs; j++) {
        const float got = batch.y[s][i][j], wanted = expected(batch, s, i, j);
        if (got == wanted) continue;
        fprintf(stderr, "device_table: y[%d][%d][%d] is %g, not %g\n", s, i, j, got, wanted);
        exit(EXIT_FAILURE);
      }
    }
  }
  return rows;
}

} /* namespace */

int main() {
  covey_context_options where = {};
  where.size = sizeof where;
  where.backend = COVEY_BACKEND_CUDA;
  covey_context *context = nullptr;
  const covey_status status = covey_context_create(&where, &context);
  if (status == COVEY_NO_DEVICE) {
    printf("This example needs a GPU: %s\n", covey_last_error());
    const char *required = getenv("COVEY_REQUIRE_GPU");
    return required && required[0] == '1' ? EXIT_FAILURE : exit_without_gpu;
  }
  check(status);

  Batch *batch = nullptr;
  Table *table = nullptr;
  cudaStream_t stream = nullptr;
  check(cudaMalloc(&batch, sizeof *batch));
  check(cudaMalloc(&table, sizeof *table));
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  cudaGraphExec_t graph = capture(context, batch, table, stream);

  static Batch on_host;
  for (int replay = 1; replay <= 4; replay++) {
    draw(on_host, replay);
    check(cudaMemcpyAsync(batch, &on_host, sizeof on_host, cudaMemcpyHostToDevice, stream));
    check(cudaGraphLaunch(graph, stream));
    check(cudaMemcpyAsync(on_host.y, batch->y, sizeof on_host.y, cudaMemcpyDeviceToHost, stream));
    check(covey_check_errors(context, stream)); /* Waits, and reports any bad record. */
    printf("replay %d: %d rows exact, and the padding untouched\n", replay, verify(on_host));
  }

  check(cudaGraphExecDestroy(graph));
  check(cudaStreamDestroy(stream));
  check(cudaFree(table));
  check(cudaFree(batch));
  covey_context_destroy(context);
  return EXIT_SUCCESS;
}
