/* Runs a series of jobs so that one that crashes, or ruins the GPU's context, stops no other. */
#ifndef TESTS_SUPERVISE_H
#define TESTS_SUPERVISE_H

#include <stdint.h>

typedef struct progress {
  int64_t next_job; /* Raised before a job starts, so that a successor skips it. */
  int64_t failures;
  char doing[2048]; /* Shown if the worker dies. Empty between jobs. */
} progress;

/* Calls `worker` in a child process, and again in a new one each time it dies in a job. The caller
 * must not have touched CUDA. Returns main's exit code. */
int supervise(void (*worker)(const void *argument, progress *state), const void *argument);

#endif
