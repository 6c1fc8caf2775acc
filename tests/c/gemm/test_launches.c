/* What lists and plans launch, as a recording driver sees it. */
#include <stdlib.h>

#include "support/check.h"
#include "support/without_gpu/lender.h"
#include "support/without_gpu/watch.h"

static covey_context *context;

static void open_gpu(int capability, int multiprocessors) {
  covey_context_destroy(context);
  fake_reset(capability, multiprocessors);
  context = open_fake_gpu();
}

/* Whatever its length, a plan is one copy, and then a launch for each family and nothing else. */
static void run_as_plan(const paper_list *list, const char **names) {
  CUstream stream = fake_stream(1);
  covey_plan *plan = NULL;
  int copies = fake.copies, launches = fake.launches;
  if (covey_plan_create(context, &list->options, list->problems, list->count, stream, &plan) !=
      COVEY_OK)
    give_up("%s", covey_last_error());
  CHECK(fake.launches == launches && covey_plan_explain(plan, names, list->count) == COVEY_OK);
  int allocations = fake.allocations;
  for (int round = 0; round < 2; round++) {
    int queries = fake.queries;
    watch_begin(list, stream);
    CHECK_THAT(covey_plan_run(plan, stream) == COVEY_OK, "%s", covey_last_error());
    trace run = watch_end(names);
    CHECK(run.sm90 <= 1 && run.staged <= 1 && run.generic <= 1 && run.parameter_bytes <= 256);
    CHECK(fake.copies == copies + (run.sm90 || run.staged || run.generic) &&
          (round == 0 || fake.queries == queries));
  }
  CHECK(fake.allocations == allocations && fake.scratch_in_use == 0 && fake.waits == 0 &&
        fake.synchronisations == 0);
  covey_plan_destroy(plan);
}

/* Checks the call's launches against the list and its explanation, then a plan's. Frees the list.
 */
static trace run(paper_list list) {
  const char **names = (const char **)must_allocate((size_t)list.count, sizeof *names);
  int calls = fake.calls, copies = fake.copies, allocations = fake.allocations;
  if (covey_gemm_explain(context, &list.options, list.problems, list.count, names) != COVEY_OK)
    give_up("%s", covey_last_error());
  CHECK(fake.calls == calls);
  const bool had_scratch = ((covey_cuda_context *)context)->pool->scratch != NULL;
  watch_begin(&list, fake_stream(1));
  CHECK_THAT(covey_gemm(context, &list.options, list.problems, list.count, fake_stream(1)) ==
                 COVEY_OK,
             "%s", covey_last_error());
  trace seen = watch_end(names);
  CHECK(fake.copies == copies && fake.scratch_in_use == 0);
  CHECK(fake.allocations == allocations + (seen.adding && !had_scratch));
  run_as_plan(&list, names);
  free((void *)names);
  paper_list_free(&list);
  return seen;
}

static void up_to_64_problems_take_one_launch_a_family(void) {
  static const list_shape shapes[] = {{"small", 1, 64, 200, 200, 0, 0, 0, 0},
                                      {"mixed", 60, 64, 200, 200, 20, 2000, 2000, 2000},
                                      {"large", 64, 64, 3000, 3000, 0, 0, 0, 0}};
  int with_all = 0;
  for (int seed = 0; seed < 300; seed++) {
    rng r = {(uint64_t)seed};
    paper_list list = paper_list_draw(&r, &shapes[seed % 3], all_dtypes[seed % 4]);
    trace call = run(list);
    CHECK_THAT(call.sm90 <= 1 && call.staged <= 1 && call.generic <= 1, "seed %d", seed);
    with_all += call.sm90 && call.staged && call.generic;
  }
  CHECK(with_all > 0);

  /* The largest records: both addends, and a D that has no unit stride. */
  for (int64_t side = 8; side <= 2048; side *= 256) {
    paper_list list = paper_list_of(COVEY_F16, 64, side, side, side);
    for (int64_t i = 0; i < list.count; i++) {
      paper_list_add_addends(&list, i);
      list.problems[i].d.row_stride *= 2;
      list.problems[i].d.col_stride = 2;
    }
    trace call = run(list);
    CHECK(call.sm90 == (side > 8) && call.sm90 + call.generic == 1);
  }
}

