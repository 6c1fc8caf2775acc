/* Finds the driver at run time, so that the library loads where there is none. */
#include "cuda/driver.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>

#include "base/error.h"

static covey_driver system_driver;
static char why_not[256]; /* Empty once the driver is usable. */

/* cuda.h renames functions to their current versions, so the name is expanded before quoting. */
#define QUOTE(name) #name
#define SYMBOL_OF(name) {QUOTE(name), (void **)&system_driver.name},

static void open_system_driver(void) {
  void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (!library) {
    (void)snprintf(why_not, sizeof why_not, "no NVIDIA driver was found (%s)", dlerror());
    return;
  }
  const struct {
    const char *name;
    void **field;
  } symbols[] = {COVEY_DRIVER_FUNCTIONS(SYMBOL_OF)};
  for (size_t at = 0; at < sizeof symbols / sizeof *symbols; ++at) {
    *symbols[at].field = dlsym(library, symbols[at].name);
    if (*symbols[at].field) continue;
    (void)snprintf(why_not, sizeof why_not,
                   "the NVIDIA driver lacks %s; install one for CUDA %d or later", symbols[at].name,
                   CUDA_VERSION / 1000);
    return;
  }
}

covey_status covey_system_driver(covey_driver **driver) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  (void)pthread_once(&once, open_system_driver);
  if (why_not[0]) return COVEY_FAIL(COVEY_NO_DEVICE, "%s", why_not);
  *driver = &system_driver;
  return COVEY_OK;
}

void covey_set_driver_error(const covey_driver *driver, const char *call, CUresult result) {
  const char *text = NULL;
  if (driver->cuGetErrorString(result, &text) != CUDA_SUCCESS) text = "unknown error";
  covey_set_error("%s failed with CUDA error %d: %s", call, (int)result, text);
}

covey_status covey_capturing_graph(const covey_driver *driver, CUstream stream, CUgraph *graph) {
  CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
  COVEY_TRY(
      COVEY_CU(driver, cuStreamGetCaptureInfo, stream, &capture, NULL, graph, NULL, NULL, NULL));
  if (capture == CU_STREAM_CAPTURE_STATUS_INVALIDATED) {
    return COVEY_FAIL(COVEY_DRIVER_ERROR,
                      "the stream's capture has failed, and must be ended first");
  }
  if (capture == CU_STREAM_CAPTURE_STATUS_NONE) *graph = NULL;
  return COVEY_OK;
}
