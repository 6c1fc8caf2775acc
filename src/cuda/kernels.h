/* Loads the embedded kernels into one GPU's context, and launches them. */
#ifndef COVEY_CUDA_KERNELS_H
#define COVEY_CUDA_KERNELS_H

#include <stdbool.h>

#include "cuda/driver.h"
#include "kernels/list.h"

#define COVEY_KIND_ENUMERATOR(family, element, kind) COVEY_KIND_##kind,
typedef enum covey_table_kind {
  COVEY_TABLE_KINDS(COVEY_KIND_ENUMERATOR, , ) COVEY_KIND_COUNT
} covey_table_kind;

typedef struct covey_kernel {
  CUfunction function;
  unsigned threads, shared_bytes;
  bool starts_early; /* Whether its code waits for the stream's previous kernel by itself. */
} covey_kernel;

typedef struct covey_kernels {
  covey_kernel products[2][COVEY_F64 + 1][COVEY_KIND_COUNT]; /* [wide][dtype][kind] */
  covey_kernel prepare;
  bool has_wide;
} covey_kernels;

/* The GPU's context must be current, for both functions. */
covey_status covey_load_kernels(covey_driver *driver, covey_kernels *kernels);

/* Each kernel has one parameter. All the bytes that it declares must be readable. */
covey_status covey_launch_kernel(const covey_driver *driver, const covey_kernel *kernel,
                                 uint32_t blocks, void *parameter, CUstream stream);

#endif