static void small_problems_by_the_hundred_take_one_launch(void) {
  for (int64_t d = 0; d < COUNT_OF(all_dtypes); d++) {
    rng r = {(uint64_t)d};
    paper_list list = paper_list_of(all_dtypes[d], 256, 1, 1, 1);
    for (int64_t i = 0; i < list.count; i++) {
      int64_t m = rng_between(&r, 1, 256), n = rng_between(&r, 1, 256);
      paper_list_resize(&list, i, m, n, rng_between(&r, 1, 256));
      paper_list_add_addends(&list, i);
    }
    trace call = run(list);
    CHECK(call.sm90 <= 1 && call.staged <= 1 && call.generic <= 1);
  }
}

static void short_lists_take_small_parameters(void) {
  CHECK(run(paper_list_of(COVEY_F16, 16, 64, 64, 64)).parameter_bytes == COVEY_SMALL_TABLE);
  CHECK(run(paper_list_of(COVEY_BF16, 8, 4096, 4096, 4096)).parameter_bytes <= COVEY_MEDIUM_TABLE);
  /* Every length up to several launches crosses each boundary between sizes. */
  for (int64_t count = 1; count < 1100; count++) {
    trace call = run(paper_list_of(COVEY_F32, count, 9, 9, 9));
    CHECK(call.generic <= 1 + count / 400);
    if (count < 220) run(paper_list_of(COVEY_F16, count, 512, 512, 512));
  }
}

static void a_hundred_thousand_problems(void) {
  static const list_shape shape = {"mixed", 100000, 100000, 48, 80, 300, 900, 900, 900};
  rng r = {1};
  CHECK(run(paper_list_draw(&r, &shape, COVEY_BF16)).sm90 > 0);
  run(paper_list_of(COVEY_F16, 100000, 128, 512, 512)); /* All on the sm90 kernel. */
}

static void few_long_products_are_split(void) {
  for (int64_t d = 0; d < COUNT_OF(all_dtypes); d++) {
    for (int64_t side = 1; side <= 512; side *= 8) {
      const trace call = run(paper_list_of(all_dtypes[d], 2, side, side, 100000));
      CHECK(call.adding == 1 && call.sm90 + call.staged + call.generic == 1);
    }
    CHECK(run(paper_list_of(all_dtypes[d], 1, 4096, 4096, 8192)).adding == 0);
    CHECK(run(paper_list_of(all_dtypes[d], 1, 64, 64, 500)).adding == 0);
  }
}

/* The staged kernel would spend its time on padding, or on starting. */
static void thin_and_shallow_products_are_not_staged(void) {
  for (int64_t d = 0; d < COUNT_OF(all_dtypes); d++) {
    CHECK(run(paper_list_of(all_dtypes[d], 1, 1, 1, 1000001)).staged == 0);
    CHECK(run(paper_list_of(all_dtypes[d], 8, 1, 4097, 4097)).staged == 0);
    CHECK(run(paper_list_of(all_dtypes[d], 8, 2001, 2001, 3)).staged == 0);
    CHECK(run(paper_list_of(all_dtypes[d], 2, 4097, 4097, 4097)).generic == 0);
  }
}

/* A long list is scheduled in pieces, which take turns with one scratch. */
static void long_products_among_many_short_ones_are_split(void) {
  paper_list list = paper_list_of(COVEY_F32, 10000, 9, 9, 9);
  for (int64_t i = 100; i < list.count; i += 4500) paper_list_resize(&list, i, 40, 50, 1 << 20);
  CHECK(run(list).adding == 3);
}

static void a_split_without_scratch_launches_nothing(void) {
  paper_list list = paper_list_of(COVEY_F32, 5000, 9, 9, 9);
  paper_list_resize(&list, list.count - 1, 40, 50, 1 << 20);
  covey_plan *plan = NULL;
  REQUIRE_OK(covey_plan_create(context, &list.options, list.problems, list.count, NULL, &plan));
  const int launches = fake.launches;
  lender = (lender_state){.refuses = true};
  context->allocator = lender_for(NULL);
  CHECK(covey_gemm(context, &list.options, list.problems, list.count, NULL) == COVEY_OUT_OF_MEMORY);
  CHECK(covey_plan_run(plan, NULL) == COVEY_OUT_OF_MEMORY && fake.launches == launches);
  context->allocator = (covey_allocator){0};
  covey_plan_destroy(plan);
  paper_list_free(&list);
}

