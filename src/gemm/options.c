#include "gemm/options.h"

#include <inttypes.h>

#include "core/dtype.h"
#include "core/error.h"
#include "core/options.h"

enum { FIRST_GEMM_OPTIONS_SIZE = 32 };

static covey_status check_dtypes(const covey_gemm_call *call) {
  COVEY_TRY(covey_check_dtype("dtype", call->dtypes.in));
  COVEY_TRY(covey_check_dtype("out_dtype", call->dtypes.out));
  COVEY_TRY(covey_check_dtype("bias_dtype", call->dtypes.bias));
  const bool widens = call->dtypes.out == covey_accumulator_dtype(call->dtypes.in);
  if (call->dtypes.out != call->dtypes.in && !widens) {
    return COVEY_FAIL(COVEY_UNSUPPORTED,
                      "out_dtype is %s for %s inputs; it must be theirs, or f32 for 16-bit inputs",
                      covey_dtype_name(call->dtypes.out), covey_dtype_name(call->dtypes.in));
  }
  if (call->dtypes.bias != call->dtypes.in && call->dtypes.bias != call->dtypes.out) {
    return COVEY_FAIL(COVEY_UNSUPPORTED,
                      "bias_dtype is %s; it must be the inputs' (%s) or the output's (%s)",
                      covey_dtype_name(call->dtypes.bias), covey_dtype_name(call->dtypes.in),
                      covey_dtype_name(call->dtypes.out));
  }
  return COVEY_OK;
}

covey_status covey_read_gemm_options(const covey_context *context, const covey_gemm_options *given,
                                     covey_gemm_list *list) {
  if (!context) return COVEY_FAIL(COVEY_INVALID_ARGUMENT, "context is null");
  covey_gemm_options options;
  COVEY_TRY(covey_read_sized(given, &options, sizeof options, FIRST_GEMM_OPTIONS_SIZE, "options",
                             "covey_gemm_options"));
  COVEY_TRY(covey_check_flag("allow_tf32", options.allow_tf32));
  COVEY_TRY(covey_check_flag("fresh_outputs", options.fresh_outputs));
  list->a_quantization = options.a_quantization;
  list->b_quantization = options.b_quantization;
  covey_gemm_call *call = &list->call;
  call->allow_tf32 = options.allow_tf32;
  call->fresh_outputs = options.fresh_outputs;
  call->dtypes.in = options.dtype;
  call->dtypes.out = options.out_dtype ? options.out_dtype : call->dtypes.in;
  call->dtypes.bias = options.bias_dtype ? options.bias_dtype : call->dtypes.out;
  COVEY_TRY(check_dtypes(call));
  return covey_find_kernel(context, covey_kernel_name, call->dtypes.in, options.kernel,
                           &call->kernel);
}

covey_status covey_set_problems(covey_gemm_call *call, const covey_gemm_problem *problems,
                                const char *problems_name, int64_t count, const char *count_name) {
  COVEY_TRY(covey_check_counted(problems_name, problems, count_name, count));
  call->problems = problems;
  call->count = count;
  return COVEY_OK;
}

covey_status covey_check_resident_count(int64_t count, const char *count_name) {
  if (count <= COVEY_MAX_RESIDENT_PROBLEMS) return COVEY_OK;
  return COVEY_FAIL(COVEY_UNSUPPORTED,
                    "%s is %" PRId64 "; a plan or table holds at most %" PRId64 " problems",
                    count_name, count, COVEY_MAX_RESIDENT_PROBLEMS);
}
