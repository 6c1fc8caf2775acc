/* The CPU's threads, lent and its own: the same bits from any number, callers, and forks. */
#include <dirent.h>
#include <fenv.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cpu/instruction_sets.h"
#include "cpu/parallel.h"
#include "support/cpu_work.h"

static const covey_threads own = {0};
static float *expected; /* From one thread and the default kernel. */

/* Lends a new thread for each worker. */
typedef struct lender {
  int32_t offered, runs, most_workers;
} lender;

typedef struct errand {
  void (*work)(void *job, int32_t worker);
  void *job;
  int32_t worker;
  pthread_t thread;
} errand;

static int32_t count_offered(void *user) { return ((lender *)user)->offered; }

static void *run_errand(void *argument) {
  const errand *task = argument;
  task->work(task->job, task->worker);
  return NULL;
}

static void run_lent(void *user, int32_t workers, void (*work)(void *, int32_t), void *job) {
  lender *from = user;
  from->runs++;
  if (workers > from->most_workers) from->most_workers = workers;
  errand *tasks = must_allocate((size_t)workers, sizeof *tasks);
  for (int32_t at = workers - 1; at >= 0; at--) {
    tasks[at] = (errand){.work = work, .job = job, .worker = at};
    if (pthread_create(&tasks[at].thread, NULL, run_errand, &tasks[at])) give_up("no thread");
  }
  for (int32_t at = 0; at < workers; at++) pthread_join(tasks[at].thread, NULL);
  free(tasks);
}

static covey_threads lent_by(lender *from) {
  return (covey_threads){count_offered, run_lent, from};
}

static void test_any_count_gives_the_same_bits(covey_dtype dtype) {
  draw_work_inputs(dtype);
  static const int32_t counts[] = {2, 3, 16, 37};
  lender from = {0};
  covey_context *context = context_with(lent_by(&from), 0);
  const char *kernel = NULL;
  for (int32_t index = 0; (kernel = covey_kernel_name(context, dtype, index)); index++) {
    if (dtype != COVEY_F32 && !covey_cpu_instruction_set_at(dtype, index)->pairs) break;
    from = (lender){.offered = 0}; /* Which counts as 1. */
    float *alone = work_results(context, kernel);
    CHECK(from.runs == 0);
    for (int64_t at = 0; at < COUNT_OF(counts); at++) {
      from = (lender){.offered = counts[at]};
      CHECK_THAT(work_gives(context, kernel, alone), "%s on %d threads", kernel, counts[at]);
      CHECK(from.most_workers > 1 && from.most_workers <= counts[at]);
    }
    free(alone);
  }
  covey_context_destroy(context);
}

/* Stands for one lent thread that rounds to nearest, and takes the last worker first. */
static void run_in_turn(void *user, int32_t workers, void (*work)(void *, int32_t), void *job) {
  ((lender *)user)->runs++;
  const int callers_rounding = fegetround();
  fesetround(FE_TONEAREST);
  while (workers-- > 0) work(job, workers);
  CHECK(fegetround() == FE_TONEAREST);
  fesetround(callers_rounding);
}

static void test_workers_round_as_the_caller_does(void) {
  lender from = {.offered = 5};
  covey_context *alone = context_with(own, 1), *with_own = context_with(own, 0),
                *in_turn = context_with((covey_threads){count_offered, run_in_turn, &from}, 0);
  CHECK(work_gives(in_turn, NULL, expected) && from.runs > 0);
  CHECK(work_gives(with_own, NULL, expected)); /* So its threads start before the change. */
  fesetround(FE_TOWARDZERO);
  CHECK(!work_gives(alone, NULL, expected));
  float *truncated = work_results(alone, NULL);
  CHECK(work_gives(in_turn, NULL, truncated));
  CHECK(work_gives(with_own, NULL, truncated));
  fesetround(FE_TONEAREST);
  CHECK(work_gives(with_own, NULL, expected));
  free(truncated);
  covey_context_destroy(in_turn);
  covey_context_destroy(with_own);
  covey_context_destroy(alone);
}

static void test_limits(void) {
  lender from = {.offered = 8};
  covey_context *context = context_with(lent_by(&from), 3);
  float d[64];
  const covey_gemm_problem small = {.m = 8,
                                    .n = 8,
                                    .k = 8,
                                    .alpha = 1,
                                    .a = {work_inputs, 8, 1},
                                    .b = {work_inputs, 8, 1},
                                    .d = {d, 8, 1}};
  const covey_gemm_options options = {.size = sizeof options, .dtype = COVEY_F32};
  REQUIRE_OK(covey_gemm(context, &options, &small, 1, NULL));
  CHECK(from.runs == 0);
  CHECK(work_gives(context, NULL, expected) && from.most_workers == 3);
  CHECK(strstr(covey_context_description(context), "lent threads"));
  covey_context_destroy(context);

  covey_context_options where = {.size = sizeof where, .threads = {.run = run_lent}};
  CHECK(covey_context_create(&where, &context) == COVEY_INVALID_ARGUMENT);
  CHECK(strstr(covey_last_error(), "options.threads needs both"));
  where = (covey_context_options){.size = sizeof where, .max_threads = -2};
  CHECK(covey_context_create(&where, &context) == COVEY_INVALID_ARGUMENT);
  CHECK(strstr(covey_last_error(), "max_threads is negative: -2"));
}

enum { RANGE = 1000, CALLERS = 4 };

