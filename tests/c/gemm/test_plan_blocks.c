/* When a plan's memory is copied, waited for and reused, as the fake driver's streams see it. */
#include "cuda/pool.h"
#include "gemm/record.h"
#include "support/check.h"
#include "support/without_gpu/watch.h"

enum { COUNT = 5, RIVALS = 4 };

#define SLOW fake_stream(1)
#define OTHER fake_stream(2)

static covey_context *context;
static paper_list list, rival; /* They differ only in alpha, so their plans want the same blocks. */

static covey_plan *plan_of(const paper_list *problems, CUstream stream) {
  covey_plan *plan = NULL;
  if (covey_plan_create(context, &problems->options, problems->problems, problems->count, stream,
                        &plan) != COVEY_OK)
    give_up("%s", covey_last_error());
  return plan;
}

static void expect_run(covey_plan *plan, const paper_list *problems, CUstream stream) {
  watch_begin(problems, stream);
  REQUIRE_OK(covey_plan_run(plan, stream));
  watch_end(NULL);
}

static void expect_replay(const fake_queue *graph, const paper_list *problems) {
  watch_begin(problems, OTHER);
  fake_replay(graph, OTHER);
  watch_end(NULL);
}

/* Takes and overwrites every block that the pool thinks free. Returns how many it had to make. */
static int churn(int plan_count) {
  int events = fake.events; /* Each block has one. */
  covey_plan *plans[2 * RIVALS];
  for (int i = 0; i < plan_count; i++) plans[i] = plan_of(&rival, NULL);
  for (int i = 0; i < plan_count; i++) expect_run(plans[i], &rival, NULL);
  for (int i = 0; i < plan_count; i++) covey_plan_destroy(plans[i]);
  return fake.events - events;
}

static void expect_all_blocks_free(void) { CHECK(churn(fake.events) == 0); }

static void expect_on_release(const paper_list *problems, CUstream runner) {
  watch_begin(problems, runner);
  fake_hold(SLOW, false);
  watch_end(NULL);
}

static void a_queued_run_keeps_its_block(bool rebinds) {
  covey_plan *plan = plan_of(&list, OTHER);
  expect_run(plan, &list, OTHER);
  fake_hold(SLOW, true);
  REQUIRE_OK(covey_plan_run(plan, SLOW));
  expect_run(plan, &list, OTHER); /* A later run that ends first proves nothing. */
  if (rebinds) {
    REQUIRE_OK(covey_plan_rebind(plan, rival.problems, COUNT, OTHER));
    expect_run(plan, &rival, OTHER);
  }
  int calls = fake.calls + fake.queries;
  covey_plan_destroy(plan);
  CHECK(fake.calls + fake.queries == calls);
  churn(RIVALS);
  expect_on_release(&list, SLOW);
  expect_all_blocks_free();
}

static void a_queued_copy_keeps_its_block(bool runs_elsewhere) {
  fake_hold(SLOW, true);
  covey_plan *plan = plan_of(&list, SLOW);
  if (runs_elsewhere) REQUIRE_OK(covey_plan_run(plan, OTHER));
  covey_plan_destroy(plan);
  CHECK(churn(RIVALS) == RIVALS);
  if (runs_elsewhere) expect_on_release(&list, OTHER);
  fake_hold(SLOW, false);
  expect_all_blocks_free();
}

static void a_graph_keeps_its_block(bool copy_is_queued) {
  fake_hold(SLOW, copy_is_queued);
  covey_plan *plan = plan_of(&list, SLOW);
  fake_queue *graph = fake_begin_capture(OTHER);
  REQUIRE_OK(covey_plan_run(plan, OTHER));
  fake_end_capture(OTHER);
  CHECK(fake.copies == 1 && graph->count == 2 + copy_is_queued);
  REQUIRE_OK(covey_plan_rebind(plan, rival.problems, COUNT, NULL));
  covey_plan_destroy(plan);
  covey_context_destroy(context);
  context = open_fake_gpu();
  churn(RIVALS);
  if (copy_is_queued) {
    fake_replay(graph, OTHER);
    expect_on_release(&list, OTHER);
  }
  expect_replay(graph, &list);
  churn(RIVALS);
  expect_replay(graph, &list);
  fake_destroy_graph(graph);
  expect_all_blocks_free();
}

