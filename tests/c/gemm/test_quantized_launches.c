/* The host's part in products by a quantised B: jobs, parameters, plans, captures and scratch. */
#include <inttypes.h>
#include <stdlib.h>

#include "gemm/quantized_schedule.h"
#include "support/check.h"
#include "support/without_gpu/lender.h"
#include "support/without_gpu/watch.h"

#define STREAM fake_stream(1)

static const float one = 1;
static const covey_quantization fp8 = {COVEY_E4M3, .scales = {.data = &one}};

/* Lays B out as a checkpoint does, which suits Hopper's kernel. */
static void make_tidy(paper_list *list, int64_t index) {
  covey_gemm_problem *p = &list->problems[index];
  paper_list_resize(list, index, p->m, p->n, covey_ceil_div(p->k, 32) * 32);
  p->b.row_stride = 1, p->b.col_stride = p->k;
}

/* What the quantised launches have done so far. */
static struct {
  void (*on_plain_launch)(const fake_launch *launch);
  int *visits; /* For each problem, the launches that had it. */
  const char *const *names;
  int launches, parameter_bytes;
  int64_t fine, coarse, split;
  uint32_t wide_parts; /* A bit for each number of warpgroups that have shared a K. */
} seen;

/* A side's tiles, which slots stand for. `ends` is null unless the side is cut. */
typedef struct tiling {
  int64_t length, slots;
  int size;
  const covey_offsets *ends;
  bool are_fine;
} tiling;

static int64_t start_of(const covey_offsets *ends, int64_t group) {
  if (group > ends->count) return ends->limit;
  return group ? covey_index_at(ends->ends, ends->type, group - 1) : 0;
}

static int64_t first_slot_of(const tiling *side, int64_t group) {
  return covey_first_slot(side->are_fine, group, start_of(side->ends, group),
                          __builtin_ctz((unsigned)side->size));
}

/* Walks the slots as the kernel reads them: each belongs to the last group that starts at or before
 * it. Their tiles must follow one another from the side's start to its end. */
static void check_side(const tiling *side) {
  if (!side->ends) {
    CHECK(side->slots == (side->length + side->size - 1) / side->size);
    return;
  }
  int64_t covered = 0, group = 0;
  for (int64_t slot = 0; slot < side->slots; slot++) {
    while (group < side->ends->count && first_slot_of(side, group + 1) <= slot) group++;
    const int64_t skipped = (slot - first_slot_of(side, group)) * (side->are_fine ? 1 : side->size);
    const int64_t start = start_of(side->ends, group) + skipped;
    const int64_t end = start_of(side->ends, group + 1);
    if (skipped % side->size != 0 || start >= end) continue;
    CHECK_THAT(start == covered, "a tile starts at %" PRId64 ", not %" PRId64, start, covered);
    covered = covey_min(start + side->size, end);
  }
  CHECK_THAT(covered == side->length, "%" PRId64 " of %" PRId64 " is covered", covered,
             side->length);
  ++*(side->are_fine ? &seen.fine : &seen.coarse);
}

static void check_stages(const covey_wide_shape *shape, const covey_quantized_product *p) {
  CHECK(shape->likely_rows > 0 && shape->likely_rows <= shape->rows);
  CHECK(shape->stages >= 2 && shape->stages <= COVEY_MOST_WIDE_STAGES);
  CHECK(shape->stages * shape->stage_bytes <= COVEY_WIDE_STAGES_BYTES);
  CHECK(shape->weights_bytes >= (covey_wide_tile_cols(shape) << shape->k_shift) * COVEY_WIDE_STEP >>
        p->b.pairs_rows);
}

