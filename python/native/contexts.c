#include "contexts.h"

#include "scratch.h"

enum { MAX_GPUS = 128 }; /* torch numbers devices with a signed byte. */

static covey_context *contexts[1 + MAX_GPUS]; /* Guarded by the GIL. */

covey_context *context_for(int gpu) {
  if (gpu < -1 || gpu >= MAX_GPUS) {
    PyErr_Format(PyExc_ValueError, "GPU %d is outside 0 to %d", gpu, MAX_GPUS - 1);
    return NULL;
  }
  covey_context **context = &contexts[1 + gpu];
  if (*context) return *context;
  const covey_context_options on_gpu = {.size = sizeof on_gpu,
                                        .backend = COVEY_BACKEND_CUDA,
                                        .device = gpu,
                                        .allocator = scratch_allocator(gpu)};
  return check_status(covey_context_create(gpu < 0 ? NULL : &on_gpu, context)) ? *context : NULL;
}

bool contexts_check_errors(void) {
  for (int gpu = -1; gpu < MAX_GPUS; gpu++) {
    covey_context *context = contexts[1 + gpu];
    if (!context) continue;
    covey_stream stream = NULL;
    if ((gpu >= 0 && !torch_load()) || !torch_current_stream(gpu, &stream)) return false;
    PyThreadState *thread = PyEval_SaveThread();
    const covey_status status = covey_check_errors(context, stream);
    PyEval_RestoreThread(thread);
    if (!check_status(status)) return false;
  }
  return true;
}

bool check_status(covey_status status) {
  if (status == COVEY_OK) return true;
  if (PyErr_Occurred()) return false; /* torch's, from the allocator that it lends. */
  PyObject *kind = PyExc_RuntimeError;
  if (status == COVEY_INVALID_ARGUMENT || status == COVEY_UNSUPPORTED) kind = PyExc_ValueError;
  if (status == COVEY_OUT_OF_MEMORY) kind = PyExc_MemoryError;
  PyErr_Format(kind, "%s", covey_last_error());
  return false;
}
