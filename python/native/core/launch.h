/* What surrounds a call that gives the library work. */
#ifndef COVEY_PYTHON_LAUNCH_H
#define COVEY_PYTHON_LAUNCH_H

#include "native/core/contexts.h"
#include "native/core/torch_public.h"

typedef struct launch_site {
  covey_context *context;
  covey_stream stream;
  PyThreadState *thread;
} launch_site;

/* Releases the GIL until the launch ends: a GPU launch can block too, when the stream's queue is
 * full. */
static inline launch_site launch_begin_at(covey_context *context, covey_stream stream) {
  return (launch_site){context, stream, PyEval_SaveThread()};
}

/* The same, after finding the device's context and current stream. */
static inline bool launch_begin(int gpu, launch_site *site) {
  covey_context *context = context_for(gpu);
  covey_stream stream = NULL;
  if (!context || !torch_current_stream(gpu, &stream)) return false;
  *site = launch_begin_at(context, stream);
  return true;
}

/* check_status for a failure, with the library's names for the arguments put into Python's. */
bool launch_refuse(covey_status status, bool has_lists);

static inline bool launch_end(const launch_site *site, covey_status status) {
  PyEval_RestoreThread(site->thread);
  return status == COVEY_OK || launch_refuse(status, false);
}

static inline bool launch_end_of_lists(const launch_site *site, covey_status status) {
  PyEval_RestoreThread(site->thread);
  return status == COVEY_OK || launch_refuse(status, true);
}

#endif
