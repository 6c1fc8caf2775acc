#include "cpu/parallel.h"

#include <fenv.h>

#include "cpu/context.h"

/* Less work than this does not pay for handing it to another thread. */
enum { LEAST_COST_OF_A_WORKER = 15000, RANGES_FOR_A_WORKER = 4 };

/* The lender's threads did not survive the fork, and some runtimes would wait for them for ever. */
static bool uses_lent_threads(const covey_cpu_context *cpu) {
  return cpu->lent.run && covey_fork_depth() == 0;
}

static int32_t most_workers(const covey_context *context) {
  const covey_cpu_context *cpu = (const covey_cpu_context *)context;
  const int32_t offered =
      uses_lent_threads(cpu) ? cpu->lent.count(cpu->lent.user) : cpu->pool.processors;
  return offered < 1 ? 1 : (int32_t)covey_min(offered, cpu->max_threads);
}

int32_t covey_cpu_workers_for(const covey_context *context, double cost) {
  const double worthwhile = cost / LEAST_COST_OF_A_WORKER;
  if (worthwhile < 2) return 1;
  const int32_t most = most_workers(context);
  return worthwhile < most ? (int32_t)worthwhile : most;
}

typedef struct callers_job {
  void (*work)(void *job, int32_t worker);
  void *job;
  fenv_t modes;
} callers_job;

/* Each thread rounds and flushes subnormals in its own way. Workers must agree on both, not only
 * for the results' bits but to work out the same costs when they share out a job. */
static void work_in_callers_modes(void *job, int32_t worker) {
  const callers_job *given = job;
  fenv_t own;
  fegetenv(&own);
  fesetenv(&given->modes);
  given->work(given->job, worker);
  fesetenv(&own);
}

void covey_cpu_run(covey_context *context, int32_t workers, void (*work)(void *job, int32_t worker),
                   void *job) {
  if (workers == 1) {
    work(job, 0);
    return;
  }
  covey_cpu_context *cpu = (covey_cpu_context *)context;
  callers_job given = {.work = work, .job = job};
  fegetenv(&given.modes);
  if (uses_lent_threads(cpu)) {
    cpu->lent.run(cpu->lent.user, workers, work_in_callers_modes, &given);
  } else {
    covey_cpu_pool_run(&cpu->pool, workers, work_in_callers_modes, &given);
  }
}

typedef struct ranges {
  void (*work)(void *job, int64_t first, int64_t end);
  void *job;
  int64_t count, length;
  _Atomic int64_t next;
} ranges;

static void take_ranges(void *job, int32_t worker) {
  (void)worker;
  ranges *all = job;
  for (int64_t first; (first = atomic_fetch_add(&all->next, all->length)) < all->count;)
    all->work(all->job, first, covey_min(first + all->length, all->count));
}

void covey_cpu_for_ranges(covey_context *context, int64_t count, int64_t cost_of_each,
                          void (*work)(void *job, int64_t first, int64_t end), void *job) {
  if (count <= 0) return;
  const int64_t workers =
      covey_min(count, covey_cpu_workers_for(context, (double)count * (double)cost_of_each));
  const int64_t parts = workers == 1 ? 1 : workers * RANGES_FOR_A_WORKER;
  ranges all = {work, job, count, covey_ceil_div(count, parts), 0};
  covey_cpu_run(context, (int32_t)workers, take_ranges, &all);
}
