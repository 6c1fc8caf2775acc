#include "cuda/context.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"
#include "cuda/gemm.h"
#include "cuda/open.h"

enum { AMPERE = 80, HOPPER = 90 };

/* The calling thread may have no current context, or another GPU's. It gets back what it had. */
static covey_status enter(const covey_cuda_context *context, bool *pushed) {
  CUcontext current = NULL;
  COVEY_TRY(COVEY_CU(context->driver, cuCtxGetCurrent, &current));
  *pushed = current != context->primary;
  return *pushed ? COVEY_CU(context->driver, cuCtxPushCurrent, context->primary) : COVEY_OK;
}

/* Passes `status` on. An earlier failure's message is the one to keep. */
static covey_status leave(const covey_cuda_context *context, bool pushed, covey_status status) {
  if (!pushed) return status;
  CUcontext popped = NULL;
  const CUresult result = context->driver->cuCtxPopCurrent(&popped);
  return status ? status : covey_driver_status(context->driver, "cuCtxPopCurrent", result);
}

static covey_status gemm(covey_context *base, const covey_gemm_call *call, covey_stream stream) {
  const covey_cuda_context *context = (covey_cuda_context *)base;
  bool pushed = false;
  COVEY_TRY(enter(context, &pushed));
  return leave(context, pushed, covey_cuda_gemm(context, call, stream));
}

static void destroy(covey_context *base) {
  covey_cuda_context *context = (covey_cuda_context *)base;
  (void)context->driver->cuDevicePrimaryCtxRelease(context->device);
  free(context);
}

static covey_status find_device(covey_cuda_context *context, int32_t ordinal) {
  const covey_driver *driver = context->driver;
  if (COVEY_CU(driver, cuInit, 0) != COVEY_OK) return COVEY_NO_DEVICE;
  int count = 0;
  COVEY_TRY(COVEY_CU(driver, cuDeviceGetCount, &count));
  if (ordinal >= count) {
    return COVEY_FAIL(COVEY_NO_DEVICE, "there is no GPU %d: the driver sees %d", ordinal, count);
  }
  return COVEY_CU(driver, cuDeviceGet, &context->device, ordinal);
}

static covey_status describe_device(covey_cuda_context *context) {
  const covey_driver *driver = context->driver;
  char name[128] = "";
  int major = 0, minor = 0;
  COVEY_TRY(COVEY_CU(driver, cuDeviceGetName, name, sizeof name, context->device));
  COVEY_TRY(COVEY_CU(driver, cuDeviceGetAttribute, &major,
                     CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, context->device));
  COVEY_TRY(COVEY_CU(driver, cuDeviceGetAttribute, &minor,
                     CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, context->device));
  COVEY_TRY(COVEY_CU(driver, cuDeviceGetAttribute, &context->gpu.multiprocessors,
                     CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, context->device));
  const int capability = 10 * major + minor;
  if (capability < AMPERE) {
    return COVEY_FAIL(COVEY_NO_DEVICE, "%s is sm_%d; covey needs Ampere (sm_%d) or newer", name,
                      capability, AMPERE);
  }
  context->gpu.has_wide = capability == HOPPER;
  (void)snprintf(context->base.description, sizeof context->base.description,
                 "%s, sm_%d, %d multiprocessors", name, capability, context->gpu.multiprocessors);
  return COVEY_OK;
}

static covey_status load_kernels(covey_cuda_context *context) {
  bool pushed = false;
  COVEY_TRY(enter(context, &pushed));
  return leave(context, pushed,
               covey_load_kernels(context->driver, context->gpu.has_wide, &context->kernels));
}

static covey_status set_up(covey_cuda_context *context, int32_t ordinal) {
  COVEY_TRY(find_device(context, ordinal));
  COVEY_TRY(describe_device(context));
  COVEY_TRY(
      COVEY_CU(context->driver, cuDevicePrimaryCtxRetain, &context->primary, context->device));
  /* A first call may come during a graph capture, which must not take loading for queued work. */
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  covey_status status = COVEY_CU(context->driver, cuThreadExchangeStreamCaptureMode, &mode);
  if (status == COVEY_OK) {
    status = load_kernels(context);
    (void)context->driver->cuThreadExchangeStreamCaptureMode(&mode);
  }
  if (status != COVEY_OK) (void)context->driver->cuDevicePrimaryCtxRelease(context->device);
  return status;
}

covey_status covey_cuda_context_create(covey_driver *driver, int32_t device,
                                       covey_context **context) {
  static const covey_backend_functions functions = {gemm, covey_cuda_explain,
                                                    covey_cuda_kernel_name, destroy};
  covey_cuda_context *created = calloc(1, sizeof *created);
  if (!created) return COVEY_FAIL(COVEY_OUT_OF_MEMORY, "no memory for a context");
  created->base.backend = &functions;
  created->driver = driver;
  const covey_status status = set_up(created, device);
  if (status != COVEY_OK) {
    free(created);
    return status;
  }
  *context = &created->base;
  return COVEY_OK;
}

covey_status covey_cuda_open(int32_t device, covey_context **context) {
  covey_driver *driver = NULL;
  COVEY_TRY(covey_system_driver(&driver));
  return covey_cuda_context_create(driver, device, context);
}
