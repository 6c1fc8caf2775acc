#include "support/parallel.h"

#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdbool.h>

enum { MOST_THREADS = 16 };

static struct {
  int helpers;
  sem_t start, done;
  void (*body)(void *, int64_t);
  void *argument;
  int64_t count;
  atomic_int_fast64_t next;
} pool;

static _Thread_local bool inside_body;

static void work(void) {
  inside_body = true;
  /* Neighbouring tasks often write to the same cache lines, so a thread takes several in a row. */
  int64_t run = pool.count / (4 * (pool.helpers + 1)) + 1;
  for (int64_t first; (first = atomic_fetch_add(&pool.next, run)) < pool.count;)
    for (int64_t i = first; i < first + run && i < pool.count; i++) pool.body(pool.argument, i);
  inside_body = false;
}

static void wait_for(sem_t *semaphore) {
  while (sem_wait(semaphore) != 0) continue;
}

static void *serve(void *unused) {
  for (;;) {
    wait_for(&pool.start);
    work();
    sem_post(&pool.done);
  }
  return unused;
}

static void start_helpers(void) {
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) != 0) return;
  sem_init(&pool.start, 0, 0);
  sem_init(&pool.done, 0, 0);
  for (int i = 1; i < CPU_COUNT(&cores) && i < MOST_THREADS; i++) {
    pthread_t thread;
    pool.helpers += pthread_create(&thread, NULL, serve, NULL) == 0;
  }
}

void parallel_for(int64_t count, void (*body)(void *, int64_t), void *argument) {
  if (inside_body || count < 2) {
    for (int64_t i = 0; i < count; i++) body(argument, i);
    return;
  }
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, start_helpers);
  pool.body = body;
  pool.argument = argument;
  pool.count = count;
  pool.next = 0;
  int64_t helpers = count - 1 < pool.helpers ? count - 1 : pool.helpers;
  for (int64_t i = 0; i < helpers; i++) sem_post(&pool.start);
  work();
  for (int64_t i = 0; i < helpers; i++) wait_for(&pool.done);
}
