/* What a back end supplies. Its context begins with struct covey_context. */
#ifndef COVEY_BASE_BACKEND_H
#define COVEY_BASE_BACKEND_H

#include "base/gemm_call.h"

typedef struct covey_backend_functions {
  covey_status (*gemm)(covey_context *context, const covey_gemm_call *call, covey_stream stream);
  /* Names the kernel of each problem that has an output. */
  covey_status (*explain)(const covey_context *context, const covey_gemm_call *call,
                          const char **kernels);
  const char *(*kernel_name)(const covey_context *context, covey_dtype dtype, int32_t index);
  void (*destroy)(covey_context *context);
} covey_backend_functions;

struct covey_context {
  const covey_backend_functions *backend;
  char description[192];
};

#endif
