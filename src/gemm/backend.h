/* What a back end supplies for products. */
#ifndef COVEY_GEMM_BACKEND_H
#define COVEY_GEMM_BACKEND_H

#include <string.h>

#include "core/backend.h"
#include "gemm/call.h"

/* One set of a plan's problems, ready to run. A back end's own binding begins with this. */
typedef struct covey_binding {
  atomic_long references; /* The plan's, and one for each call that is using it. */
  const char **kernels;   /* As covey_gemm_explain names them. */
  bool is_quantized;      /* Whether any B is. */
} covey_binding;

/* For a binding that keeps its list: the memory that the list's arrays take, and a copy in it. */
static inline size_t covey_list_bytes(const covey_gemm_list *list) {
  const size_t sides = (list->a_quantization != NULL) + (size_t)(list->b_quantization != NULL);
  return (size_t)list->call.count *
         (sizeof *list->call.problems + sides * sizeof(covey_quantization));
}

/* Moves *memory past the copy. Null stays null. */
static inline const void *covey_copy_records(const void *records, size_t bytes, char **memory) {
  if (!records) return NULL;
  *memory += bytes;
  return memcpy(*memory - bytes, records, bytes);
}

static inline covey_gemm_list covey_copy_list(const covey_gemm_list *list, void *memory) {
  const size_t count = (size_t)list->call.count, stored = count * sizeof(covey_quantization);
  char *next = memory;
  covey_gemm_list copy = *list;
  copy.call.problems =
      covey_copy_records(list->call.problems, count * sizeof(covey_gemm_problem), &next);
  copy.b_quantization = covey_copy_records(list->b_quantization, stored, &next);
  copy.a_quantization = covey_copy_records(list->a_quantization, stored, &next);
  return copy;
}

typedef struct covey_gemm_backend {
  covey_status (*list)(covey_context *context, const covey_gemm_list *list, covey_stream stream);
  covey_status (*explain)(const covey_context *context, const covey_gemm_list *list,
                          const char **kernels);

  covey_status (*bind)(covey_context *context, const covey_gemm_list *list, covey_stream stream,
                       covey_binding **binding);
  covey_status (*run)(covey_context *context, covey_binding *binding, covey_stream stream);
  /* Runs may still be queued or captured. It may not call the driver. */
  void (*unbind)(covey_binding *binding);

  /* The call's problems are unchecked and in the device's memory; its count is their capacity. */
  covey_status (*table)(covey_context *context, const covey_gemm_call *call, const void *count,
                        covey_index_type count_type, covey_stream stream);

  /* Both for a call that has an output. *split_k starts at 1. */
  covey_status (*ragged)(covey_context *context, const covey_ragged_call *call,
                         covey_stream stream);
  const char *(*explain_ragged)(const covey_context *context, const covey_ragged_call *call,
                                int32_t *split_k);
  /* Only a GPU has it. The bytes that `ragged` allocates, unless its call brings them. */
  size_t (*ragged_scratch)(const covey_context *context, const covey_ragged_call *call);
} covey_gemm_backend;

#endif