static void check_rows_map(const fake_launch *launch, int index) {
  const covey_quantized_launch *work = launch->parameters;
  const covey_quantized_product *p = covey_products_of(work) + index;
  const fake_tensor_map *map = covey_rows_map_of(work, index);
  CHECK((const char *)map + COVEY_TENSOR_MAP_BYTES - (const char *)work <=
        launch->kernel->parameter_bytes);
  CHECK(map->data == p->a.data && COVEY_FP8_GROUP_ROWS % map->box[1] == 0);
  CHECK((int64_t)map->extents[0] == p->k && (int64_t)map->extents[1] == p->m);
}

/* The product's map covers its weights, and its slots its tiles. */
static void check_wide(const fake_launch *launch, int index) {
  const covey_quantized_launch *work = launch->parameters;
  const covey_quantized_product *p = covey_products_of(work) + index;
  const covey_wide_shape *shape = &work->wide;
  const uint32_t parts = 1U << shape->k_shift, cols = covey_wide_tile_cols(shape);
  CHECK(shape->rows > 0 && shape->rows % 16 == 0 &&
        shape->rows * parts <= (work->has_fp8_a ? COVEY_FP8_WIDE_ROWS : COVEY_WIDE_ROWS));
  if (work->has_fp8_a) {
    check_rows_map(launch, index);
  } else {
    check_stages(shape, p);
  }
  const fake_tensor_map *map = covey_weights_map_of(work, index);
  CHECK((const char *)map + COVEY_TENSOR_MAP_BYTES - (const char *)work <=
        launch->kernel->parameter_bytes);
  CHECK(map->data == p->b.data && 2 * map->box[1] == cols);
  CHECK((int64_t)map->extents[0] == p->k >> p->b.pairs_rows && (int64_t)map->extents[1] == p->n);
  CHECK(p->col_slots == covey_ceil_div(p->n, cols) &&
        launch->blocks <= (uint32_t)fake.multiprocessors);
  int64_t tiles = covey_ceil_div(p->m, shape->rows);
  if (work->cut == COVEY_CUT_M) {
    tiles = 0;
    for (int64_t group = 0; group <= work->offsets.count; group++)
      tiles += covey_ceil_div(start_of(&work->offsets, group + 1) - start_of(&work->offsets, group),
                              shape->rows);
  }
  CHECK(work->cut == COVEY_CUT_M ? tiles <= p->row_slots : tiles == p->row_slots);
  seen.wide_parts |= parts;
}

static void check_generic(const fake_launch *launch, int index) {
  const covey_quantized_launch *work = launch->parameters;
  const covey_quantized_product *p = covey_products_of(work) + index;
  const int rows = work->has_fp8_a                        ? COVEY_FP8_ROWS
                   : strstr(launch->kernel->name, "thin") ? COVEY_THIN_ROWS
                                                          : COVEY_TALL_ROWS;
  check_side(&(tiling){p->m, p->row_slots, rows, work->cut == COVEY_CUT_M ? &work->offsets : NULL,
                       work->slots_are_fine});
  check_side(&(tiling){p->n, p->col_slots, covey_quantized_tile_cols(work),
                       work->cut == COVEY_CUT_N ? &work->offsets : NULL, work->slots_are_fine});
}

static void on_launch(const fake_launch *launch) {
  if (!strstr(launch->kernel->name, "quantized") && !strstr(launch->kernel->name, "fp8")) {
    if (CHECK(seen.on_plain_launch)) seen.on_plain_launch(launch);
    return;
  }
  const covey_quantized_launch *work = launch->parameters;
  const covey_quantized_product *products = covey_products_of(work);
  CHECK((const char *)(products + work->count) - (const char *)work <=
        launch->kernel->parameter_bytes);
  CHECK(launch->stream == STREAM && launch->blocks > 0 && launch->blocks <= work->jobs);
  int64_t jobs = 0;
  for (const covey_quantized_product *p = products; p < products + work->count; p++) {
    (launch->kernel->is_sm90 ? check_wide : check_generic)(launch, (int)(p - products));
    CHECK(p->first_job == jobs);
    jobs += p->row_slots * p->col_slots * (covey_cuts_output(work->cut) ? 1 : work->offsets.count);
    const int64_t index = paper_list_owner(p->d.data);
    CHECK(strstr(launch->kernel->name, seen.names[index]));
    seen.visits[index]++;
  }
  CHECK(work->jobs == jobs);
  seen.launches++;
  seen.split += work->splits_k;
  seen.parameter_bytes += launch->kernel->parameter_bytes;
}

