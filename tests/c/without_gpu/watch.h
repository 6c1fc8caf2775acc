/* Holds the fake driver's launches to a list, as they run. */
#ifndef TESTS_WATCH_H
#define TESTS_WATCH_H

#include "cuda/context.h"
#include "without_gpu/coverage.h"
#include "without_gpu/fake_driver.h"

typedef struct trace {
  int wide, general, parameter_bytes; /* The last is a sum. */
} trace;

void watch_begin(const paper_list *list, CUstream stream);

/* Checks that the launches since then computed the list once, and on the kernels in `names`
 * unless that is null. */
trace watch_end(const char *const *names);

/* A context on GPU 0 of the fake driver. */
covey_context *open_fake_gpu(void);

#endif
