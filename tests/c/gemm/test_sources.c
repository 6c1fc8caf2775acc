/* What plans and tables add to lists, one call after another on one stream. */
#include "support/check.h"
#include "support/gemm/chain.h"
#include "support/gemm/draw.h"
#include "support/gemm/tally.h"

static const list_shape mixed = {"mixed", 10, 30, 100, 100, 1, 450, 450, 450};
static const list_shape small = {"small", 10, 30, 50, 50, 0, 0, 0, 0};

static void expect_run(covey_plan *plan, gemm_list *list) {
  const arena *memory = list->memory;
  gemm_list_fill(list);
  arena_upload(memory);
  REQUIRE_OK(covey_plan_explain(plan, list->kernels, list->count));
  REQUIRE_OK(covey_plan_run(plan, memory->device->stream));
  device_finish(memory->device);
  arena_download(memory, memory->after);
  CHECK(gemm_list_verify(list));
}

/* Only the sizes stay. The context and the first records are gone before the first run. */
static void rebinds_to_any_layout(const device *on, covey_dtype dtype) {
  rng r = {dtype};
  arena first = {.device = on}, other = {.device = on};
  gemm_list model = gemm_list_draw(&first, &r, on->backend ? &mixed : &small, dtype, NULL);
  covey_context *context = device_new_context(on);
  covey_plan *plan = NULL;
  REQUIRE_OK(
      covey_plan_create(context, &model.options, model.problems, model.count, on->stream, &plan));
  covey_context_destroy(context);
  memset(model.problems, 0xff, (size_t)model.count * sizeof *model.problems);
  expect_run(plan, &model);
  for (int round = 0; round < 4; round++) {
    gemm_list list = gemm_list_draw_like(&other, &r, &model);
    REQUIRE_OK(covey_plan_rebind(plan, list.problems, list.count, on->stream));
    expect_run(plan, &list);
    gemm_list_free(&list);
  }
  covey_plan_destroy(plan);
  gemm_list_free(&model);
  arena_free(&first);
  arena_free(&other);
}

static void nothing_to_do(const device *on) {
  covey_gemm_options options = {.size = sizeof options, .dtype = COVEY_BF16};
  covey_gemm_problem empty = {.m = 0, .n = 5, .k = 5, .alpha = 1};
  for (int64_t count = 0; count < 2; count++) {
    covey_plan *plan = NULL;
    const char *kernel = "";
    const covey_gemm_problem *problems = count ? &empty : NULL;
    REQUIRE_OK(covey_plan_create(on->context, &options, problems, count, on->stream, &plan));
    REQUIRE_OK(covey_plan_run(plan, on->stream));
    REQUIRE_OK(covey_plan_rebind(plan, problems, count, on->stream));
    REQUIRE_OK(covey_plan_explain(plan, count ? &kernel : NULL, count));
    CHECK(strcmp(kernel, count ? "none" : "") == 0);
    covey_plan_destroy(plan);
  }
  covey_plan_destroy(NULL);
  REQUIRE_OK(covey_gemm_table(on->context, &options, NULL, 0, NULL, COVEY_INT32, on->stream));
  REQUIRE_OK(covey_check_errors(on->context, on->stream));
}

static void counts_are_clamped(const device *on, int64_t capacity, int64_t count) {
  tally t;
  tally_open(&t, on);
  tally_records records = tally_adding(&t, 1);
  covey_gemm_problem *table = device_copy_of(on, &records, sizeof records);
  int64_t *counter = device_copy_of(on, &count, sizeof count);
  REQUIRE_OK(covey_gemm_table(on->context, &t.list.options, capacity ? table : NULL, capacity,
                              counter, COVEY_INT64, on->stream));
  covey_status status = covey_check_errors(on->context, on->stream);
  CHECK_THAT(count ? status == COVEY_INVALID_ARGUMENT && strstr(covey_last_error(), "clamped")
                   : status == COVEY_OK,
             "a count of %g gave %s", (double)count, covey_status_name(status));
  CHECK(tally_is(&t, capacity > 0 && count > 0));
  on->memory->release(table);
  on->memory->release(counter);
  tally_close(&t);
}

static void a_hundred_thousand_problems(arena *memory) {
  enum { COUNT = 100000, M = 3, N = 8, K = 8 };
  gemm_list list = gemm_list_create(memory, COVEY_BF16, COUNT);
  matrix a = matrix_of(memory, COVEY_BF16, (int64_t)COUNT * M, K, K, 1, 0);
  matrix b = matrix_of(memory, COVEY_BF16, K, N, N, 1, 0);
  matrix d = matrix_of(memory, COVEY_BF16, (int64_t)COUNT * M, N, N, 1, (double)NAN);
  a.values = b.values = VALUES_INTEGERS;
  for (int64_t i = 0; i < COUNT; i++) {
    product *p = &list.products[i];
    *p = (product){1 + i % M, N, K, a, b, .d = d, .alpha = 1, .exact = true};
    p->a.rows = p->d.rows = p->m;
    p->a.origin = i * M * K * 2;
    p->d.origin = i * M * N * 2;
    p->b.values = VALUES_PADDING; /* They share it, so it is filled once. */
  }
  gemm_list_commit(&list);
  matrix_fill(&b, memory);
  CHECK(gemm_list_run_and_verify(&list));
  if (memory->device->backend == COVEY_BACKEND_CUDA) { /* On Hopper, 200,000 tensor maps. */
    list.options.kernel = covey_kernel_name(memory->device->context, COVEY_BF16, 0);
    CHECK(gemm_list_run_and_verify(&list));
  }
  gemm_list_free(&list);
}

int main(int argc, char **argv) {
  device on = device_from_arguments(argc, argv);
  arena memory = {.device = &on};
  for (int64_t d = 0; d < COUNT_OF(all_dtypes); d++) rebinds_to_any_layout(&on, all_dtypes[d]);
  nothing_to_do(&on);
  static const int64_t counts[] = {0, -1, INT64_MIN, TALLY_PROBLEMS + 1, INT64_MAX};
  for (int64_t i = 0; i < COUNT_OF(counts); i++) {
    counts_are_clamped(&on, TALLY_PROBLEMS, counts[i]);
    counts_are_clamped(&on, 0, counts[i]);
  }
  for (uint64_t seed = 0; seed < 8; seed++) {
    chain c = chain_draw(&memory, seed);
    chain_run(&c);
    CHECK_THAT(chain_verify(&c), "the above, in chain %d", (int)seed);
    chain_free(&c);
  }
  a_hundred_thousand_problems(&memory);
  arena_free(&memory);
  device_close(&on);
  return check_summary();
}