typedef struct visits {
  covey_context *context;
  atomic_int counts[RANGE];
} visits;

static void visit(void *job, int64_t first, int64_t end) {
  for (; first < end; first++) ((visits *)job)->counts[first]++;
}

static void visit_all_for_each(void *job, int64_t first, int64_t end) {
  for (; first < end; first++)
    covey_cpu_for_ranges(((visits *)job)->context, RANGE, 1000, visit, job);
}

static void test_nested_calls(void) {
  visits job = {.context = context_with(own, 0)};
  covey_cpu_for_ranges(job.context, 7, 1000000, visit_all_for_each, &job);
  for (int at = 0; at < RANGE && CHECK(job.counts[at] == 7);) at++;
  covey_context_destroy(job.context);
}

static void *call_often(void *context) {
  for (int round = 0; round < 3; round++) {
    if (!work_gives(context, NULL, expected)) return NULL;
  }
  return context;
}

static void test_many_callers(void) {
  covey_context *context = context_with(own, 0);
  pthread_t callers[CALLERS];
  for (int at = 0; at < CALLERS; at++) {
    if (pthread_create(&callers[at], NULL, call_often, context)) give_up("no thread");
  }
  for (int at = 0; at < CALLERS; at++) {
    void *all_right = NULL;
    pthread_join(callers[at], &all_right);
    CHECK(all_right);
  }
  covey_context_destroy(context);
}

/* Its workers wait for each other, so each needs a thread to itself. */
typedef struct meeting {
  pthread_barrier_t all_here;
  atomic_int with_signals_blocked;
} meeting;

static void meet(void *job, int32_t worker) {
  (void)worker;
  meeting *m = job;
  sigset_t blocked;
  pthread_sigmask(SIG_BLOCK, NULL, &blocked);
  m->with_signals_blocked += sigismember(&blocked, SIGINT);
  pthread_barrier_wait(&m->all_here);
}

static bool own_threads_meet(covey_context *context, int32_t workers) {
  meeting m = {.with_signals_blocked = 0};
  pthread_barrier_init(&m.all_here, NULL, (unsigned)workers);
  covey_cpu_run(context, workers, meet, &m);
  pthread_barrier_destroy(&m.all_here);
  return m.with_signals_blocked == workers - 1;
}

static int threads_in_process(void) {
  DIR *tasks = opendir("/proc/self/task");
  if (!tasks) give_up("cannot list this process's threads");
  int count = 0;
  for (const struct dirent *task; (task = readdir(tasks));) count += task->d_name[0] != '.';
  closedir(tasks);
  return count;
}

static void test_own_threads_start_wake_and_end(void) {
  const int before = threads_in_process();
  covey_context *context = context_with(own, 0);
  CHECK(threads_in_process() <= before);
  static const int32_t counts[] = {3, 6, 2, 6, 4};
  for (int64_t at = 0; at < COUNT_OF(counts); at++) {
    CHECK(own_threads_meet(context, counts[at]));
    if (at % 2) usleep(5000); /* For them to fall asleep. */
  }
  covey_context_destroy(context);
  while (threads_in_process() > before)
    usleep(1000); /* A joined thread is listed a little longer. */
}

typedef struct parent {
  covey_context *with_own, *with_lent;
  lender from;
} parent;

/* It runs as worker 0, so the child inherits a pool that is held and busy. */
static void fork_and_check(void *job, int32_t worker) {
  parent *p = job;
  if (worker != 0) return;
  const pid_t child = fork();
  if (child == 0) {
    alarm(120);
    p->from.runs = 0;
    const bool works = work_gives(p->with_own, NULL, expected) &&
                       own_threads_meet(p->with_own, 3) &&
                       work_gives(p->with_lent, NULL, expected) && p->from.runs == 0;
    covey_context_destroy(p->with_own);
    covey_context_destroy(p->with_lent);
    _exit(!works);
  }
  int status = -1;
  CHECK(waitpid(child, &status, 0) == child && status == 0);
}

static void test_fork(void) {
  parent p = {.with_own = context_with(own, 0), .from = {.offered = 4}};
  p.with_lent = context_with(lent_by(&p.from), 0);
  covey_cpu_run(p.with_own, 3, fork_and_check, &p);
  CHECK(work_gives(p.with_own, NULL, expected));
  CHECK(work_gives(p.with_lent, NULL, expected) && p.from.runs > 0);
  covey_context_destroy(p.with_own);
  covey_context_destroy(p.with_lent);
}

/* Some emulators and sanitisers cannot start threads in a forked child: hence --no-fork. */
int main(int argc, char **argv) {
  alarm(600); /* A lost wake-up is a hang. */
  draw_work_inputs(COVEY_F32);
  covey_context *alone = context_with(own, 1);
  expected = work_results(alone, NULL);
  CHECK(strstr(covey_context_description(alone), ", 1 thread"));
  covey_context_destroy(alone);
  test_any_count_gives_the_same_bits(COVEY_F16);
  test_any_count_gives_the_same_bits(COVEY_BF16);
  test_any_count_gives_the_same_bits(COVEY_F32); /* Last, since the rest use its inputs. */
  test_workers_round_as_the_caller_does();
  test_limits();
  test_nested_calls();
  test_many_callers();
  test_own_threads_start_wake_and_end();
  if (argc < 2 || strcmp(argv[1], "--no-fork") != 0) test_fork();
  free(expected);
  return check_summary();
}
