#include "cuda/kernels.h"

#include <pthread.h>
#include <stdio.h>

#include "attention/append.h"
#include "attention/backward_schedule.h"
#include "attention/decode_schedule.h"
#include "attention/repack.h"
#include "core/error.h"
#include "gemm/preparation.h"
#include "gemm/quantized_schedule.h"
#include "gemm/small_batch.h"
#include "gemm/staged.h"
#include "lora/schedule.h"
#include "moe/schedule.h"
#include "quantize/schedule.h"

/* embed.c defines these. */
#define DECLARE_FATBIN(image, name, dtype)                                                         \
  extern const unsigned char covey_fatbin_##image##_##name[];
#define DECLARE_FATBINS(image, source, gpus, dtypes, frames)                                       \
  COVEY_IMAGE_DTYPES_##dtypes(DECLARE_FATBIN, image)
COVEY_IMAGES(DECLARE_FATBINS)

#define IMAGE_ENUMERATOR(image, ...) IMAGE_##image,
typedef enum image_id { COVEY_IMAGES(IMAGE_ENUMERATOR) } image_id;

enum gpus { GPUS_ANY, GPUS_SM90 };
#define IMAGE_GPUS(image, source, gpus, ...) GPUS_##gpus,
static const enum gpus gpus_of[] = {COVEY_IMAGES(IMAGE_GPUS)};

#define FATBIN(image, name, dtype) {covey_fatbin_##image##_##name, IMAGE_##image, dtype},
#define FATBINS(image, source, gpus, dtypes, frames) COVEY_IMAGE_DTYPES_##dtypes(FATBIN, image)
static const struct {
  const void *code;
  image_id image;
  covey_dtype dtype;
} fatbins[] = {COVEY_IMAGES(FATBINS)};

enum { FATBIN_COUNT = sizeof fatbins / sizeof *fatbins, LONGEST_NAME = 64 };
static_assert((int)FATBIN_COUNT <= COVEY_MOST_LIBRARIES,
              "the driver table keeps each fatbin's library");

static covey_status load_library(covey_driver *driver, int fatbin, CUlibrary *library) {
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  const void *code = fatbins[fatbin].code;
  (void)pthread_mutex_lock(&lock);
  covey_status status = COVEY_OK;
  *library = driver->libraries[fatbin];
  if (!*library) {
    status = COVEY_CU(driver, cuLibraryLoadData, library, code, NULL, NULL, 0, NULL, NULL, 0);
    if (status == COVEY_OK) driver->libraries[fatbin] = *library;
  }
  (void)pthread_mutex_unlock(&lock);
  return status;
}

typedef struct row {
  covey_kernel_id id;
  const char *family, *variant;
  int threads, shared_bytes;
} row;

static covey_status load_kernel(covey_driver *driver, int fatbin, row of, covey_kernels *kernels) {
  const covey_dtype dtype = fatbins[fatbin].dtype;
  char name[LONGEST_NAME];
  if (dtype == COVEY_DTYPE_DEFAULT) {
    (void)snprintf(name, sizeof name, "covey_%s_%s", of.family, of.variant);
  } else {
    (void)snprintf(name, sizeof name, "covey_%s_%s_%s", of.family, covey_dtype_name(dtype),
                   of.variant);
  }
  CUlibrary library = NULL;
  CUkernel found = NULL;
  COVEY_TRY(load_library(driver, fatbin, &library));
  const CUresult search = driver->cuLibraryGetKernel(&found, library, name);
#ifdef COVEY_HAS_STAND_INS /* They take the place of the fatbins that the build left out. */
  if (search == CUDA_ERROR_NOT_FOUND) return COVEY_OK;
#endif
  COVEY_TRY(covey_driver_status(driver, "cuLibraryGetKernel", search));

  CUfunction function = NULL;
  int source_architecture = 0;
  COVEY_TRY(COVEY_CU(driver, cuKernelGetFunction, &function, found));
  COVEY_TRY(COVEY_CU(driver, cuFuncSetAttribute, function,
                     CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, of.shared_bytes));
  COVEY_TRY(COVEY_CU(driver, cuFuncGetAttribute, &source_architecture,
                     CU_FUNC_ATTRIBUTE_PTX_VERSION, function));
  kernels->all[dtype][of.id] = (covey_kernel){function, (unsigned)of.threads,
                                              (unsigned)of.shared_bytes, source_architecture == 90};
  return COVEY_OK;
}

#define ROW(family, variant, threads, shared_bytes, ...)                                           \
  {COVEY_KERNEL_##family##_##variant, #family, #variant, threads, shared_bytes},
#define ROWS(image, ...) (const row[]){COVEY_KERNELS_##image(ROW){.family = NULL}},

covey_status covey_load_kernels(covey_driver *driver, bool only_generic, covey_kernels *kernels) {
  const row *const rows[] = {COVEY_IMAGES(ROWS)};
  for (int fatbin = 0; fatbin < FATBIN_COUNT; ++fatbin) {
    const image_id image = fatbins[fatbin].image;
    if (gpus_of[image] == GPUS_SM90 && !kernels->has_sm90) continue;
    for (const row *each = rows[image]; each->family; ++each)
      COVEY_TRY(load_kernel(driver, fatbin, *each, kernels));
    /* The code that the driver picks decides, not the GPU. */
    if (image == IMAGE_gemm_prepare)
      kernels->has_sm90 =
          covey_shared_kernel(kernels, COVEY_KERNEL_prepare_table)->starts_early && !only_generic;
  }
  return COVEY_OK;
}

const covey_kernel *covey_product_kernel(const covey_kernels *kernels, covey_family family,
                                         covey_dtype dtype, covey_table_kind kind, bool is_long) {
  /* For each kind, in the registry's order: its long variant, and its place among the few. */
  static const covey_table_kind long_kinds[] = {COVEY_KIND_LONG_LARGE, COVEY_KIND_LONG_LARGE,
                                                COVEY_KIND_LONG_LARGE, COVEY_KIND_LONG_RESIDENT,
                                                COVEY_KIND_LONG_RAGGED};
  static const int among_few[] = {0, 1, 1, 2, 3};
  const covey_kernel *all = kernels->all[dtype];
  if (family == COVEY_FAMILY_STAGED)
    return &all[(!covey_dtype_is_half(dtype) ? COVEY_KERNEL_staged_floats_SMALL
                                             : COVEY_KERNEL_staged_SMALL) +
                among_few[kind]];
  if (family == COVEY_FAMILY_SM90 && dtype == COVEY_F32)
    return &all[COVEY_KERNEL_wide_tf32_SMALL + among_few[kind]];
  return &all[(family == COVEY_FAMILY_SM90 ? COVEY_KERNEL_wide_SMALL : COVEY_KERNEL_general_SMALL) +
              (is_long ? long_kinds[kind] : kind)];
}

covey_status covey_launch_clusters(const covey_driver *driver, const covey_kernel *kernel,
                                   uint32_t blocks, uint32_t cluster_blocks, void *parameter,
                                   CUstream stream) {
  if (!kernel->function)
    return COVEY_FAIL(COVEY_UNSUPPORTED,
                      "this build left out the GPU kernels for that dtype: see COVEY_GPU_DTYPES");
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
