/* What surrounds a call that gives the library work. */
#ifndef COVEY_PYTHON_LAUNCH_H
#define COVEY_PYTHON_LAUNCH_H

#include "contexts.h"
#include "torch_public.h"

typedef struct launch_site {
  covey_context *context;
  covey_stream stream;
  PyThreadState *thread;
} launch_site;

/* Finds the device's context and current stream. On success the GIL is released until launch_end: a
 * GPU launch can block too, when the stream's queue is full. */
static inline bool launch_begin(int gpu, launch_site *site) {
  site->context = context_for(gpu);
  if (!site->context || !torch_current_stream(gpu, &site->stream)) return false;
  site->thread = PyEval_SaveThread();
  return true;
}

static inline bool launch_end(const launch_site *site, covey_status status) {
  PyEval_RestoreThread(site->thread);
  return check_status(status);
}

#endif
