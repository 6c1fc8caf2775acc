/* A context for one GPU. Nothing in it changes after creation. */
#ifndef COVEY_CUDA_CONTEXT_H
#define COVEY_CUDA_CONTEXT_H

#include "core/backend.h"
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

#endif
