/* Multiplies 32 pairs of bf16 matrices of different sizes in one call, on the GPU if there is one.
 * Checks every element against a plain loop and prints the time of a call. */
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#ifdef COVEY_HAS_CUDA
#include <cuda_runtime_api.h>
#endif

#include "covey.h"

enum { PROBLEM_COUNT = 32 };

typedef uint16_t bf16; /* The upper half of a float. */

static bool on_gpu;

static void require(bool condition, const char *message) {
  if (condition) return;
  fprintf(stderr, "demo: %s\n", message);
  exit(EXIT_FAILURE);
}

/* covey takes any memory that the device can address. Managed memory saves this demo its copies. */
static void *allocate(int64_t count, size_t size) {
  void *memory = NULL;
#ifdef COVEY_HAS_CUDA
  if (on_gpu) cudaMallocManaged(&memory, (size_t)count * size, cudaMemAttachGlobal);
#endif
  if (!on_gpu) memory = calloc((size_t)count, size);
  require(memory != NULL, "out of memory");
  return memory;
}

static void release(const void *memory) {
#ifdef COVEY_HAS_CUDA
  if (on_gpu) cudaFree((void *)memory);
#endif
  if (!on_gpu) free((void *)memory);
}

static double seconds_once_idle(void) {
#ifdef COVEY_HAS_CUDA
  cudaError_t error = on_gpu ? cudaDeviceSynchronize() : cudaSuccess;
  require(error == cudaSuccess, cudaGetErrorString(error));
#endif
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static int64_t random_below(uint32_t limit) {
  static uint32_t state = 1;
  state = state * 1664525U + 1013904223U;
  return (state >> 16) % limit;
}

/* Small integers, so that the products are exact. */
static const bf16 *random_matrix(int64_t rows, int64_t cols) {
  bf16 *matrix = allocate(rows * cols, sizeof *matrix);
  for (int64_t i = 0; i < rows * cols; i++) {
    float value = (float)(random_below(9) - 4);
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    matrix[i] = (bf16)(bits >> 16);
  }
  return matrix;
}

static float element(covey_input matrix, int64_t i, int64_t j) {
  const bf16 *data = matrix.data;
  uint32_t bits = (uint32_t)data[i * matrix.row_stride + j * matrix.col_stride] << 16;
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

static void check(const covey_gemm_problem *p) {
  const float *d = p->d.data;
  for (int64_t i = 0; i < p->m; i++) {
    for (int64_t j = 0; j < p->n; j++) {
      float sum = 0;
      for (int64_t l = 0; l < p->k; l++) sum += element(p->a, i, l) * element(p->b, l, j);
      require(d[i * p->n + j] == sum, "a result is wrong");
    }
  }
}

int main(void) {
  covey_context *context;
  covey_context_options where = {.size = sizeof where, .backend = COVEY_BACKEND_CUDA};
  covey_status status = covey_context_create(&where, &context);
  on_gpu = status == COVEY_OK;
  if (status == COVEY_NO_DEVICE) {
    printf("No GPU: %s\n", covey_last_error());
    status = covey_context_create(NULL, &context);
  }
  require(status == COVEY_OK, covey_last_error());
  printf("covey %s on %s\n", covey_version(), covey_context_description(context));

  covey_gemm_problem problems[PROBLEM_COUNT];
  double operations = 0;
  for (int i = 0; i < PROBLEM_COUNT; i++) {
    int64_t m = 1 + random_below(256), n = 8 + 8 * random_below(32), k = 8 + 8 * random_below(32);
    problems[i] = (covey_gemm_problem){.m = m, .n = n, .k = k, .alpha = 1};
    problems[i].a = (covey_input){random_matrix(m, k), k, 1};
    problems[i].b = (covey_input){random_matrix(k, n), n, 1};
    problems[i].d = (covey_output){allocate(m * n, sizeof(float)), n, 1};
    operations += 2.0 * (double)(m * n * k);
  }
  covey_gemm_options options = {
      .size = sizeof options, .dtype = COVEY_BF16, .out_dtype = COVEY_F32};

  int calls = on_gpu ? 1000 : 5;
  double start = 0;
  for (int call = -1; call < calls; call++) { /* Call -1 warms up. */
    if (call == 0) start = seconds_once_idle();
    status = covey_gemm(context, &options, problems, PROBLEM_COUNT, NULL);
    require(status == COVEY_OK, covey_last_error());
  }
  double seconds = (seconds_once_idle() - start) / calls;

  for (int i = 0; i < PROBLEM_COUNT; i++) {
    check(&problems[i]);
    release(problems[i].a.data);
    release(problems[i].b.data);
    release(problems[i].d.data);
  }
  printf("%d products of different sizes, all exact: %.1f us a call, %.1f GFLOP/s\n", PROBLEM_COUNT,
         1e6 * seconds, 1e-9 * operations / seconds);
  covey_context_destroy(context);
  return EXIT_SUCCESS;
}