static void expect_nothing_kept(void) {
  CHECK(fake.scratch_in_use == 0 && !lender.lent && fake.depth == 0 && fake.user_objects == 0);
  CHECK(fake.synchronisations == 0);
}

static void draw_ends(rng *r, int64_t *ends, int64_t groups, int64_t most) {
  static const int idle_percents[] = {0, 10, 50, 99};
  const int idle = RNG_PICK(r, idle_percents);
  for (int64_t g = 0, end = 0; g < groups; g++)
    ends[g] = end += rng_percent(r, idle) ? 0 : rng_extent(r, most);
}

static void a_ragged_products_jobs_cover_it(const device *on, rng *r, covey_cut cut) {
  static const int64_t most_groups[] = {8, 8, 200, 3000}, most_lengths[] = {8, 40, 700};
  const int64_t groups = rng_extent(r, RNG_PICK(r, most_groups));
  int64_t *ends = must_allocate((size_t)groups, sizeof *ends);
  draw_ends(r, ends, groups, RNG_PICK(r, most_lengths));
  int64_t sides[] = {0, rng_extent(r, 200), rng_extent(r, 200), rng_extent(r, 600)};
  sides[cut] = (groups ? ends[groups - 1] : 0) + (rng_percent(r, 50) ? rng_extent(r, 300) : 0);
  paper_list list = paper_list_of(COVEY_BF16, 1, sides[1], sides[2], sides[3]);
  if (cut != COVEY_CUT_K && rng_percent(r, 40)) make_tidy(&list, 0);
  list.options.b_quantization = &fp8;
  if (rng_percent(r, 30)) list.options.a_quantization = &fp8;
  list.options.fresh_outputs = 1; /* The groups' outputs would reach other addresses on paper. */
  covey_ragged_problem p = {sizeof p, *list.problems, .groups = groups, .offset_type = COVEY_INT64,
                            .cut = cut};
  if (cut != COVEY_CUT_NONE) p.offsets = ends;
  if (!covey_cuts_output(cut)) p.group_strides.d = 1 + p.whole.m * p.whole.d.row_stride;
  const char *name = NULL;
  int32_t parts = 0;
  int visits = 0;
  seen.names = &name;
  seen.visits = &visits;
  REQUIRE_OK(covey_gemm_ragged_explain(on->context, &list.options, &p, &name, &parts));
  REQUIRE_OK(covey_gemm_ragged(on->context, &list.options, &p, STREAM));
  CHECK(visits == (covey_has_output(&p.whole) && (groups > 0 || covey_cuts_output(cut))));
  CHECK(parts == 1);
  seen.names = NULL;
  seen.visits = NULL;
  paper_list_free(&list);
  free(ends);
}

static void ragged_products(int capability) {
  device on = open_fake_device(capability, on_launch, STREAM, true);
  rng r = {(uint64_t)capability};
  for (int i = 0; i < 2000; i++) a_ragged_products_jobs_cover_it(&on, &r, (covey_cut)(i % 4));
  CHECK(seen.fine > 0 && seen.coarse > 0 && seen.split > 0 && seen.split < seen.launches);
  CHECK(seen.wide_parts == (capability == 90 ? 1 | 2 | 4 : 0));
  CHECK(lender.loans == 0 && fake.copies == 0);
  expect_nothing_kept();
  device_close(&on);
}

/* A list on paper, and the same with its quantised problems made empty. */
typedef struct mixed_list {
  paper_list all, plain;
  covey_quantization *b_quantization;
  const char **names;
} mixed_list;

