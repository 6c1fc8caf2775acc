#include "cuda/kernels.h"

#include <pthread.h>

#include "kernels/list.h"

/* The build embeds one fatbin for each kernel file. */
extern const unsigned char covey_fatbin_wide[], covey_fatbin_general_mma[],
    covey_fatbin_general_fma[];

typedef struct instantiation {
  const char *name;
  covey_image image;
  covey_dtype dtype;
  int table_bytes;
} instantiation;

#define ROW(image, family, element, dtype, size)                                                   \
  {"covey_" #family "_" #element "_" #size, image, dtype, COVEY_##size##_TABLE},
#define WIDE_ROW(...) ROW(COVEY_IMAGE_WIDE, __VA_ARGS__)
#define MMA_ROW(...) ROW(COVEY_IMAGE_GENERAL_MMA, __VA_ARGS__)
#define FMA_ROW(...) ROW(COVEY_IMAGE_GENERAL_FMA, __VA_ARGS__)

static const instantiation instantiations[] = {COVEY_WIDE_KERNELS(
    WIDE_ROW) COVEY_GENERAL_MMA_KERNELS(MMA_ROW) COVEY_GENERAL_FMA_KERNELS(FMA_ROW)};

static unsigned shared_bytes(bool wide) {
  return wide ? COVEY_WIDE_SHARED_BYTES : COVEY_GENERAL_SHARED_BYTES;
}

static covey_status load_library(covey_driver *driver, covey_image image, CUlibrary *library) {
  static const void *const fatbins[COVEY_IMAGE_COUNT] = {
      [COVEY_IMAGE_WIDE] = covey_fatbin_wide,
      [COVEY_IMAGE_GENERAL_MMA] = covey_fatbin_general_mma,
      [COVEY_IMAGE_GENERAL_FMA] = covey_fatbin_general_fma};
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  (void)pthread_mutex_lock(&lock);
  covey_status status = COVEY_OK;
  *library = driver->libraries[image];
  if (!*library) {
    status =
        COVEY_CU(driver, cuLibraryLoadData, library, fatbins[image], NULL, NULL, 0, NULL, NULL, 0);
    if (status == COVEY_OK) driver->libraries[image] = *library;
  }
  (void)pthread_mutex_unlock(&lock);
  return status;
}

static covey_status load_function(covey_driver *driver, const instantiation *row,
                                  CUfunction *function) {
  CUlibrary library = NULL;
  CUkernel kernel = NULL;
  COVEY_TRY(load_library(driver, row->image, &library));
  COVEY_TRY(COVEY_CU(driver, cuLibraryGetKernel, &kernel, library, row->name));
  COVEY_TRY(COVEY_CU(driver, cuKernelGetFunction, function, kernel));
  return COVEY_CU(driver, cuFuncSetAttribute, *function,
                  CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                  (int)shared_bytes(row->image == COVEY_IMAGE_WIDE));
}

covey_status covey_load_kernels(covey_driver *driver, bool with_wide, covey_kernels *kernels) {
  for (size_t at = 0; at < sizeof instantiations / sizeof *instantiations; ++at) {
    const instantiation *row = &instantiations[at];
    const bool wide = row->image == COVEY_IMAGE_WIDE, large = row->table_bytes == COVEY_LARGE_TABLE;
    if (wide && !with_wide) continue;
    COVEY_TRY(load_function(driver, row, &kernels->functions[wide][row->dtype][large]));
  }
  /* The code decides, not the GPU: newer GPUs run Ampere's PTX, which has no griddepcontrol. */
  int source_architecture = 0;
  COVEY_TRY(COVEY_CU(driver, cuFuncGetAttribute, &source_architecture,
                     CU_FUNC_ATTRIBUTE_PTX_VERSION, kernels->functions[false][COVEY_F16][false]));
  kernels->dependent_launch = source_architecture >= 90;
  return COVEY_OK;
}

covey_status covey_launch_kernel(const covey_driver *driver, const covey_kernels *kernels,
                                 covey_dtype dtype, covey_launch launch, covey_table *table,
                                 CUstream stream) {
  CUlaunchAttribute overlap = {.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                               .value.programmaticStreamSerializationAllowed = 1};
  const CUlaunchConfig config = {.gridDimX = launch.blocks,
                                 .gridDimY = 1,
                                 .gridDimZ = 1,
                                 .blockDimX =
                                     launch.wide ? COVEY_WIDE_THREADS : 32 * COVEY_GENERAL_WARPS,
                                 .blockDimY = 1,
                                 .blockDimZ = 1,
                                 .sharedMemBytes = shared_bytes(launch.wide),
                                 .hStream = stream,
                                 .attrs = &overlap,
                                 .numAttrs = kernels->dependent_launch};
  void *parameters[] = {table};
  CUfunction function = kernels->functions[launch.wide][dtype][launch.bytes > COVEY_SMALL_TABLE];
  return COVEY_CU(driver, cuLaunchKernelEx, &config, function, parameters, NULL);
}
