/* What a back end supplies. Its context and its bindings begin with the structs here. */
#ifndef COVEY_CORE_BACKEND_H
#define COVEY_CORE_BACKEND_H

#include <stdatomic.h>

#include "attention/call.h"
#include "gemm/ragged_call.h"
#include "moe/step.h"

/* One set of a plan's problems, ready to run. */
typedef struct covey_binding {
  atomic_long references; /* The plan's, and one for each call that is using it. */
  const char **kernels;   /* As covey_gemm_explain names them. */
} covey_binding;

typedef struct covey_backend_functions {
  covey_status (*gemm)(covey_context *context, const covey_gemm_call *call, covey_stream stream);
  covey_status (*explain)(const covey_context *context, const covey_gemm_call *call,
                          const char **kernels);
  const char *(*kernel_name)(const covey_context *context, covey_dtype dtype, int32_t index);

  covey_status (*bind)(covey_context *context, const covey_gemm_call *call, covey_stream stream,
                       covey_binding **binding);
  covey_status (*run)(covey_context *context, covey_binding *binding, covey_stream stream);
  /* Runs may still be queued or captured. It may not call the driver. */
  void (*unbind)(covey_binding *binding);

  /* The call's problems are unchecked and in the device's memory; its count is their capacity. */
  covey_status (*gemm_table)(covey_context *context, const covey_gemm_call *call, const void *count,
                             covey_index_type count_type, covey_stream stream);

  /* Both for a call that has an output. *split_k starts at 1. */
  covey_status (*gemm_ragged)(covey_context *context, const covey_ragged_call *call,
                              covey_stream stream);
  const char *(*explain_ragged)(const covey_context *context, const covey_ragged_call *call,
                                int32_t *split_k);
  /* Only a GPU has it. The bytes that gemm_ragged allocates, unless its call brings them. */
  size_t (*ragged_scratch)(const covey_context *context, const covey_ragged_call *call);

  /* Both passes. A packed call has an output; a list's problems need not. *key_parts starts at 1.
   */
  covey_status (*attention)(covey_context *context, const covey_attention_call *call,
                            covey_stream stream);
  covey_status (*explain_attention)(const covey_context *context, const covey_attention_call *call,
                                    const char **kernels, int32_t *key_parts);
  const char *(*attention_kernel_name)(const covey_context *context, covey_dtype dtype,
                                       int32_t index);

  /* What an expert layer is composed of, beside ragged products. `bytes` is a positive multiple of
   * 128, and release passes `status` on. Only a GPU has fusions. */
  covey_status (*allocate)(covey_context *context, size_t bytes, covey_stream stream,
                           char **scratch);
  covey_status (*release)(covey_context *context, char *scratch, covey_stream stream,
                          covey_status status);
  covey_status (*route)(covey_context *context, const covey_route_problem *route,
                        covey_route_use use, covey_stream stream);
  covey_status (*step)(covey_context *context, const covey_step *step, covey_stream stream);
  covey_fusion (*choose_fusion)(const covey_context *context, const covey_fused_moe *layer);
  covey_status (*run_fused)(covey_context *context, covey_fusion fusion,
                            const covey_fused_moe *layer, covey_stream stream);

  covey_status (*wait)(covey_context *context, covey_stream stream);
  /* Only a GPU has it. True in a forked child, where the error flag's memory may be missing. */
  bool (*is_inherited)(const covey_context *context);

  void (*destroy)(covey_context *context);
} covey_backend_functions;

struct covey_context {
  const covey_backend_functions *backend;
  atomic_long references;       /* The user's, and one for each plan. */
  _Atomic uint64_t *error_flag; /* 0, or a covey_fault_report. The device can write it. */
  covey_allocator allocator;    /* Zero for the default. */
  char description[192];
};

#endif