/* Its m are drawn up to `most_rows`, unless r is null. */
static mixed_list list_of(const device *on, int64_t count, int64_t most_rows, rng *r) {
  mixed_list list = {paper_list_of(COVEY_BF16, count, most_rows, 64, 64),
                     paper_list_of(COVEY_BF16, count, 0, 0, 0),
                     must_allocate((size_t)count, sizeof *list.b_quantization),
                     (const char **)must_allocate((size_t)count, sizeof *list.names)};
  for (int64_t i = 0; i < count; i++) {
    if (r)
      paper_list_resize(&list.all, i, rng_extent(r, most_rows), rng_extent(r, 300),
                        rng_extent(r, 600));
    if (r && rng_percent(r, 40)) make_tidy(&list.all, i);
    if (r && rng_percent(r, 30))
      list.plain.problems[i] = list.all.problems[i];
    else
      list.b_quantization[i] = fp8;
  }
  list.all.options.b_quantization = list.b_quantization;
  REQUIRE_OK(
      covey_gemm_explain(on->context, &list.all.options, list.all.problems, count, list.names));
  return list;
}

static void list_free(mixed_list *list) {
  paper_list_free(&list->all);
  paper_list_free(&list->plain);
  free(list->b_quantization);
  free((void *)list->names);
}

static void begin(const mixed_list *list) {
  watch_begin(&list->plain, STREAM);
  seen.on_plain_launch = fake.on_launch;
  fake.on_launch = on_launch;
  seen.visits = must_allocate((size_t)list->all.count, sizeof *seen.visits);
  seen.names = list->names;
  seen.launches = seen.parameter_bytes = 0;
}

/* Checks that the launches since `begin` computed each problem once. */
static void end(const mixed_list *list) {
  watch_end(NULL);
  for (int64_t i = 0; i < list->all.count; i++)
    CHECK(seen.visits[i] ==
          (list->b_quantization[i].element && covey_has_output(&list->all.problems[i])));
  free(seen.visits);
  seen.visits = NULL;
}

static void run_list(const device *on, const mixed_list *list) {
  REQUIRE_OK(
      covey_gemm(on->context, &list->all.options, list->all.problems, list->all.count, STREAM));
}

static covey_plan *plan_of(const device *on, const mixed_list *list) {
  covey_plan *plan = NULL;
  REQUIRE_OK(covey_plan_create(on->context, &list->all.options, list->all.problems, list->all.count,
                               STREAM, &plan));
  return plan;
}

static void lists_split_where_a_parameter_is_full(void) {
  enum { SMALL = COVEY_SMALL_TABLE, LARGE = COVEY_LARGE_TABLE };
  const int few = covey_quantized_capacity(SMALL, 0), many = covey_quantized_capacity(LARGE, 0);
  CHECK(covey_quantized_capacity(LARGE, 2) >= 50); /* As the manual says. */
  const int cases[][3] = {{1, 1, SMALL},
                          {few, 1, SMALL},
                          {few + 1, 1, LARGE},
                          {many, 1, LARGE},
                          {many + 1, 2, LARGE + SMALL},
                          {3 * many, 3, 3 * LARGE}};
  device on = open_fake_device(90, NULL, STREAM, true);
  const int allocations = fake.allocations;
  for (int64_t i = 0; i < 2 * COUNT_OF(cases); i++) {
    const int *expected = cases[i / 2];
    mixed_list list = list_of(&on, expected[0], COVEY_THIN_ROWS + i % 2, NULL);
    CHECK(strcmp(list.names[0], i % 2 ? "quantized_tall" : "quantized_thin") == 0);
    begin(&list);
    run_list(&on, &list);
    end(&list);
    CHECK_THAT(seen.launches == expected[1] && seen.parameter_bytes == expected[2],
               "%d problems take %d launches and %d bytes", expected[0], seen.launches,
               seen.parameter_bytes);
    list_free(&list);
  }
  CHECK(fake.allocations == allocations && fake.copies == 0 && lender.loans == 0);
  device_close(&on);
}

