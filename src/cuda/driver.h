/* Every call into the CUDA driver goes through this table, so that a test can supply its own. */
#ifndef COVEY_CUDA_DRIVER_H
#define COVEY_CUDA_DRIVER_H

#include <cuda.h>

#include "covey.h"

#define COVEY_DRIVER_FUNCTIONS(X)                                                                  \
  X(cuInit)                                                                                        \
  X(cuGetErrorString)                                                                              \
  X(cuDeviceGetCount)                                                                              \
  X(cuDeviceGet)                                                                                   \
  X(cuDeviceGetName)                                                                               \
  X(cuDeviceGetAttribute)                                                                          \
  X(cuDevicePrimaryCtxRetain)                                                                      \
  X(cuDevicePrimaryCtxRelease)                                                                     \
  X(cuCtxGetCurrent)                                                                               \
  X(cuCtxPushCurrent)                                                                              \
  X(cuCtxPopCurrent)                                                                               \
  X(cuThreadExchangeStreamCaptureMode)                                                             \
  X(cuLibraryLoadData)                                                                             \
  X(cuLibraryGetKernel)                                                                            \
  X(cuKernelGetFunction)                                                                           \
  X(cuFuncGetAttribute)                                                                            \
  X(cuFuncSetAttribute)                                                                            \
  X(cuTensorMapEncodeTiled)                                                                        \
  X(cuLaunchKernelEx)

/* One compiled file of kernels. */
typedef enum covey_image {
  COVEY_IMAGE_WIDE,
  COVEY_IMAGE_GENERAL_MMA,
  COVEY_IMAGE_GENERAL_FMA,
  COVEY_IMAGE_COUNT
} covey_image;

typedef struct covey_driver {
#define COVEY_DRIVER_FIELD(name) __typeof__(name) *(name);
  COVEY_DRIVER_FUNCTIONS(COVEY_DRIVER_FIELD)
#undef COVEY_DRIVER_FIELD
  /* Null until first needed. Never unloaded, since queued work and graphs outlive contexts. */
  CUlibrary libraries[COVEY_IMAGE_COUNT];
} covey_driver;

/* Opens the system's driver, once for the process. */
covey_status covey_system_driver(covey_driver **driver);

/* Sets the message for a call that gave `result`. */
__attribute__((cold)) void covey_set_driver_error(const covey_driver *driver, const char *call,
                                                  CUresult result);

static inline covey_status covey_driver_status(const covey_driver *driver, const char *call,
                                               CUresult result) {
  if (result == CUDA_SUCCESS) return COVEY_OK;
  covey_set_driver_error(driver, call, result);
  return COVEY_DRIVER_ERROR;
}

/* Calls a function of the table, and yields a covey_status. */
#define COVEY_CU(driver, function, ...)                                                            \
  covey_driver_status(driver, #function, (driver)->function(__VA_ARGS__))

#endif
