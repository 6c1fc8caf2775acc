/* Running a job on a CPU context's threads, lent or its own. */
#ifndef COVEY_CPU_PARALLEL_H
#define COVEY_CPU_PARALLEL_H

#include "covey.h"

/* Calls work(job, first, end) on ranges that together cover 0 up to `count` once, in any order and
 * on any threads. The cost is in rough nanoseconds. A small whole stays on the calling thread. */
void covey_cpu_for_ranges(covey_context *context, int64_t count, int64_t cost_of_each,
                          void (*work)(void *job, int64_t first, int64_t end), void *job);

/* How many are worth starting for this many nanoseconds of work. */
int32_t covey_cpu_workers_for(const covey_context *context, double cost);

/* As covey_threads.run, with each worker in the caller's floating-point modes. */
void covey_cpu_run(covey_context *context, int32_t workers, void (*work)(void *job, int32_t worker),
                   void *job);

#endif
