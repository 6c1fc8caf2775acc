/* Holds the fake driver's launches to a list, as they run. */
#ifndef TESTS_WATCH_H
#define TESTS_WATCH_H

#include "cuda/context.h"
#include "support/device.h"
#include "support/without_gpu/coverage.h"
#include "support/without_gpu/fake_driver.h"

typedef struct trace {
  int sm90, staged, generic, adding, parameter_bytes; /* The last is a sum. */
} trace;

void watch_begin(const paper_list *list, CUstream stream);

/* Checks that the launches since then computed the list once, and on the kernels in `names`
 * unless that is null. */
trace watch_end(const char *const *names);

/* A context on GPU 0 of the fake driver. */
covey_context *open_fake_gpu(void);

/* The same on a fresh driver of 132 multiprocessors, with the lender's scratch if `lends`. */
device open_fake_device(int capability, void (*watcher)(const fake_launch *launch), CUstream stream,
                        bool lends);

#endif
