/* What a back end supplies. Its context begins with the struct here. */
#ifndef COVEY_CORE_BACKEND_H
#define COVEY_CORE_BACKEND_H

#include <stdatomic.h>
#include <stdbool.h>

#include "covey.h"

/* The kernel of a problem with an empty output. */
#define COVEY_NO_KERNEL "none"

typedef struct covey_backend_functions {
  /* Each operation's folder has a backend.h that defines its part. */
  const struct covey_gemm_backend *gemm;
  const struct covey_attention_backend *attention;
  const struct covey_moe_backend *moe;
  const struct covey_lora_backend *lora;
  const struct covey_quantize_backend *quantize;

  const char *(*kernel_name)(const covey_context *context, covey_dtype dtype, int32_t index);
  const char *(*attention_kernel_name)(const covey_context *context, covey_dtype dtype,
                                       int32_t index);

  /* Scratch memory. `bytes` is a positive multiple of 128, and release passes `status` on. */
  covey_status (*allocate)(covey_context *context, size_t bytes, covey_stream stream,
                           char **scratch);
  covey_status (*release)(covey_context *context, char *scratch, covey_stream stream,
                          covey_status status);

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

/* Each back end's entry, which makes a context. A build without GPU code also has the second. */
covey_status covey_cpu_open(const covey_context_options *options, covey_context **context);
covey_status covey_cuda_open(int32_t device, covey_context **context);

/* How many forks lie between the process that loaded covey and this one. */
unsigned covey_fork_depth(void);

#endif