/* The graph outlives the plan and the context. */
static void mixed_lists_plans_and_replays(int capability, int64_t count) {
  device on = open_fake_device(capability, NULL, STREAM, true);
  rng r = {(uint64_t)(capability + count)};
  mixed_list list = list_of(&on, count, 40, &r);
  begin(&list);
  run_list(&on, &list);
  end(&list);
  covey_plan *plan = plan_of(&on, &list);
  begin(&list);
  REQUIRE_OK(covey_plan_run(plan, STREAM));
  end(&list);

  fake_queue *graphs[2];
  for (int i = 0; i < 2; i++) {
    graphs[i] = fake_begin_capture(STREAM);
    if (i == 0)
      run_list(&on, &list);
    else
      REQUIRE_OK(covey_plan_run(plan, STREAM));
    fake_end_capture(STREAM);
  }
  covey_plan_destroy(plan);
  device_close(&on);
  for (int i = 0; i < 2; i++) {
    begin(&list);
    fake_replay(graphs[i], STREAM);
    end(&list);
    fake_destroy_graph(graphs[i]);
  }
  expect_nothing_kept();
  list_free(&list);
}

static void a_plan_with_no_plain_problem_takes_no_device_memory(void) {
  device on = open_fake_device(90, NULL, STREAM, true);
  const int allocations = fake.allocations;
  mixed_list list = list_of(&on, 200, 8, NULL);
  covey_plan *plan = plan_of(&on, &list);
  REQUIRE_OK(
      covey_plan_rebind_quantized(plan, list.all.problems, NULL, list.b_quantization, 200, STREAM));
  begin(&list);
  REQUIRE_OK(covey_plan_run(plan, STREAM));
  end(&list);
  covey_plan_destroy(plan);
  CHECK(fake.allocations == allocations && fake.copies == 0 && lender.loans == 0);
  list_free(&list);
  device_close(&on);
}

static void *on_paper(uintptr_t number) { return (void *)(number << 40); }

static covey_experts_problem paper_layer(covey_element element, int64_t tokens, int64_t h,
                                         int64_t w) {
  const int64_t top_k = 8, packing = element == COVEY_E4M3 ? 1 : 2;
  return (covey_experts_problem){.size = sizeof(covey_experts_problem),
                                 .choices = {tokens, top_k, 128, .index = {on_paper(2), top_k, 1}},
                                 .hidden_size = h,
                                 .width = w,
                                 .hidden = {on_paper(3), h, 1},
                                 .weights = {on_paper(4), top_k, 1},
                                 .gate_up = {on_paper(5), 2 * w * h / packing, h / packing, 1},
                                 .down = {on_paper(6), h * w / packing, w / packing, 1},
                                 .out = {on_paper(7), h, 1}};
}

static bool takes_two_launches(const device *on, covey_quantization stored,
                               covey_experts_problem layer) {
  const covey_experts_options options = {
      sizeof options, COVEY_BF16, .gate_up_quantization = &stored, .down_quantization = &stored};
  const int launches = fake.launches;
  REQUIRE_OK(covey_experts(on->context, &options, &layer, NULL));
  return fake.launches == launches + 2;
}

/* `most_tokens` is where the bytes that a layer of 2,048 by 768 may read twice pass 32 MB, or where
 * Hopper's kernel decodes it sooner. */
