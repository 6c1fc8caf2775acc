/* The C library's contexts and statuses, as Python sees them. */
#ifndef COVEY_PYTHON_CONTEXTS_H
#define COVEY_PYTHON_CONTEXTS_H

#include <Python.h>
#include <covey.h>
#include <stdbool.h>

/* The context for a GPU, or for the CPU and its present threads if `gpu` is -1. Made on first use,
 * and valid for the life of the process. */
covey_context *context_for(int gpu);

/* Comes before torch is asked for a GPU's memory or stream: in a forked child, torch may wait for
 * ever on its allocator's lock. */
static inline bool check_device_usable(int gpu) { return gpu < 0 || context_for(gpu); }

/* covey_check_errors for each context made so far, on its device's current stream. */
bool contexts_check_errors(void);

/* Raises the exception that matches a failure, with the library's message. */
bool check_status(covey_status status);

#endif
