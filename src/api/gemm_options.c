#include "api/gemm_options.h"

#include <inttypes.h>
#include <string.h>

#include "api/options.h"
#include "base/backend.h"
#include "base/dtype.h"
#include "base/error.h"

enum { FIRST_GEMM_OPTIONS_SIZE = 32 };

static covey_status check_known(const char *field, covey_dtype dtype) {
  if (covey_dtype_is_known(dtype)) return COVEY_OK;
  return COVEY_FAIL(COVEY_INVALID_ARGUMENT,
                    "options.%s is %d; it must be COVEY_F16, COVEY_BF16, COVEY_F32 or COVEY_F64",
                    field, (int)dtype);
}

static covey_status check_dtypes(const covey_gemm_call *call) {
  COVEY_TRY(check_known("dtype", call->dtypes.in));
  COVEY_TRY(check_known("out_dtype", call->dtypes.out));
  COVEY_TRY(check_known("bias_dtype", call->dtypes.bias));
  const bool widens = covey_dtype_size(call->dtypes.in) == 2 && call->dtypes.out == COVEY_F32;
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

/* A plan outlives the caller's string, so the call gets the context's own. */
static covey_status find_kernel(const covey_context *context, const char *wanted,
                                covey_gemm_call *call) {
  call->kernel = NULL;
  if (!wanted) return COVEY_OK;
  for (int32_t at = 0; (call->kernel = covey_kernel_name(context, call->dtypes.in, at)); ++at) {
    if (strcmp(call->kernel, wanted) == 0) return COVEY_OK;
  }
  return COVEY_FAIL(COVEY_INVALID_ARGUMENT,
                    "there is no kernel \"%.64s\" for %s on this device (%s)", wanted,
                    covey_dtype_name(call->dtypes.in), context->description);
}

covey_status covey_read_gemm_options(const covey_context *context, const covey_gemm_options *given,
                                     covey_gemm_call *call) {
  if (!context) return COVEY_FAIL(COVEY_INVALID_ARGUMENT, "context is null");
  covey_gemm_options options;
  COVEY_TRY(covey_read_sized(given, &options, sizeof options, FIRST_GEMM_OPTIONS_SIZE, "options",
                             "covey_gemm_options"));
  if (options.allow_tf32 != 0 && options.allow_tf32 != 1) {
    return COVEY_FAIL(COVEY_INVALID_ARGUMENT, "options.allow_tf32 is %d; it must be 0 or 1",
                      options.allow_tf32);
  }
  call->allow_tf32 = options.allow_tf32;
  call->dtypes.in = options.dtype;
  call->dtypes.out = options.out_dtype ? options.out_dtype : call->dtypes.in;
  call->dtypes.bias = options.bias_dtype ? options.bias_dtype : call->dtypes.out;
  COVEY_TRY(check_dtypes(call));
  return find_kernel(context, options.kernel, call);
}

covey_status covey_set_problems(covey_gemm_call *call, const covey_gemm_problem *problems,
                                const char *problems_name, int64_t count, const char *count_name) {
  if (count < 0)
    return COVEY_FAIL(COVEY_INVALID_ARGUMENT, "%s is negative: %" PRId64, count_name, count);
  if (count > 0 && !problems) {
    return COVEY_FAIL(COVEY_INVALID_ARGUMENT, "%s is null but %s is %" PRId64, problems_name,
                      count_name, count);
  }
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
