/* Loads the embedded kernels into one GPU's context, and launches them. */
#ifndef COVEY_CUDA_KERNELS_H
#define COVEY_CUDA_KERNELS_H

#include "cuda/driver.h"
#include "schedule/schedule.h"

typedef struct covey_kernels {
  CUfunction functions[2][COVEY_F64 + 1][2]; /* [wide][dtype][large table] */
  bool dependent_launch;                     /* Whether their code waits for the previous kernel. */
} covey_kernels;

/* The GPU's context must be current, for both functions. */
covey_status covey_load_kernels(covey_driver *driver, bool with_wide, covey_kernels *kernels);

/* COVEY_LARGE_TABLE bytes must be readable at `table`. The driver copies them before it returns. */
covey_status covey_launch_kernel(const covey_driver *driver, const covey_kernels *kernels,
                                 covey_dtype dtype, covey_launch launch, covey_table *table,
                                 CUstream stream);

#endif
