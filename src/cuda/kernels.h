/* Loads the embedded kernels into one GPU's context, and launches them. */
#ifndef COVEY_CUDA_KERNELS_H
#define COVEY_CUDA_KERNELS_H

#include <stdbool.h>

#include "core/dtype.h"
#include "core/registry.h"
#include "cuda/driver.h"
#include "gemm/choose.h"

#define COVEY_KERNEL_ENUMERATOR(family, variant, ...) COVEY_KERNEL_##family##_##variant,
#define COVEY_KERNEL_ENUMERATORS(image, ...) COVEY_KERNELS_##image(COVEY_KERNEL_ENUMERATOR)
typedef enum covey_kernel_id {
  COVEY_IMAGES(COVEY_KERNEL_ENUMERATORS) COVEY_KERNEL_COUNT
} covey_kernel_id;

/* A product's variant, which is also its kernel's place in its family. */
#define COVEY_KIND_ENUMERATOR(family, variant, ...) COVEY_KIND_##variant,
typedef enum covey_table_kind {
  COVEY_GEMM_VARIANTS(COVEY_KIND_ENUMERATOR, , , )
      COVEY_LONG_GEMM_VARIANTS(COVEY_KIND_ENUMERATOR, , , )
} covey_table_kind;

static_assert(COVEY_KERNEL_wide_SMALL + COVEY_KIND_LONG_LARGE == COVEY_KERNEL_wide_LONG_LARGE &&
                  COVEY_KERNEL_general_SMALL + COVEY_KIND_LONG_LARGE ==
                      COVEY_KERNEL_general_LONG_LARGE,
              "in the registry, a family's long image follows its plain one");

typedef struct covey_kernel {
  CUfunction function; /* Null if the build left it out. */
  unsigned threads, shared_bytes;
  bool starts_early; /* Whether its code waits for the stream's previous kernel by itself. */
} covey_kernel;

typedef struct covey_kernels {
  /* Those that serve every dtype are under COVEY_DTYPE_DEFAULT. */
  covey_kernel all[COVEY_DTYPE_COUNT][COVEY_KERNEL_COUNT];
  bool has_sm90;
} covey_kernels;

static inline const covey_kernel *covey_shared_kernel(const covey_kernels *kernels,
                                                      covey_kernel_id id) {
  return &kernels->all[COVEY_DTYPE_DEFAULT][id];
}

/* `kind` is not a long one. */
const covey_kernel *covey_product_kernel(const covey_kernels *kernels, covey_family family,
                                         covey_dtype dtype, covey_table_kind kind, bool is_long);

static inline const covey_kernel *covey_split_k_reducer(const covey_kernels *kernels,
                                                        covey_table_kind kind) {
  return &kernels->all[COVEY_DTYPE_DEFAULT][COVEY_KERNEL_split_k_reduce_SMALL + kind];
}

/* The GPU's context must be current, from here on. */
covey_status covey_load_kernels(covey_driver *driver, bool only_generic, covey_kernels *kernels);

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
