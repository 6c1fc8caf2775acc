/* A list of f16 products, with everything that the timed calls need. */
#ifndef BENCH_HOST_WORKLOAD_H
#define BENCH_HOST_WORKLOAD_H

#include <stdbool.h>

#include <covey.h>
#include <cuda_runtime_api.h>

/* The usual table is eight arrays: three 32-bit sizes, four pointers and three 64-bit pitches. */
enum { USUAL_ARRAYS = 8, USUAL_SIZES_BYTES = 12, USUAL_BYTES = USUAL_SIZES_BYTES + 7 * 8 };
enum { LONGEST_BURST = 16 };

typedef struct workload {
  char name[64];
  covey_context *context;
  cudaStream_t stream;

  int64_t count;
  covey_gemm_problem *problems, *moved_problems; /* The second has other addresses for A and B. */
  void *inputs, *outputs, *table;                /* On the GPU. The inputs are zeros. */
  size_t output_bytes;
  void *usual_pageable, *usual_pinned, *usual_on_gpu;

  covey_plan *plan, *new_plans[LONGEST_BURST];
  int new_plan_count;
  bool plan_is_moved;
} workload;

/* Reads "name count", then each problem's "m n k", from the standard input. False at its end. */
bool workload_read(workload *w, covey_context *context, cudaStream_t stream);
void workload_free(workload *w);

void workload_poison_outputs(const workload *w);
bool workload_outputs_are_zero(const workload *w); /* The stream must be idle. */

/* Zeroed memory, or the end of the program. */
void *zeroed(size_t count, size_t size);

/* Ends the program if `fault` is not null. */
void exit_on(const char *fault, const char *doing);

/* Null on success, else the message. */
const char *cuda_fault(cudaError_t error);
const char *covey_fault(covey_status status);

#endif
