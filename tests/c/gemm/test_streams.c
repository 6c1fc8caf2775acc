/* Plans and tables on several streams and threads at once. */
#include <pthread.h>

#include "support/check.h"
#include "support/cuda.h"
#include "support/gemm/tally.h"

enum { RIVALS = 16, THREADS = 4, ROUNDS = 300, REPLAYS = 1000 };

/* Overwrites whichever blocks the pool thinks free, with tables that would spoil the count. */
static void churn(const tally *t, covey_stream stream) {
  covey_plan *rivals[RIVALS];
  for (int i = 0; i < RIVALS; i++) rivals[i] = tally_plan(t, 1000, stream);
  for (int i = 0; i < RIVALS; i++) covey_plan_destroy(rivals[i]);
}

static void queued_runs_keep_their_problems(const device *on, bool stream_goes_first) {
  tally t;
  tally_open(&t, on);
  device slow = with_new_stream(*on);
  cudaEvent_t done = NULL;
  REQUIRE_CUDA(cudaEventCreateWithFlags(&done, cudaEventDisableTiming));
  covey_plan *plan = tally_plan(&t, 1, on->stream);
  REQUIRE_OK(covey_plan_run(plan, on->stream));
  CHECK(tally_is(&t, 1));

  gate *closed = gate_close(&slow);
  REQUIRE_OK(covey_plan_run(plan, slow.stream));
  tally_rebind(&t, plan, 10, on->stream);
  REQUIRE_OK(covey_plan_run(plan, slow.stream));
  tally_rebind(&t, plan, 100, slow.stream); /* This copy is held up too. */
  REQUIRE_OK(covey_plan_run(plan, slow.stream));
  REQUIRE_CUDA(cudaEventRecord(done, slow.stream));
  if (stream_goes_first) REQUIRE_CUDA(cudaStreamDestroy(slow.stream));
  tally_rebind(&t, plan, 1000, on->stream);
  covey_plan_destroy(plan);
  churn(&t, on->stream);
  CHECK_THAT(gate_open(closed), "a call waited for a stream");

  REQUIRE_CUDA(cudaStreamWaitEvent(on->stream, done, 0));
  CHECK_THAT(tally_is(&t, 112), "the above, with the stream %s",
             stream_goes_first ? "gone" : "alive");
  if (!stream_goes_first) REQUIRE_CUDA(cudaStreamDestroy(slow.stream));
  REQUIRE_CUDA(cudaEventDestroy(done));
  tally_close(&t);
}

static void a_run_waits_for_the_copy(const device *on) {
  tally t;
  tally_open(&t, on);
  churn(&t, on->stream);
  device_finish(on);
  device slow = with_new_stream(*on);
  gate *closed = gate_close(&slow);
  covey_plan *plan = tally_plan(&t, 3, slow.stream);
  REQUIRE_CUDA(cudaStreamDestroy(slow.stream));
  REQUIRE_OK(covey_plan_run(plan, on->stream));
  covey_plan_destroy(plan);
  CHECK_THAT(gate_open(closed), "a call waited for a stream");
  CHECK(tally_is(&t, 3));
  tally_close(&t);
}

typedef struct worker {
  pthread_t thread;
  device on;
  tally own;
  covey_gemm_problem *table; /* Adds 100. */
  covey_plan *shared;
  const tally_records *shared_records;
} worker;

/* Each round adds 1111. */
static void *work(void *argument) {
  const worker *w = argument;
  const device *on = &w->on;
  const covey_gemm_options *options = &w->own.list.options;
  tally_records records = tally_adding(&w->own, 1000);
  for (int round = 0; round < ROUNDS; round++) {
    covey_plan *plan = tally_plan(&w->own, 1, on->stream);
    REQUIRE_OK(covey_plan_run(plan, on->stream));
    tally_rebind(&w->own, plan, 10, on->stream);
    REQUIRE_OK(covey_plan_run(plan, on->stream));
    covey_plan_destroy(plan);
    REQUIRE_OK(covey_gemm_table(on->context, options, w->table, TALLY_PROBLEMS, NULL, COVEY_INT32,
                                on->stream));
    REQUIRE_OK(covey_gemm(on->context, options, records.problems, TALLY_PROBLEMS, on->stream));
    REQUIRE_OK(covey_plan_run(w->shared, on->stream));
    if (round % 7 == 0)
      REQUIRE_OK(
          covey_plan_rebind(w->shared, w->shared_records->problems, TALLY_PROBLEMS, on->stream));
  }
  return NULL;
}

static void threads_beside_a_graph(const device *on) {
  tally replayed, common;
  tally_open(&replayed, on);
  tally_open(&common, on);
  covey_plan *captured = tally_plan(&replayed, 1, on->stream);
  capture_begin(on);
  REQUIRE_OK(covey_plan_run(captured, on->stream));
  cudaGraphExec_t graph = capture_end(on);
  covey_plan_destroy(captured);

  /* All threads run and rebind this plan. It adds nothing up, so its runs may overlap. */
  tally_records sevens = tally_adding(&common, 7);
  for (int i = 0; i < TALLY_PROBLEMS; i++) sevens.problems[i].beta = 0;
  covey_plan *shared = NULL;
  REQUIRE_OK(covey_plan_create(on->context, &common.list.options, sevens.problems, TALLY_PROBLEMS,
                               on->stream, &shared));

  worker workers[THREADS];
  for (worker *w = workers; w < workers + THREADS; w++) {
    *w = (worker){.on = with_new_stream(*on), .shared = shared, .shared_records = &sevens};
    tally_open(&w->own, &w->on);
    tally_records records = tally_adding(&w->own, 100);
    w->table = device_copy_of(on, &records, sizeof records);
  }
  for (worker *w = workers; w < workers + THREADS; w++)
    if (pthread_create(&w->thread, NULL, work, w) != 0) give_up("no thread");
  for (int replay = 0; replay < REPLAYS; replay++) REQUIRE_CUDA(cudaGraphLaunch(graph, on->stream));
  for (worker *w = workers; w < workers + THREADS; w++) pthread_join(w->thread, NULL);
  covey_plan_destroy(shared);

  for (worker *w = workers; w < workers + THREADS; w++) {
    CHECK_THAT(tally_is(&w->own, 1111 * ROUNDS), "the above, on thread %d", (int)(w - workers));
    on->memory->release(w->table);
    tally_close(&w->own);
    REQUIRE_CUDA(cudaStreamDestroy(w->on.stream));
  }
  CHECK(tally_is(&replayed, REPLAYS));
  CHECK(tally_is(&common, 7));
  REQUIRE_OK(covey_check_errors(on->context, on->stream));
  REQUIRE_CUDA(cudaGraphExecDestroy(graph));
  tally_close(&replayed);
  tally_close(&common);
}

int main(int argc, char **argv) {
  device on = gpu_from_arguments(argc, argv);
  queued_runs_keep_their_problems(&on, false);
  queued_runs_keep_their_problems(&on, true);
  a_run_waits_for_the_copy(&on);
  threads_beside_a_graph(&on);
  device_close(&on);
  return check_summary();
}
