#include "cpu/context.h"

#include <stdlib.h>

#include "base/backend.h"
#include "base/error.h"
#include "cpu/tile.h"

static const char portable_kernel[] = "cpu_portable";

static covey_status gemm(covey_context *context, const covey_gemm_call *call, covey_stream stream) {
  (void)context;
  (void)stream;
  covey_cpu_scratch *scratch = malloc(sizeof *scratch);
  if (!scratch) {
    return COVEY_FAIL(COVEY_OUT_OF_MEMORY, "no memory for %zu bytes of scratch", sizeof *scratch);
  }
  for (int64_t index = 0; index < call->count; ++index) {
    const covey_gemm_problem *problem = &call->problems[index];
    if (!covey_has_output(problem)) continue;
    for (int64_t row = 0; row < problem->m; row += COVEY_CPU_TILE) {
      for (int64_t col = 0; col < problem->n; col += COVEY_CPU_TILE) {
        covey_cpu_tile_product(call, problem, row, col, scratch);
      }
    }
  }
  free(scratch);
  return COVEY_OK;
}

static covey_status explain(const covey_context *context, const covey_gemm_call *call,
                            const char **kernels) {
  (void)context;
  for (int64_t index = 0; index < call->count; ++index) {
    if (covey_has_output(&call->problems[index])) kernels[index] = portable_kernel;
  }
  return COVEY_OK;
}

static const char *kernel_name(const covey_context *context, covey_dtype dtype, int32_t index) {
  (void)context;
  (void)dtype;
  return index == 0 ? portable_kernel : NULL;
}

static void destroy(covey_context *context) { free(context); }

covey_status covey_cpu_context_create(covey_context **context) {
  static const covey_backend_functions functions = {gemm, explain, kernel_name, destroy};
  *context = malloc(sizeof **context);
  if (!*context) return COVEY_FAIL(COVEY_OUT_OF_MEMORY, "no memory for a context");
  **context = (covey_context){.backend = &functions, .description = "CPU, portable, one thread"};
  return COVEY_OK;
}
