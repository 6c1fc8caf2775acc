#include "contexts.h"

enum { MAX_GPUS = 128 }; /* torch numbers devices with a signed byte. */

covey_context *context_for(int gpu) {
  static covey_context *contexts[1 + MAX_GPUS]; /* Guarded by the GIL. */
  if (gpu < -1 || gpu >= MAX_GPUS) {
    PyErr_Format(PyExc_ValueError, "GPU %d is outside 0 to %d", gpu, MAX_GPUS - 1);
    return NULL;
  }
  covey_context **context = &contexts[1 + gpu];
  if (*context) return *context;
  const covey_context_options on_gpu = {
      .size = sizeof on_gpu, .backend = COVEY_BACKEND_CUDA, .device = gpu};
  return check_status(covey_context_create(gpu < 0 ? NULL : &on_gpu, context)) ? *context : NULL;
}

bool check_status(covey_status status) {
  if (status == COVEY_OK) return true;
  PyObject *kind = PyExc_RuntimeError;
  if (status == COVEY_INVALID_ARGUMENT || status == COVEY_UNSUPPORTED) kind = PyExc_ValueError;
  if (status == COVEY_OUT_OF_MEMORY) kind = PyExc_MemoryError;
  PyErr_Format(kind, "%s", covey_last_error());
  return false;
}