static void empty_outputs_launch_nothing(void) {
  int launches = fake.launches;
  run(paper_list_of(COVEY_F16, 0, 8, 8, 8));
  run(paper_list_of(COVEY_F16, 3, 0, 8, 8));
  run(paper_list_of(COVEY_F64, 3, 8, 0, 8));
  CHECK(fake.launches == launches);
}

/* No name forces their kernels. The launches themselves are test_quantized_launches's to check. */
static void run_quantized_lists(covey_dtype dtype) {
  enum { MANY = 20 };
  static const float scale = 1;
  covey_quantization stored[MANY];
  for (int i = 0; i < MANY; i++)
    stored[i] = (covey_quantization){COVEY_E4M3, .scales = {.data = &scale}};
  for (int round = 0; round < 8; round++) {
    paper_list list = paper_list_of(dtype, round % 2 ? MANY : 1, round / 2 ? 100 : 1, 64, 64);
    for (int64_t i = 0; i < list.count && round >= 4; i++) /* As checkpoints have it. */
      list.problems[i].b.row_stride = 1, list.problems[i].b.col_stride = 64;
    list.options.b_quantization = stored;
    if (round >= 6) list.options.a_quantization = stored;
    REQUIRE_OK(covey_gemm(context, &list.options, list.problems, list.count, fake_stream(1)));
    paper_list_free(&list);
  }
}

/* Forces each public name on lists of each length, which must reach all that was loaded. */
static void every_kernel_is_reachable(int capability, int multiprocessors) {
  static const list_shape shapes[] = {{"few", 1, 4, 700, 700, 0, 0, 0, 0},
                                      {"score", 12, 16, 300, 300, 0, 0, 0, 0},
                                      {"dozens", 32, 40, 300, 300, 0, 0, 0, 0},
                                      {"many", 300, 900, 300, 300, 3, 3000, 3000, 3000},
                                      {"long", 1, 3, 300, 200000, 0, 0, 0, 0}};
  open_gpu(capability, multiprocessors);
  rng r = {(uint64_t)capability};
  for (int64_t d = 0; d < COUNT_OF(all_dtypes); d++) {
    const char *name = NULL;
    int32_t next = 0;
    do {
      for (int round = 0; round < 10; round++) {
        paper_list list = paper_list_draw(&r, &shapes[round % COUNT_OF(shapes)], all_dtypes[d]);
        list.options.kernel = name;
        list.options.allow_tf32 |= name && strncmp(name, "wide_", 5) == 0;
        run(list);
      }
      name = covey_kernel_name(context, all_dtypes[d], next++);
      if (name && capability != 90) CHECK(strncmp(name, "general_", 8) == 0);
    } while (name);
  }
  run_quantized_lists(COVEY_F16);
  run_quantized_lists(COVEY_BF16);
  for (const fake_kernel *kernel = fake.kernels; kernel->name[0]; kernel++)
    CHECK_THAT(!kernel->dtype || kernel->ragged || kernel->attention || kernel->moe ||
                   strstr(kernel->name, "_quantize_") || strstr(kernel->name, "_lora_") ||
                   (kernel->launches > 0) == (!kernel->is_sm90 || capability == 90),
               "%s was launched %d times on sm_%d", kernel->name, kernel->launches, capability);
}

int main(void) {
  open_gpu(90, 132);
  up_to_64_problems_take_one_launch_a_family();
  small_problems_by_the_hundred_take_one_launch();
  short_lists_take_small_parameters();
  a_hundred_thousand_problems();
  few_long_products_are_split();
  thin_and_shallow_products_are_not_staged();
  long_products_among_many_short_ones_are_split();
  a_split_without_scratch_launches_nothing();
  empty_outputs_launch_nothing();
  every_kernel_is_reachable(90, 114);
  every_kernel_is_reachable(80, 108);
  every_kernel_is_reachable(89, 128);
  every_kernel_is_reachable(100, 148);
  covey_context_destroy(context);
  return check_summary();
}
