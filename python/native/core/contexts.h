/* The C library's contexts and statuses, and what surrounds a call that gives one work. */
#ifndef COVEY_PYTHON_CONTEXTS_H
#define COVEY_PYTHON_CONTEXTS_H

#include "native/core/torch_public.h"

/* The context for a GPU, or for the CPU and its present threads if `gpu` is -1. Made on first use,
 * and valid for the life of the process. */
covey_context *context_for(int gpu);

/* Comes before torch is asked for a GPU's memory or stream: in a forked child, torch may wait for
 * ever on its allocator's lock. */
static inline bool check_device_usable(int gpu) { return gpu < 0 || context_for(gpu); }

/* covey_check_errors for each context made so far, on its device's current stream. */
bool contexts_check_errors(void);

/* Raises the exception that matches a failure, with the library's message. */
__attribute__((cold)) void raise_status(covey_status status);

static inline bool check_status(covey_status status) {
  if (status != COVEY_OK) raise_status(status);
  return status == COVEY_OK;
}

/* How many forks lie between the process that imported covey and this one. */
unsigned process_fork_depth(void);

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

static inline bool launch_end(const launch_site *site, covey_status status) {
  PyEval_RestoreThread(site->thread);
  return check_status(status);
}

#endif