/* Neither the graph nor the plan may count on the other having run. */
static void created_in_a_capture(bool graph_runs_first) {
  churn(RIVALS);
  int copies = fake.copies;
  fake_queue *first = fake_begin_capture(OTHER);
  covey_plan *plan = plan_of(&list, OTHER);
  CHECK(fake.copies == copies && first->count == 0);
  REQUIRE_OK(covey_plan_run(plan, OTHER));
  fake_end_capture(OTHER);
  fake_queue *second = fake_begin_capture(OTHER);
  REQUIRE_OK(covey_plan_run(plan, OTHER));
  fake_end_capture(OTHER);
  if (graph_runs_first) expect_replay(second, &list);
  expect_run(plan, &list, SLOW);
  expect_run(plan, &list, OTHER);
  CHECK(fake.copies == copies + 3);
  covey_plan_destroy(plan);
  fake_destroy_graph(second);
  churn(RIVALS);
  expect_replay(first, &list);
  fake_destroy_graph(first);
  expect_all_blocks_free();
}

static void rounds_allocate_nothing(bool lags) {
  int allocations = 0;
  for (int round = 0; round < 20000; round++) {
    if (round == 100) allocations = fake.allocations;
    fake_hold(SLOW, lags && round % 10 > 0);
    covey_plan *plan = plan_of(&list, SLOW);
    REQUIRE_OK(covey_plan_run(plan, SLOW));
    REQUIRE_OK(covey_plan_rebind(plan, rival.problems, COUNT, OTHER));
    if (round % 3) REQUIRE_OK(covey_plan_run(plan, SLOW));
    covey_plan_destroy(plan);
  }
  fake_hold(SLOW, false);
  CHECK(fake.allocations == allocations);
}

static void a_failed_capture_is_refused(bool creates) {
  covey_plan *plan = creates ? NULL : plan_of(&list, OTHER);
  fake_queue *graph = fake_begin_capture(OTHER);
  graph->invalidated = true;
  covey_status status =
      creates ? covey_plan_create(context, &list.options, list.problems, COUNT, OTHER, &plan)
              : covey_plan_run(plan, OTHER);
  CHECK(status == COVEY_DRIVER_ERROR && strstr(covey_last_error(), "capture"));
  CHECK(graph->count == 0 && fake.user_objects == 0);
  covey_plan_destroy(plan);
}

/* A reset of the device frees the pool's memory, and gives the primary context a new number. */
static void later_contexts_share_the_pool(bool after_reset) {
  churn(RIVALS);
  covey_context_destroy(context);
  fake.context_id += after_reset;
  context = open_fake_gpu();
  CHECK(churn(RIVALS) == (after_reset ? RIVALS : 0));
}

static void a_plan_outlives_its_context(bool rebinds) {
  covey_plan *plan = plan_of(&list, OTHER);
  covey_context_destroy(context);
  context = NULL;
  if (rebinds) REQUIRE_OK(covey_plan_rebind(plan, rival.problems, COUNT, OTHER));
  expect_run(plan, rebinds ? &rival : &list, OTHER);
  covey_plan_destroy(plan);
}

/* Each problem has 2^28 tiles. */
static void too_many_tiles_are_refused(bool rebinds) {
  paper_list large = paper_list_of(COVEY_F32, 9, 1 << 19, 1 << 19, 8);
  large.options.kernel = "general_32x32";
  for (int64_t i = 0; i < large.count; i++) /* Each output takes 2^40 bytes. */
    large.problems[i].d.data = (void *)(uintptr_t)((i + 1) << 41);
  covey_plan *plan = NULL;
  if (rebinds) { /* With no unit stride, they get larger tiles. */
    for (int64_t i = 0; i < large.count; i++) large.problems[i].d.col_stride = -1;
    plan = plan_of(&large, OTHER);
    for (int64_t i = 0; i < large.count; i++) large.problems[i].d.col_stride = 1;
  }
  covey_status status = rebinds ? covey_plan_rebind(plan, large.problems, large.count, OTHER)
                                : covey_plan_create(context, &large.options, large.problems,
                                                    large.count, OTHER, &plan);
  CHECK(status == COVEY_UNSUPPORTED && strstr(covey_last_error(), "2^31 tiles"));
  CHECK(fake.copies == rebinds && (plan != NULL) == rebinds);
  covey_plan_destroy(plan);
  paper_list_free(&large);
}

