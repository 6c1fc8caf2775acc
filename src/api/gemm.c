/* The list call: settles the options, has the problems checked, and hands over to the back end. */
#include <inttypes.h>
#include <string.h>

#include "api/gemm_check.h"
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
  COVEY_TRY(check_known("dtype", call->dtype));
  COVEY_TRY(check_known("out_dtype", call->out_dtype));
  COVEY_TRY(check_known("bias_dtype", call->bias_dtype));
  const bool widens = covey_dtype_size(call->dtype) == 2 && call->out_dtype == COVEY_F32;
  if (call->out_dtype != call->dtype && !widens) {
    return COVEY_FAIL(COVEY_UNSUPPORTED,
                      "out_dtype is %s for %s inputs; it must be theirs, or f32 for 16-bit inputs",
                      covey_dtype_name(call->out_dtype), covey_dtype_name(call->dtype));
  }
  if (call->bias_dtype != call->dtype && call->bias_dtype != call->out_dtype) {
    return COVEY_FAIL(COVEY_UNSUPPORTED,
                      "bias_dtype is %s; it must be the inputs' (%s) or the output's (%s)",
                      covey_dtype_name(call->bias_dtype), covey_dtype_name(call->dtype),
                      covey_dtype_name(call->out_dtype));
  }
  return COVEY_OK;
}

static covey_status check_kernel(const covey_context *context, const covey_gemm_call *call) {
  if (!call->kernel) return COVEY_OK;
  const char *name = NULL;
  for (int32_t index = 0; (name = covey_kernel_name(context, call->dtype, index)); ++index) {
    if (strcmp(name, call->kernel) == 0) return COVEY_OK;
  }
  return COVEY_FAIL(COVEY_INVALID_ARGUMENT,
                    "there is no kernel \"%.64s\" for %s on this device (%s)", call->kernel,
                    covey_dtype_name(call->dtype), context->description);
}

static covey_status make_call(const covey_context *context, const covey_gemm_options *given,
                              const covey_gemm_problem *problems, int64_t count,
                              covey_gemm_call *call) {
  if (!context) return COVEY_FAIL(COVEY_INVALID_ARGUMENT, "context is null");
  covey_gemm_options options;
  COVEY_TRY(covey_read_options(given, &options, sizeof options, FIRST_GEMM_OPTIONS_SIZE,
                               "covey_gemm_options"));
  if (options.reserved != 0) {
    return COVEY_FAIL(COVEY_INVALID_ARGUMENT, "options.reserved is %d; it must be zero",
                      options.reserved);
  }
  if (count < 0) return COVEY_FAIL(COVEY_INVALID_ARGUMENT, "count is negative: %" PRId64, count);
  if (count > 0 && !problems) {
    return COVEY_FAIL(COVEY_INVALID_ARGUMENT, "problems is null but count is %" PRId64, count);
  }
  call->dtype = options.dtype;
  call->out_dtype = options.out_dtype ? options.out_dtype : call->dtype;
  call->bias_dtype = options.bias_dtype ? options.bias_dtype : call->out_dtype;
  call->kernel = options.kernel;
  call->problems = problems;
  call->count = count;
  COVEY_TRY(check_dtypes(call));
  COVEY_TRY(check_kernel(context, call));
  COVEY_TRY(covey_check_problems(call));
  return covey_check_overlaps(call);
}

covey_status covey_gemm(covey_context *context, const covey_gemm_options *options,
                        const covey_gemm_problem *problems, int64_t count, covey_stream stream) {
  covey_gemm_call call;
  COVEY_TRY(make_call(context, options, problems, count, &call));
  return context->backend->gemm(context, &call, stream);
}

covey_status covey_gemm_explain(const covey_context *context, const covey_gemm_options *options,
                                const covey_gemm_problem *problems, int64_t count,
                                const char **kernels) {
  covey_gemm_call call;
  COVEY_TRY(make_call(context, options, problems, count, &call));
  if (count > 0 && !kernels) return COVEY_FAIL(COVEY_INVALID_ARGUMENT, "kernels is null");
  for (int64_t index = 0; index < count; ++index) kernels[index] = "none";
  return context->backend->explain(context, &call, kernels);
}
