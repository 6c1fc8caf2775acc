/* Measures how long covey's calls, and the usual ways to pass a table, keep a C caller waiting.
 *
 *   echo "two 2  8 8 8  16 32 64" | covey_bench_host BURSTS
 *
 * Each line of the output is "LIST CALL FACT VALUE". The facts are `us` (a burst's time per call),
 * `kernel` (one that the call uses), and `failed` or `wrong` (with the reason). */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "calls.h"

/* The first bursts fill covey's pools. */
enum { WARM_UP_BURSTS = 2, PROBLEMS_PER_BURST = 1 << 15 };

static double now_us(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return 1e6 * (double)now.tv_sec + 1e-3 * (double)now.tv_nsec;
}

static void say(const workload *w, const timed_call *call, const char *fact, const char *value) {
  printf("%s %s %s %s\n", w->name, call->name, fact, value);
}

static int burst_length(const workload *w, const timed_call *call) {
  const int64_t fitting = call->walks_the_list ? PROBLEMS_PER_BURST / w->count : LONGEST_BURST;
  return fitting < 1 ? 1 : fitting < LONGEST_BURST ? (int)fitting : LONGEST_BURST;
}

/* Times a few calls, then waits for the GPU: with a full queue, a call would wait for it too. */
static bool run_burst(workload *w, const timed_call *call, double *us) {
  const int length = burst_length(w, call);
  const char *fault = NULL;
  const double start = now_us();
  for (int i = 0; i < length && !fault; i++) fault = call->make(w);
  *us = (now_us() - start) / length;

  if (!fault) fault = cuda_fault(cudaDeviceSynchronize());
  if (fault) say(w, call, "failed", fault);
  tidy_after_burst(w);
  return !fault;
}

static void name_kernels(const workload *w, const timed_call *call) {
  const char **kernels = zeroed((size_t)w->count, sizeof *kernels);
  exit_on(covey_fault(call->explain(w, kernels)), "naming the kernels");
  const char *name;
  for (int32_t index = 0; (name = covey_kernel_name(w->context, COVEY_F16, index)); index++) {
    int64_t user = 0;
    while (user < w->count && strcmp(kernels[user], name) != 0) user++;
    if (user < w->count) say(w, call, "kernel", name);
  }
  free(kernels);
}

static bool works(workload *w, const timed_call *call) {
  double us;
  if (call->computes) workload_poison_outputs(w);
  if (!run_burst(w, call, &us)) return false;
  if (call->computes && !workload_outputs_are_zero(w)) {
    say(w, call, "wrong", "a product of zeros is not zero throughout");
    return false;
  }
  if (call->explain) name_kernels(w, call);
  return true;
}

static void measure(workload *w, long bursts) {
  const char *fault = prepare_calls(w);
  if (fault) fprintf(stderr, "%s: making a plan: %s\n", w->name, fault);
  bool healthy[CALL_COUNT];
  for (int c = 0; c < CALL_COUNT; c++) healthy[c] = works(w, &timed_calls[c]);

  for (long burst = -WARM_UP_BURSTS; burst < bursts; burst++) {
    for (int c = 0; c < CALL_COUNT; c++) {
      double us = 0;
      healthy[c] = healthy[c] && run_burst(w, &timed_calls[c], &us);
      if (healthy[c] && burst >= 0) printf("%s %s us %.3f\n", w->name, timed_calls[c].name, us);
    }
  }
}

int main(int argc, char **argv) {
  const long bursts = argc == 2 ? strtol(argv[1], NULL, 10) : 0;
  if (bursts < 1) exit_on("covey_bench_host BURSTS <LISTS", "usage");

  const covey_context_options where = {.size = sizeof where, .backend = COVEY_BACKEND_CUDA};
  covey_context *context;
  cudaStream_t stream;
  exit_on(covey_fault(covey_context_create(&where, &context)), "making a context");
  exit_on(cuda_fault(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking)), "making a stream");

  workload w;
  while (workload_read(&w, context, stream)) {
    measure(&w, bursts);
    fflush(stdout);
    workload_free(&w);
  }
  covey_context_destroy(context);
  return EXIT_SUCCESS;
}
