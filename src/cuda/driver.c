/* Finds the driver at run time, so that the library loads where there is none, and says what to do
 * when it cannot be used. */
#include "cuda/driver.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>

#include "core/error.h"

/* Any driver of a major version runs the machine code of all its toolkits. */
enum { CUDA_MAJOR = CUDA_VERSION / 1000 };

#define AFTER_FORK                                                                                 \
  "CUDA does not survive a fork: start this process with exec (in Python, the 'spawn' start "      \
  "method), or fork before the first use of a GPU"

static covey_driver system_driver;
static char why_not_loaded[256];
static const char *missing_function;
static covey_driver *_Atomic started_driver;

/* cuda.h renames functions to their current versions, so the name is expanded before quoting. */
#define QUOTE(name) #name
#define SYMBOL_OF(name) {QUOTE(name), (void **)&system_driver.name},

static void open_system_driver(void) {
  void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (!library) {
    (void)snprintf(why_not_loaded, sizeof why_not_loaded, "%s", dlerror());
    return;
  }
  const struct {
    const char *name;
    void **field;
  } symbols[] = {COVEY_DRIVER_FUNCTIONS(SYMBOL_OF)};
  for (size_t at = 0; at < sizeof symbols / sizeof *symbols; ++at) {
    *symbols[at].field = dlsym(library, symbols[at].name);
    if (!*symbols[at].field) missing_function = symbols[at].name;
  }
}

static covey_status check_version(const covey_driver *driver) {
  int version = 0;
  COVEY_TRY(COVEY_CU(driver, cuDriverGetVersion, &version));
  if (version / 1000 >= CUDA_MAJOR) return COVEY_OK;
  return COVEY_FAIL(COVEY_NO_DEVICE,
                    "the NVIDIA driver is too old: it is for CUDA %d.%d; "
                    "update it to one for CUDA %d or later",
                    version / 1000, version % 1000 / 10, CUDA_MAJOR);
}

covey_status covey_system_driver(covey_driver **driver) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  (void)pthread_once(&once, open_system_driver);
  if (why_not_loaded[0]) {
    return COVEY_FAIL(COVEY_NO_DEVICE,
                      "no NVIDIA driver was found (%s); install one for CUDA %d or later, or in a "
                      "container, start it with access to the GPU",
                      why_not_loaded, CUDA_MAJOR);
  }
  if (missing_function) {
    if (system_driver.cuDriverGetVersion && system_driver.cuGetErrorString)
      COVEY_TRY(check_version(&system_driver));
    return COVEY_FAIL(COVEY_NO_DEVICE,
                      "the NVIDIA driver lacks %s; install one for CUDA %d or later",
                      missing_function, CUDA_MAJOR);
  }
  *driver = &system_driver;
  return COVEY_OK;
}

static void note_fork(void) {
  covey_driver *driver = started_driver;
  if (driver) driver->is_inherited = true;
}

__attribute__((constructor)) static void watch_forks(void) {
  (void)pthread_atfork(NULL, NULL, note_fork);
}

covey_status covey_start_driver(covey_driver *driver) {
  COVEY_TRY(covey_check_process(driver));
  COVEY_TRY(check_version(driver));
  started_driver = driver; /* Beforehand, since another thread may fork in the middle of cuInit. */
  if (COVEY_CU(driver, cuInit, 0) == COVEY_OK) return COVEY_OK;
  started_driver = NULL; /* A child should hear the real reason too. */
  return COVEY_NO_DEVICE;
}

void covey_set_fork_error(void) {
  covey_set_error("this process was forked from one that had used a GPU, and " AFTER_FORK);
}

/* For the results that mean no usable GPU; null for the others. */
static const char *remedy_for(CUresult result) {
  switch (result) {
  /* cuInit's answer in a child whose parent used CUDA, but not through covey. */
  case CUDA_ERROR_NOT_INITIALIZED: return "If this process was forked, " AFTER_FORK;
  case CUDA_ERROR_NO_DEVICE:
    return "Check that nvidia-smi lists a GPU, and that CUDA_VISIBLE_DEVICES does not hide it";
  case CUDA_ERROR_STUB_LIBRARY:
    return "Take the CUDA toolkit's stubs folder off the library path, and install a driver";
  case CUDA_ERROR_SYSTEM_DRIVER_MISMATCH:
  case CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE:
    return "libcuda.so.1 does not match the kernel's module: reboot if the driver was updated, or "
           "take the other copy off the library path";
  case CUDA_ERROR_UNSUPPORTED_PTX_VERSION:
    return "covey has only PTX for this GPU, from an nvcc that is newer than the driver: update "
           "the driver, or build covey with an older nvcc";
  case CUDA_ERROR_NO_BINARY_FOR_GPU:
  case CUDA_ERROR_JIT_COMPILER_NOT_FOUND:
  case CUDA_ERROR_JIT_COMPILATION_DISABLED:
    return "covey has no machine code for this GPU, so the driver must compile its PTX: unset "
           "CUDA_DISABLE_PTX_JIT and CUDA_DISABLE_JIT, and install the whole driver, with "
           "libnvidia-ptxjitcompiler";
  default: return NULL;
  }
}

bool covey_set_driver_error(const covey_driver *driver, const char *call, CUresult result) {
  const char *text = NULL, *remedy = remedy_for(result);
  if (driver->cuGetErrorString(result, &text) != CUDA_SUCCESS) text = "unknown error";
  covey_set_error("%s failed with CUDA error %d: %s%s%s", call, (int)result, text,
                  remedy ? ". " : "", remedy ? remedy : "");
  return remedy != NULL;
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