static void few_tokens_take_two_launches(int capability, covey_element element, int64_t block,
                                         int64_t most_tokens) {
  device on = open_fake_device(capability, NULL, NULL, false);
  on.context->allocator = paper_lender();
  covey_quantization stored = {element,
                               .scales = {on_paper(1), .block_rows = 1, .block_cols = block}};
  covey_experts_problem gpt_oss = paper_layer(element, 1, 2880, 2880);
  gpt_oss.choices.top_k = 4;
  CHECK(takes_two_launches(&on, stored, gpt_oss));
  CHECK(takes_two_launches(&on, stored, paper_layer(element, most_tokens, 2048, 768)));
  CHECK(!takes_two_launches(&on, stored, paper_layer(element, most_tokens + 1, 2048, 768)));

  const covey_experts_problem good = paper_layer(element, 1, 2048, 768);
  const int64_t half_a_run = element == COVEY_E4M3 ? 8 : 4;
  covey_experts_problem odd[] = {good, good, good, good, good, good};
  odd[0].down.data = (const char *)good.down.data + half_a_run;
  odd[1].down.row_stride += half_a_run;
  odd[2].gate_up.expert_stride += half_a_run;
  odd[3].gate_up.col_stride = 2;
  odd[4].hidden_size -= 8;
  odd[5].width -= 8;
  for (int64_t i = 0; i < COUNT_OF(odd); i++)
    CHECK_THAT(!takes_two_launches(&on, stored, odd[i]), "layout %" PRId64, i);
  stored.scales.block_cols = 24;
  CHECK(!takes_two_launches(&on, stored, good));
  device_close(&on);
}

/* Qwen3-30B's layer at 64 tokens. Its weights would take 1.2 GB in bf16. */
static void a_layer_borrows_little(covey_element element) {
  device on = open_fake_device(90, NULL, NULL, false);
  on.context->allocator = paper_lender();
  const covey_quantization stored = {element, .scales = {on_paper(1), .block_cols = 128}};
  const covey_experts_options options = {
      sizeof options, COVEY_BF16, .gate_up_quantization = &stored, .down_quantization = &stored};
  const covey_experts_problem layer = paper_layer(element, 64, 2048, 768);
  const int allocations = fake.allocations;
  REQUIRE_OK(covey_experts(on.context, &options, &layer, NULL));
  CHECK_THAT(lender.bytes > 0 && lender.bytes < 8 << 20, "it borrows %zu bytes", lender.bytes);
  CHECK(lender.loans == 0 && fake.allocations == allocations && fake.copies == 0);
  device_close(&on);
}

/* No product that a test can afford reaches the far end of a side. */
static void blocks_are_found_exactly(void) {
  rng r = {1};
  for (int i = 0; i < 20000; i++) {
    const int64_t length = rng_between(&r, 1, INT64_C(1) << rng_between(&r, 0, 30));
    const covey_block_side side = covey_block_side_of(length);
    const int64_t last = (COVEY_MAX_QUANTIZED_SIDE - 1) / length;
    const int64_t block = i % 2 ? last : rng_between(&r, 0, last);
    CHECK(covey_block_of(side, (int32_t)(block * length)) == block);
    CHECK(covey_block_of(side, (int32_t)(block * length + length - 1)) == block);
  }
  CHECK(covey_block_of(covey_block_side_of(0), COVEY_MAX_QUANTIZED_SIDE - 1) == 0);
}

int main(void) {
  for (int capability = 80; capability <= 90; capability += 10) {
    seen.on_plain_launch = NULL;
    ragged_products(capability);
    mixed_lists_plans_and_replays(capability, 5);
    mixed_lists_plans_and_replays(capability, 700);
  }
  lists_split_where_a_parameter_is_full();
  a_plan_with_no_plain_problem_takes_no_device_memory();
  a_layer_borrows_little(COVEY_E4M3);
  a_layer_borrows_little(COVEY_E2M1);
  few_tokens_take_two_launches(80, COVEY_E4M3, 128, 5);
  few_tokens_take_two_launches(80, COVEY_E2M1, 32, 7);
  few_tokens_take_two_launches(80, COVEY_INT4, 16, 6);
  few_tokens_take_two_launches(90, COVEY_E2M1, 32, 4);
  blocks_are_found_exactly();
  return check_summary();
}
