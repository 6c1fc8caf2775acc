#define _GNU_SOURCE /* sched_getaffinity */
#include "cpu/pool.h"

#include <sched.h>
#include <signal.h>
#include <time.h>
#include <unistd.h>

#include "core/backend.h"
#include "core/inline.h"
#include "cpu/quota.h"

/* Long enough to bridge the gap between two calls, since waking takes about as long. */
enum { SPIN_NANOSECONDS = 100000, SPINS_BETWEEN_YIELDS = 128 };

enum { EVERYONE = -1 };

static unsigned this_process(void) { return covey_fork_depth() + 1; }

static int64_t nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

static void relax(void) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("yield");
#endif
}

static bool is_needed(covey_cpu_pool *pool) { return pool->unclaimed > 0 || pool->stopping; }

static bool is_finished(covey_cpu_pool *pool) { return pool->unfinished == 0; }

static void wait_until(covey_cpu_pool *pool, bool (*holds)(covey_cpu_pool *),
                       pthread_cond_t *change) {
  const int64_t deadline = nanoseconds() + SPIN_NANOSECONDS;
  do {
    for (int spin = 0; spin < SPINS_BETWEEN_YIELDS; ++spin) {
      if (holds(pool)) return;
      relax();
    }
    sched_yield(); /* The thread that is waited for may need this processor. */
  } while (nanoseconds() < deadline);
  pthread_mutex_lock(&pool->lock);
  while (!holds(pool)) pthread_cond_wait(change, &pool->lock);
  pthread_mutex_unlock(&pool->lock);
}

/* Passing through the lock, so that no waiter is between its last look and its sleep. */
static void announce(covey_cpu_pool *pool, pthread_cond_t *change, int32_t waiters) {
  pthread_mutex_lock(&pool->lock);
  pthread_mutex_unlock(&pool->lock);
  if (waiters == EVERYONE) {
    pthread_cond_broadcast(change);
  } else {
    while (waiters-- > 0) pthread_cond_signal(change);
  }
}

static void work_while_unclaimed(covey_cpu_pool *pool) {
  for (int worker = pool->unclaimed; worker > 0;) {
    if (!atomic_compare_exchange_weak(&pool->unclaimed, &worker, worker - 1)) continue;
    pool->work(pool->job, worker);
    if (atomic_fetch_sub(&pool->unfinished, 1) == 1) announce(pool, &pool->finished, 1);
    worker = pool->unclaimed;
  }
}

static void *serve(void *argument) {
  covey_cpu_pool *pool = argument;
  while (!pool->stopping) {
    work_while_unclaimed(pool);
    wait_until(pool, is_needed, &pool->posted);
  }
  return NULL;
}

static void start_threads(covey_cpu_pool *pool, int32_t wanted) {
  if (pool->set_up != this_process()) {
    pool->set_up = this_process();
    pool->started = 0;
    pool->unclaimed = 0;
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->posted, NULL);
    pthread_cond_init(&pool->finished, NULL);
  }
  if (pool->started >= wanted) return;
  /* Threads inherit the mask, and the program's signals belong on its own threads. */
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  while (pool->started < wanted &&
         !pthread_create(&pool->threads[pool->started], NULL, serve, pool))
    ++pool->started;
  pthread_sigmask(SIG_SETMASK, &before, NULL);
}

void covey_cpu_pool_open(covey_cpu_pool *pool) {
  cpu_set_t allowed;
  const long count = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                         ? CPU_COUNT(&allowed)
                         : sysconf(_SC_NPROCESSORS_ONLN);
  const int64_t quota = covey_cpu_quota("/proc/self/cgroup", "/sys/fs/cgroup");
  pool->processors = (int32_t)covey_min(covey_min(count, quota), COVEY_CPU_MOST_THREADS);
}

void covey_cpu_pool_run(covey_cpu_pool *pool, int32_t workers,
                        void (*work)(void *job, int32_t worker), void *job) {
  if (atomic_exchange(&pool->holder, this_process()) == this_process()) {
    for (int32_t worker = 0; worker < workers; ++worker) work(job, worker);
    return;
  }
  const int32_t others = workers - 1;
  start_threads(pool, others);
  pool->work = work;
  pool->job = job;
  pool->unfinished = others;
  pool->unclaimed = others;
  announce(pool, &pool->posted, others < pool->started ? others : EVERYONE);
  work(job, 0);
  work_while_unclaimed(pool);
  wait_until(pool, is_finished, &pool->finished);
  pool->holder = 0;
}

void covey_cpu_pool_close(covey_cpu_pool *pool) {
  if (pool->set_up != this_process()) return;
  pool->stopping = true;
  announce(pool, &pool->posted, EVERYONE);
  for (int32_t at = 0; at < pool->started; ++at) pthread_join(pool->threads[at], NULL);
  pthread_cond_destroy(&pool->finished);
  pthread_cond_destroy(&pool->posted);
  pthread_mutex_destroy(&pool->lock);
}
