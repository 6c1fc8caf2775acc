#include "cuda/kernels.h"

#include <pthread.h>

#include "base/error.h"
#include "schedule/resident.h"

/* The build embeds one fatbin for each kernel file. */
#define DECLARE_FATBIN(family, element, dtype)                                                     \
  extern const unsigned char covey_fatbin_##family##_##element[];
COVEY_PRODUCT_IMAGES(DECLARE_FATBIN)
extern const unsigned char covey_fatbin_prepare[];

typedef struct product_image {
  const void *fatbin;
  bool wide;
  covey_dtype dtype;
  const char *names[COVEY_KIND_COUNT];
} product_image;

enum { IS_WIDE_general, IS_WIDE_wide };
#define KERNEL_NAME(family, element, kind) "covey_" #family "_" #element "_" #kind,
#define IMAGE(family, element, dtype)                                                              \
  {covey_fatbin_##family##_##element,                                                              \
   IS_WIDE_##family,                                                                               \
   dtype,                                                                                          \
   {COVEY_TABLE_KINDS(KERNEL_NAME, family, element)}},
static const product_image images[] = {COVEY_PRODUCT_IMAGES(IMAGE)};

enum { PRODUCT_IMAGES = sizeof images / sizeof *images, PREPARE_IMAGE = PRODUCT_IMAGES };
static_assert(PRODUCT_IMAGES + 1 <= COVEY_MOST_LIBRARIES,
              "the driver table keeps each image's library");

static covey_status load_library(covey_driver *driver, int image, CUlibrary *library) {
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  const void *fatbin = image == PREPARE_IMAGE ? covey_fatbin_prepare : images[image].fatbin;
  (void)pthread_mutex_lock(&lock);
  covey_status status = COVEY_OK;
  *library = driver->libraries[image];
  if (!*library) {
    status = COVEY_CU(driver, cuLibraryLoadData, library, fatbin, NULL, NULL, 0, NULL, NULL, 0);
    if (status == COVEY_OK) driver->libraries[image] = *library;
  }
  (void)pthread_mutex_unlock(&lock);
  return status;
}

static covey_status load_kernel(covey_driver *driver, int image, const char *name, unsigned threads,
                                unsigned shared_bytes, covey_kernel *kernel) {
  CUlibrary library = NULL;
  CUkernel found = NULL;
  CUfunction function = NULL;
  int source_architecture = 0;
  COVEY_TRY(load_library(driver, image, &library));
  COVEY_TRY(COVEY_CU(driver, cuLibraryGetKernel, &found, library, name));
  COVEY_TRY(COVEY_CU(driver, cuKernelGetFunction, &function, found));
  COVEY_TRY(COVEY_CU(driver, cuFuncSetAttribute, function,
                     CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, (int)shared_bytes));
  COVEY_TRY(COVEY_CU(driver, cuFuncGetAttribute, &source_architecture,
                     CU_FUNC_ATTRIBUTE_PTX_VERSION, function));
  *kernel = (covey_kernel){function, threads, shared_bytes, source_architecture == 90};
  return COVEY_OK;
}

covey_status covey_load_kernels(covey_driver *driver, covey_kernels *kernels) {
  COVEY_TRY(load_kernel(driver, PREPARE_IMAGE, "covey_prepare", COVEY_SEGMENT,
                        COVEY_PREPARE_SHARED_BYTES, &kernels->prepare));
  for (int at = 0; at < PRODUCT_IMAGES; ++at) {
    const product_image *image = &images[at];
    if (image->wide && !covey_runs_hopper_code(kernels)) continue;
    for (int kind = 0; kind < COVEY_KIND_COUNT; ++kind) {
      COVEY_TRY(load_kernel(driver, at, image->names[kind],
                            image->wide ? COVEY_WIDE_THREADS : COVEY_GENERAL_THREADS,
                            image->wide ? COVEY_WIDE_SHARED_BYTES : COVEY_GENERAL_SHARED_BYTES,
                            &kernels->products[image->wide][image->dtype][kind]));
    }
  }
  return COVEY_OK;
}

covey_status covey_launch_clusters(const covey_driver *driver, const covey_kernel *kernel,
                                   uint32_t blocks, uint32_t cluster_blocks, void *parameter,
                                   CUstream stream) {
  /* Only Hopper's code has clusters, and it always starts early. */
  CUlaunchAttribute attributes[] = {
      {.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
       .value.programmaticStreamSerializationAllowed = 1},
      {.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, .value.clusterDim = {cluster_blocks, 1, 1}}};
  const CUlaunchConfig config = {.gridDimX = blocks,
                                 .gridDimY = 1,
                                 .gridDimZ = 1,
                                 .blockDimX = kernel->threads,
                                 .blockDimY = 1,
                                 .blockDimZ = 1,
                                 .sharedMemBytes = kernel->shared_bytes,
                                 .hStream = stream,
                                 .attrs = attributes,
                                 .numAttrs = kernel->starts_early + (cluster_blocks > 1U)};
  return COVEY_CU(driver, cuLaunchKernelEx, &config, kernel->function, &parameter, NULL);
}
