#include "workload.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CUDA_OR_EXIT(call) exit_on(cuda_fault(call), #call)

enum { ELEMENT_BYTES = 2, MOVE_BYTES = 256 };

void exit_on(const char *fault, const char *doing) {
  if (!fault) return;
  fprintf(stderr, "%s: %s\n", doing, fault);
  exit(EXIT_FAILURE);
}

const char *cuda_fault(cudaError_t error) {
  return error == cudaSuccess ? NULL : cudaGetErrorString(error);
}

const char *covey_fault(covey_status status) {
  return status == COVEY_OK ? NULL : covey_last_error();
}

void *zeroed(size_t count, size_t size) {
  /* NOLINTNEXTLINE(clang-analyzer-optin.taint.TaintedAlloc): read_positive bounds the count. */
  void *memory = calloc(count, size);
  if (!memory) exit_on("out of memory", "calloc");
  return memory;
}

static int64_t read_positive(void) {
  char word[16];
  const int64_t value = scanf("%15s", word) == 1 ? strtoll(word, NULL, 10) : 0;
  if (value >= 1 && value <= COVEY_MAX_RESIDENT_PROBLEMS) return value;
  fputs("reading a list: expected a number from 1 to 2^22\n", stderr);
  exit(EXIT_FAILURE);
}

/* Row-major matrices, end to end: the inputs in one block and the outputs in another. */
static void place_matrices(const workload *w, covey_gemm_problem *problems, const char *input) {
  char *output = w->outputs;
  for (covey_gemm_problem *p = problems; p < problems + w->count; p++) {
    p->a = (covey_input){input, p->k, 1};
    input += p->m * p->k * ELEMENT_BYTES;
    p->b = (covey_input){input, p->n, 1};
    input += p->k * p->n * ELEMENT_BYTES;
    p->d = (covey_output){output, p->n, 1};
    output += p->m * p->n * ELEMENT_BYTES;
  }
}

bool workload_read(workload *w, covey_context *context, cudaStream_t stream) {
  *w = (workload){.context = context, .stream = stream};
  if (scanf("%63s", w->name) != 1) return false;
  w->count = read_positive();
  const size_t count = (size_t)w->count, table_bytes = count * sizeof(covey_gemm_problem);

  w->problems = zeroed(count, sizeof *w->problems);
  size_t input_bytes = MOVE_BYTES;
  for (covey_gemm_problem *p = w->problems; p < w->problems + count; p++) {
    p->m = read_positive();
    p->n = read_positive();
    p->k = read_positive();
    p->alpha = 1;
    input_bytes += (size_t)((p->m + p->n) * p->k) * ELEMENT_BYTES;
    w->output_bytes += (size_t)(p->m * p->n) * ELEMENT_BYTES;
  }
  w->moved_problems = memcpy(zeroed(count, sizeof *w->problems), w->problems, table_bytes);

  CUDA_OR_EXIT(cudaMalloc(&w->inputs, input_bytes));
  CUDA_OR_EXIT(cudaMalloc(&w->outputs, w->output_bytes));
  CUDA_OR_EXIT(cudaMalloc(&w->table, table_bytes));
  place_matrices(w, w->problems, w->inputs);
  place_matrices(w, w->moved_problems, (char *)w->inputs + MOVE_BYTES);
  CUDA_OR_EXIT(cudaMemset(w->inputs, 0, input_bytes));
  CUDA_OR_EXIT(cudaMemcpy(w->table, w->problems, table_bytes, cudaMemcpyHostToDevice));

  w->usual_pageable = memset(zeroed(count, USUAL_BYTES), 1, count * USUAL_BYTES); /* Real pages. */
  CUDA_OR_EXIT(cudaMallocHost(&w->usual_pinned, count * USUAL_BYTES));
  CUDA_OR_EXIT(cudaMalloc(&w->usual_on_gpu, count * USUAL_BYTES));
  CUDA_OR_EXIT(cudaDeviceSynchronize());
  return true;
}

void workload_free(workload *w) {
  covey_plan_destroy(w->plan);
  CUDA_OR_EXIT(cudaFree(w->inputs));
  CUDA_OR_EXIT(cudaFree(w->outputs));
  CUDA_OR_EXIT(cudaFree(w->table));
  CUDA_OR_EXIT(cudaFree(w->usual_on_gpu));
  CUDA_OR_EXIT(cudaFreeHost(w->usual_pinned));
  free(w->usual_pageable);
  free(w->problems);
  free(w->moved_problems);
}

void workload_poison_outputs(const workload *w) {
  CUDA_OR_EXIT(cudaMemsetAsync(w->outputs, 0xFF, w->output_bytes, w->stream));
}

bool workload_outputs_are_zero(const workload *w) {
  static char part[1 << 22], zeros[sizeof part];
  for (size_t at = 0; at < w->output_bytes; at += sizeof part) {
    const size_t bytes = w->output_bytes - at < sizeof part ? w->output_bytes - at : sizeof part;
    CUDA_OR_EXIT(cudaMemcpy(part, (char *)w->outputs + at, bytes, cudaMemcpyDeviceToHost));
    if (memcmp(part, zeros, bytes) != 0) return false;
  }
  return true;
}
