#include "calls.h"

#include "empty_kernel.h"

static const covey_gemm_options f16 = {.size = sizeof f16, .dtype = COVEY_F16};

const char *prepare_calls(workload *w) {
  return covey_fault(
      covey_plan_create(w->context, &f16, w->problems, w->count, w->stream, &w->plan));
}

void tidy_after_burst(workload *w) {
  while (w->new_plan_count > 0) covey_plan_destroy(w->new_plans[--w->new_plan_count]);
}

static const char *call_list(workload *w) {
  return covey_fault(covey_gemm(w->context, &f16, w->problems, w->count, w->stream));
}

static const char *create_plan(workload *w) {
  covey_plan **plan = &w->new_plans[w->new_plan_count++];
  return covey_fault(covey_plan_create(w->context, &f16, w->problems, w->count, w->stream, plan));
}

static const char *rebind_plan(workload *w) {
  w->plan_is_moved = !w->plan_is_moved;
  const covey_gemm_problem *problems = w->plan_is_moved ? w->moved_problems : w->problems;
  return covey_fault(covey_plan_rebind(w->plan, problems, w->count, w->stream));
}

static const char *run_plan(workload *w) { return covey_fault(covey_plan_run(w->plan, w->stream)); }

static const char *call_table(workload *w) {
  return covey_fault(
      covey_gemm_table(w->context, &f16, w->table, w->count, NULL, COVEY_INT32, w->stream));
}

static const char *launch(workload *w) {
  return cuda_fault(launch_empty_kernel(w->usual_on_gpu, w->stream));
}

static const char *copy_eight_arrays_and_launch(workload *w) {
  size_t at = 0;
  for (int array = 0; array < USUAL_ARRAYS; array++) {
    const size_t bytes = (size_t)w->count * (array < USUAL_ARRAYS - 1 ? 8 : USUAL_SIZES_BYTES);
    const cudaError_t error =
        cudaMemcpy((char *)w->usual_on_gpu + at, (char *)w->usual_pageable + at, bytes,
                   cudaMemcpyHostToDevice);
    if (error != cudaSuccess) return cuda_fault(error);
    at += bytes;
  }
  return launch(w);
}

static const char *copy_packed_and_launch(workload *w) {
  const cudaError_t error =
      cudaMemcpyAsync(w->usual_on_gpu, w->usual_pinned, (size_t)w->count * USUAL_BYTES,
                      cudaMemcpyHostToDevice, w->stream);
  return error == cudaSuccess ? launch(w) : cuda_fault(error);
}

static covey_status explain_list(const workload *w, const char **kernels) {
  return covey_gemm_explain(w->context, &f16, w->problems, w->count, kernels);
}

static covey_status explain_plan(const workload *w, const char **kernels) {
  return covey_plan_explain(w->plan, kernels, w->count);
}

const timed_call timed_calls[CALL_COUNT] = {
    {"list", call_list, explain_list, .computes = true, .walks_the_list = true},
    {"create", create_plan, .walks_the_list = true},
    {"rebind", rebind_plan, .walks_the_list = true},
    {"run", run_plan, explain_plan, .computes = true},
    {"table-call", call_table, .computes = true},
    {"launch", launch, .walks_the_list = false},
    {"eight-copies", copy_eight_arrays_and_launch, .walks_the_list = true},
    {"packed-copy", copy_packed_and_launch, .walks_the_list = false}};