/* A backlog is not searched block by block, and does not hide the blocks of other streams. */
static void a_backlog_stays_cheap(bool rebinds_elsewhere) {
  enum { BACKLOG = 64, LOG_OF_BACKLOG = 6 };
  fake_hold(SLOW, true);
  covey_plan *plan = plan_of(&list, SLOW);
  for (int i = 0; i < BACKLOG; i++) REQUIRE_OK(covey_plan_rebind(plan, list.problems, COUNT, SLOW));
  CHECK(fake.queries <= BACKLOG * LOG_OF_BACKLOG);
  for (int i = 0; rebinds_elsewhere && i < 10 * BACKLOG; i++)
    REQUIRE_OK(covey_plan_rebind(plan, list.problems, COUNT, OTHER));
  CHECK(fake.events <= 2 * BACKLOG + 2);
  covey_plan_destroy(plan);
  fake_hold(SLOW, false);
}

static float alphas_seen[2 * COUNT * RIVALS];
static int launches_seen;

static void note_alpha(const fake_launch *launch) {
  const covey_resident *resident = launch->parameters;
  const covey_record *record = covey_first_record((const covey_table *)resident->tables);
  if (CHECK(launches_seen < COUNT_OF(alphas_seen)))
    alphas_seen[launches_seen++] = (float)covey_unpack_record(record).alpha;
}

/* Each run still reads its own tables. One that another stream has queued keeps them to itself. */
static void a_backlog_of_rebinds_takes_little_memory(bool also_runs_elsewhere) {
  enum { REBINDS = 30, PROBLEMS = 4096 };
  paper_list many = paper_list_of(COVEY_F32, PROBLEMS, 8, 8, 8);
  fake.on_launch = note_alpha;
  launches_seen = 0;
  fake_hold(SLOW, true);
  fake_hold(OTHER, true);
  covey_plan *plan = plan_of(&many, SLOW);
  int64_t bytes_half_way = 0;
  for (int round = 0; round < REBINDS; round++) {
    if (round == REBINDS / 2) bytes_half_way = fake.allocated_bytes;
    for (int i = 0; i < PROBLEMS; i++) many.problems[i].alpha = round + 2;
    REQUIRE_OK(covey_plan_rebind(plan, many.problems, PROBLEMS, SLOW));
    REQUIRE_OK(covey_plan_run(plan, SLOW));
    if (also_runs_elsewhere && round == REBINDS / 3) REQUIRE_OK(covey_plan_run(plan, OTHER));
  }
  CHECK(fake.allocated_bytes == bytes_half_way);
  covey_plan_destroy(plan);
  fake_hold(SLOW, false);
  fake_hold(OTHER, false);
  CHECK(launches_seen == REBINDS + also_runs_elsewhere);
  for (int round = 0; round < REBINDS; round++) CHECK(alphas_seen[round] == (float)(round + 2));
  if (also_runs_elsewhere) CHECK(alphas_seen[REBINDS] == alphas_seen[REBINDS / 3]);

  const int events = fake.events;
  covey_plan *plans[REBINDS];
  for (int i = 0; i < events; i++) plans[i] = plan_of(&many, OTHER);
  CHECK_THAT(fake.events == events, "a block never became idle");
  for (int i = 0; i < events; i++) covey_plan_destroy(plans[i]);
  fake.on_launch = NULL;
  paper_list_free(&many);
}

int main(void) {
  static void (*const tests[])(bool) = {a_queued_run_keeps_its_block,
                                        a_queued_copy_keeps_its_block,
                                        a_graph_keeps_its_block,
                                        created_in_a_capture,
                                        rounds_allocate_nothing,
                                        a_failed_capture_is_refused,
                                        later_contexts_share_the_pool,
                                        a_plan_outlives_its_context,
                                        too_many_tiles_are_refused,
                                        a_backlog_stays_cheap,
                                        a_backlog_of_rebinds_takes_little_memory};
  list = paper_list_mixed(COUNT);
  rival = paper_list_mixed(COUNT);
  for (int i = 0; i < COUNT; i++) rival.problems[i].alpha = 2;
  for (int64_t i = 0; i < 2 * COUNT_OF(tests); i++) {
    int failures = check_failure_count();
    fake_reset(90, 132);
    context = open_fake_gpu();
    tests[i / 2](i % 2);
    covey_context_destroy(context);
    int pools = 0; /* Each keeps the primary context. */
    for (const covey_pool *pool = fake.table.pools; pool; pool = pool->next) pools++;
    CHECK(fake.synchronisations == 0 && fake.retains == pools && fake.user_objects == 0);
    CHECK_THAT(check_failure_count() == failures, "the above: test %d, %s", (int)(i / 2),
               i % 2 ? "true" : "false");
  }
  paper_list_free(&list);
  paper_list_free(&rival);
  return check_summary();
}
