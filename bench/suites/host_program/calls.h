/* The calls whose host time is measured. */
#ifndef BENCH_HOST_CALLS_H
#define BENCH_HOST_CALLS_H

#include "workload.h"

typedef struct timed_call {
  const char *name;
  const char *(*make)(workload *w); /* Returns null, or why it failed. */
  /* Names each problem's kernel. Null where no target depends on them. */
  covey_status (*explain)(const workload *w, const char **kernels);
  bool computes;       /* It writes the outputs. */
  bool walks_the_list; /* Its host time grows with the list, so long lists take short bursts. */
} timed_call;

enum { CALL_COUNT = 8 };
extern const timed_call timed_calls[CALL_COUNT];

/* Makes the plan that "rebind" and "run" use. If this fails, so do they. */
const char *prepare_calls(workload *w);

/* Destroys the plans that a burst has made. */
void tidy_after_burst(workload *w);

#endif
