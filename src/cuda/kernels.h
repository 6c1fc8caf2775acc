/* Loads the embedded kernels into one GPU's context, and launches them. */
#ifndef COVEY_CUDA_KERNELS_H
#define COVEY_CUDA_KERNELS_H

#include <stdbool.h>

#include "cuda/driver.h"
#include "kernels/list.h"
#include "schedule/attention.h"
#include "schedule/layer.h"

#define COVEY_KIND_ENUMERATOR(family, element, kind) COVEY_KIND_##kind,
typedef enum covey_table_kind {
  COVEY_PRODUCT_KINDS(COVEY_KIND_ENUMERATOR, , ) COVEY_KIND_COUNT
} covey_table_kind;

/* These follow the kernels of the steps. */
enum { COVEY_FEW_UP = COVEY_STEP_KINDS, COVEY_FEW_DOWN, COVEY_LAYER_KERNELS };

typedef struct covey_kernel {
  CUfunction function;
  unsigned threads, shared_bytes;
  bool starts_early; /* Whether its code waits for the stream's previous kernel by itself. */
} covey_kernel;

typedef struct covey_kernels {
  covey_kernel products[2][COVEY_F64 + 1][COVEY_KIND_COUNT]; /* [wide][dtype][kind] */
  /* [pass][kernel][dtype][large] */
  covey_kernel attention[COVEY_PASS_COUNT][COVEY_ATTENTION_KERNEL_COUNT][COVEY_F64 + 1][2];
  covey_kernel layer[COVEY_F64 + 1][COVEY_LAYER_KERNELS], gated[COVEY_BF16 + 1]; /* [dtype] */
  covey_kernel add_parts[COVEY_KIND_RAGGED + 1];
  covey_kernel prepare, sort, index_groups, tiny_batch[COVEY_F64 + 1];
  bool has_hoppers; /* The kernels that only Hopper can run. */
} covey_kernels;

static inline const covey_kernel *covey_product_kernel(const covey_kernels *kernels, bool wide,
                                                       covey_dtype dtype, covey_table_kind kind) {
  return &kernels->products[wide][dtype][kind];
}

/* The GPU's context must be current, from here on. */
covey_status covey_load_kernels(covey_driver *driver, bool only_general, covey_kernels *kernels);

/* Each kernel has one parameter. All the bytes that it declares must be readable. */
covey_status covey_launch_clusters(const covey_driver *driver, const covey_kernel *kernel,
                                   uint32_t blocks, uint32_t cluster_blocks, void *parameter,
                                   CUstream stream);

/* For a kernel that has no clusters, or declares their size. */
static inline covey_status covey_launch_kernel(const covey_driver *driver,
                                               const covey_kernel *kernel, uint32_t blocks,
                                               void *parameter, CUstream stream) {
  return covey_launch_clusters(driver, kernel, blocks, 1, parameter, stream);
}

#endif
