/* A context for one GPU. Nothing in it changes after creation. */
#ifndef COVEY_CUDA_CONTEXT_H
#define COVEY_CUDA_CONTEXT_H

#include "core/backend.h"
#include "core/error.h"
#include "cuda/driver.h"
#include "cuda/kernels.h"
#include "cuda/pool.h"
#include "gemm/choose.h"
#include "gemm/table.h"

typedef struct covey_cuda_context {
  covey_context base;
  covey_driver *driver;
  CUdevice device;
  CUcontext primary; /* The pool keeps it alive. */
  covey_gpu_facts gpu;
  covey_kernels kernels;
  covey_pool *pool;
  unsigned char blank_map[COVEY_TENSOR_MAP_BYTES]; /* For the preparing kernel to edit. */
} covey_cuda_context;

/* The driver must outlive the context. */
covey_status covey_cuda_context_create(covey_driver *driver, int32_t device,
                                       covey_context **context);

/* The thread's driver state during a call, which the caller gets back as it was. */
typedef struct covey_scope {
  const covey_driver *driver;
  bool pushed, relaxed;
  CUstreamCaptureMode mode;
} covey_scope;

/* For a clean-up call, which is made whatever `status` is. An earlier failure keeps its message. */
static inline covey_status covey_first_failure(covey_status status, const covey_driver *driver,
                                               const char *function, CUresult result) {
  return status ? status : covey_driver_status(driver, function, result);
}

/* Passes `status` on. */
static inline covey_status covey_leave(covey_scope *scope, covey_status status) {
  if (scope->relaxed) (void)scope->driver->cuThreadExchangeStreamCaptureMode(&scope->mode);
  if (!scope->pushed) return status;
  CUcontext popped = NULL;
  const CUresult result = scope->driver->cuCtxPopCurrent(&popped);
  return covey_first_failure(status, scope->driver, "cuCtxPopCurrent", result);
}

/* The thread may have no current context, or another GPU's. */
static inline covey_status covey_enter(const covey_cuda_context *context, covey_scope *scope) {
  *scope = (covey_scope){.driver = context->driver, .mode = CU_STREAM_CAPTURE_MODE_RELAXED};
  COVEY_TRY(covey_check_process(context->driver));
  CUcontext current = NULL;
  COVEY_TRY(COVEY_CU(context->driver, cuCtxGetCurrent, &current));
  scope->pushed = current != context->primary;
  return scope->pushed ? COVEY_CU(context->driver, cuCtxPushCurrent, context->primary) : COVEY_OK;
}

/* For more than launches. Any thread may be capturing a graph, which by default forbids loading
 * kernels, allocating and querying events; covey's uses of them are safe. */
static inline covey_status covey_enter_relaxed(const covey_cuda_context *context,
                                               covey_scope *scope) {
  COVEY_TRY(covey_enter(context, scope));
  const covey_status status =
      COVEY_CU(context->driver, cuThreadExchangeStreamCaptureMode, &scope->mode);
  scope->relaxed = status == COVEY_OK;
  return scope->relaxed ? COVEY_OK : covey_leave(scope, status);
}

/* Scratch in stream order, from the context's allocator or the default pool. Both are for use
 * within covey_enter_relaxed. */
covey_status covey_allocate_scratch(const covey_cuda_context *context, size_t bytes,
                                    CUstream stream, char **scratch);

/* Passes `status` on. */
covey_status covey_release_scratch(const covey_cuda_context *context, char *scratch,
                                   CUstream stream, covey_status status);

/* The same, each in a scope of its own. */
covey_status covey_cuda_allocate(covey_context *base, size_t bytes, covey_stream stream,
                                 char **scratch);
covey_status covey_cuda_release(covey_context *base, char *scratch, covey_stream stream,
                                covey_status status);

#endif
