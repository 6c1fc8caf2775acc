/* covey's own threads, which start when a call first needs them. */
#ifndef COVEY_CPU_POOL_H
#define COVEY_CPU_POOL_H

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>

#include "covey.h"

enum { COVEY_CPU_MOST_THREADS = 1024 };

typedef struct covey_cpu_pool {
  int32_t processors;
  /* 0, or 1 + the fork depth of the caller that has the pool: a holder in a parent holds nothing.
   */
  atomic_uint holder;

  /* The holder's. All from here on is valid only if `set_up` is 1 + this process's fork depth. */
  unsigned set_up;
  int32_t started;
  void (*work)(void *job, int32_t worker);
  void *job;

  atomic_int unclaimed, unfinished; /* Of the job's workers, the caller apart. */
  atomic_bool stopping;
  pthread_mutex_t lock;
  pthread_cond_t posted, finished;
  pthread_t threads[COVEY_CPU_MOST_THREADS];
} covey_cpu_pool;

/* For a zeroed pool. */
void covey_cpu_pool_open(covey_cpu_pool *pool);

/* As covey_threads.run. The caller itself does what no thread takes up, which is everything while
 * another call has the pool, or if no thread can be started. */
void covey_cpu_pool_run(covey_cpu_pool *pool, int32_t workers,
                        void (*work)(void *job, int32_t worker), void *job);

void covey_cpu_pool_close(covey_cpu_pool *pool);

#endif
