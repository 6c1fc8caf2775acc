/* Every call into the CUDA driver goes through this table, so that a test can supply its own. */
#ifndef COVEY_CUDA_DRIVER_H
#define COVEY_CUDA_DRIVER_H

#include <cuda.h>
#include <stdbool.h>

#include "covey.h"

#define COVEY_DRIVER_FUNCTIONS(X)                                                                  \
  X(cuDriverGetVersion)                                                                            \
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
  X(cuLaunchKernelEx)                                                                              \
  X(cuCtxGetId)                                                                                    \
  X(cuMemAlloc)                                                                                    \
  X(cuMemFree)                                                                                     \
  X(cuMemHostAlloc)                                                                                \
  X(cuMemcpyHtoDAsync)                                                                             \
  X(cuMemPoolCreate)                                                                               \
  X(cuMemPoolDestroy)                                                                              \
  X(cuMemPoolSetAttribute)                                                                         \
  X(cuMemAllocFromPoolAsync)                                                                       \
  X(cuMemFreeAsync)                                                                                \
  X(cuEventCreate)                                                                                 \
  X(cuEventDestroy)                                                                                \
  X(cuEventRecord)                                                                                 \
  X(cuEventQuery)                                                                                  \
  X(cuStreamGetId)                                                                                 \
  X(cuStreamWaitEvent)                                                                             \
  X(cuStreamSynchronize)                                                                           \
  X(cuStreamGetCaptureInfo)                                                                        \
  X(cuUserObjectCreate)                                                                            \
  X(cuUserObjectRelease)                                                                           \
  X(cuGraphRetainUserObject)

enum { COVEY_MOST_LIBRARIES = 128 };

typedef struct covey_driver {
#define COVEY_DRIVER_FIELD(name) __typeof__(name) *(name);
  COVEY_DRIVER_FUNCTIONS(COVEY_DRIVER_FIELD)
#undef COVEY_DRIVER_FIELD
  /* Null until first needed. Never unloaded, since queued work and graphs outlive contexts. */
  CUlibrary libraries[COVEY_MOST_LIBRARIES];
  struct covey_pool *pools;
  /* In a child, forked after the driver was started. Any lock may be held for ever. */
  bool is_inherited;
} covey_driver;

/* Opens the system's driver, once for the process. */
covey_status covey_system_driver(covey_driver **driver);

/* Checks the driver's version and initialises it. It must last as long as the process. */
covey_status covey_start_driver(covey_driver *driver);

/* Sets the message for a driver that is inherited. */
__attribute__((cold)) void covey_set_fork_error(void);

/* Comes before any other use of the driver or of a pool. */
static inline covey_status covey_check_process(const covey_driver *driver) {
  if (!driver->is_inherited) return COVEY_OK;
  covey_set_fork_error();
  return COVEY_NO_DEVICE;
}

/* Sets the message for a call that gave `result`. True if that means no usable GPU. */
__attribute__((cold)) bool covey_set_driver_error(const covey_driver *driver, const char *call,
                                                  CUresult result);

static inline covey_status covey_driver_status(const covey_driver *driver, const char *call,
                                               CUresult result) {
  if (result == CUDA_SUCCESS) return COVEY_OK;
  return covey_set_driver_error(driver, call, result) ? COVEY_NO_DEVICE : COVEY_DRIVER_ERROR;
}

/* For allocations alone: COVEY_OUT_OF_MEMORY promises that nothing was launched. */
static inline covey_status covey_allocation_status(const covey_driver *driver, const char *call,
                                                   CUresult result) {
  const covey_status status = covey_driver_status(driver, call, result);
  return result == CUDA_ERROR_OUT_OF_MEMORY ? COVEY_OUT_OF_MEMORY : status;
}

/* Calls a function of the table, and yields a covey_status. */
#define COVEY_CU(driver, function, ...)                                                            \
  covey_driver_status(driver, #function, (driver)->function(__VA_ARGS__))

#define COVEY_CU_ALLOCATE(driver, function, ...)                                                   \
  covey_allocation_status(driver, #function, (driver)->function(__VA_ARGS__))

/* The graph that `stream` is being captured into, or null. */
covey_status covey_capturing_graph(const covey_driver *driver, CUstream stream, CUgraph *graph);

static inline char *covey_pointer_of(CUdeviceptr address) {
  return (char *)(uintptr_t)address; /* NOLINT(performance-no-int-to-ptr): the driver's type */
}

#endif
