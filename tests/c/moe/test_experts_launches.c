/* The host's part in routing and expert layers: launches, scratch, and failures of the driver. */
#include "moe/schedule.h"
#include "support/without_gpu/lender.h"
#include "support/without_gpu/watch.h"

/* After the library's headers, whose local names would shadow these types. */
#include "support/moe/draw.h"
#include "support/moe/examples.h"

#define STREAM fake_stream(1)

enum { MOST_FORWARD_LAUNCHES = 7, CHOICES_OF_ONE_LAUNCH = 4096, SCRATCH_ALIGNMENT = 256 };
enum { MOST_EXPERTS_OF_TWO_LAUNCHES = 1151, MOST_SORTING_BYTES = 300000 };

static const layer_shape shapes[] = {{"tiny", {0, 12}, {0, 4}, {0, 7}, {0, 7}, 0},
                                     {"decode", {1, 64}, {1, 12}, {1, 100}, {1, 70}, 90},
                                     {"medium", {65, 300}, {1, 8}, {1, 100}, {1, 70}, 50},
                                     {"swarm", {4000, 6000}, {1, 400}, {1, 9}, {1, 8}, 50}};

static const layer_sizes one_token = {1, 8, 16, 64, 64}, large = {2100, 2, 4, 128, 64};
static const layer_sizes many_experts = {2100, 2, COVEY_MAX_EXPERTS, 1, 1};
static const layer_sizes gathering = {500, 4, 32, 512, 256};

static int64_t sort_reads; /* Of choices, by all blocks that count or place them. */

static int64_t slab_blocks;

static void check_slabs(const fake_launch *launch) {
  const covey_step_launch *sum = launch->parameters;
  if (!sum->sums_slabs) return;
  const int64_t sum_bytes = sum->step.dtype == COVEY_F64 ? 8 : 4;
  CHECK(sum->step.cols * sum_bytes <= sum->slab_rows * (int64_t)sizeof *sum->step.route.rows);
  CHECK(launch->blocks / sum->pieces ==
        covey_choice_count(&sum->step.route.choices) / sum->slab_rows);
  slab_blocks += launch->blocks;
}

static void on_launch(const fake_launch *launch) {
  CHECK(launch->stream == STREAM);
  if (strstr(launch->kernel->name, "SUM_ROWS")) check_slabs(launch);
  if (!strstr(launch->kernel->name, "sort")) return;
  const covey_sort_launch *sort = launch->parameters;
  const int64_t choices = covey_choice_count(&sort->route.choices);
  CHECK((int64_t)sort->chunks * sort->chunk_length >= choices);
  if (sort->pass != COVEY_SORT_FINISH) sort_reads += choices * (launch->blocks / sort->chunks);
}

static int64_t round_up(int64_t x, int64_t step) { return (x + step - 1) / step * step; }

static int64_t scratch_bound(const experts_call *call) {
  const layer_sizes *sizes = &call->sizes;
  int64_t choices = choice_count(call);
  int64_t sorting = choices > CHOICES_OF_ONE_LAUNCH
                        ? covey_min(300 * (sizes->experts + 256), MOST_SORTING_BYTES)
                        : 0;
  if (call->function == CALL_ROUTE) return sorting;
  int64_t row = round_up(sizes->hidden_size, 64) + round_up(sizes->width, 64) +
                round_up(call->arrays[PROJECTED].first.cols, 64);
  /* Each of the six arrays may end with padding. */
  return choices * row * facts_of(call->options.dtype)->size + sorting +
         (sizes->experts + 2 * choices) * (int64_t)sizeof(int32_t) + 6 * SCRATCH_ALIGNMENT;
}

/* Returns the number of launches. */
static int check_call(const experts_call *call) {
  int failures = check_failure_count(), launches = fake.launches;
  lender.bytes = 0;
  CHECK_THAT(experts_launch(call) == COVEY_OK, "%s", covey_last_error());
  launches = fake.launches - launches;
  int most = call->function != CALL_ROUTE ? MOST_FORWARD_LAUNCHES
                                          : 1 + (choice_count(call) > CHOICES_OF_ONE_LAUNCH);
  if (choice_count(call) > CHOICES_OF_ONE_LAUNCH &&
      call->sizes.experts > MOST_EXPERTS_OF_TWO_LAUNCHES)
    most += 3;
  CHECK_THAT(call->function >= CALL_DOWN_BACKWARD || launches <= most, "%d launches", launches);
  CHECK_THAT((int64_t)lender.bytes <= scratch_bound(call), "%zu bytes of scratch, not at most %ld",
             lender.bytes, (long)scratch_bound(call));
  CHECK(!lender.lent && fake.scratch_in_use == 0);
  CHECK(lender.bytes == 0 || lender.launches_at_release == fake.launches);
  if (check_failure_count() > failures) {
    char description[DESCRIPTION_BYTES];
    experts_describe(call, description);
    printf("FAIL the above: sm_%d, %s\n", fake.capability, description);
  }
  return launches;
}

/* Fusing the gate saves one launch, since the tokens are still quantised first. */
static void check_quantized_activations(arena *memory, rng *r, covey_dtype dtype) {
  static const layer_shape tidy[] = {{"few", {1, 8}, {2, 9}, {1, 200}, {1, 200}, 100},
                                     {"many", {200, 400}, {2, 4}, {128, 260}, {128, 260}, 100}};
  layer_extras extras = {true, true, .is_tidy = true, .quantizes_activations = true};
  for (int64_t i = 0; i < 2 * COUNT_OF(tidy); i++) {
    const bool fuses = fake.capability == 90;
    experts_call call = experts_draw_on_path(memory, r, &tidy[i / 2], dtype, extras,
                                             fuses ? "fused_gate" : "composed");
    CHECK(check_call(&call) == (fuses ? 5 : 6));
    experts_free(&call);
  }
  extras.is_tidy = false;
  for (int64_t i = 0; i < COUNT_OF(shapes) * FUNCTION_COUNT; i++) {
    experts_call call =
        experts_draw(memory, r, &shapes[i / FUNCTION_COUNT], i % FUNCTION_COUNT, dtype, extras);
    check_call(&call);
    experts_free(&call);
  }
}

static void calls_only_launch(int capability, bool lends) {
  device on = open_fake_device(capability, on_launch, STREAM, lends);
  arena memory = {.device = &on};
  int allocations = fake.allocations;
  rng r = {(uint64_t)capability};
  for (int64_t d = 0; d < COUNT_OF(all_dtypes); d++) {
    for (int64_t i = 0; i < 2 * COUNT_OF(shapes) * FUNCTION_COUNT; i++) {
      const layer_shape *shape = &shapes[i / FUNCTION_COUNT / 2];
      experts_call call =
          experts_draw(&memory, &r, shape, i % FUNCTION_COUNT, all_dtypes[d], (layer_extras){0});
      check_call(&call);
      experts_free(&call);
    }
    const bool is_half = facts_of(all_dtypes[d])->size == 2;
    for (int64_t i = 0; i < COUNT_OF(shapes) * FUNCTION_COUNT; i++) {
      experts_call call =
          experts_draw(&memory, &r, &shapes[i / FUNCTION_COUNT], i % FUNCTION_COUNT, all_dtypes[d],
                       (layer_extras){is_half, is_half, true, .is_tidy = false});
      check_call(&call);
      experts_free(&call);
    }
    for (int i = 0; i < 4 && is_half; i++) {
      experts_call call = experts_draw_on_path(
          &memory, &r, &shapes[1], all_dtypes[d],
          (layer_extras){i % 2, i / 2, i % 3 == 0, .is_tidy = false}, "few_tokens");
      CHECK(check_call(&call) == 2);
      experts_free(&call);
    }
    experts_call call = experts_example(&memory, CALL_WHOLE, all_dtypes[d], one_token);
    int launches = check_call(&call);
    CHECK_THAT(launches == 2, "one token takes %d launches", launches);
    CHECK(strcmp(experts_path(&call), "few_tokens") == 0);
    call.options.clamp = COVEY_CLAMP_BEFORE, call.options.limit = 1;
    CHECK(strcmp(experts_path(&call), "few_tokens") == 0);
    check_call(&call);
    experts_free(&call);
    call = experts_example(&memory, CALL_WHOLE, all_dtypes[d], large);
    bool fuses = capability == 90 && is_half;
    CHECK(strcmp(experts_path(&call), fuses ? "fused_gate" : "composed") == 0);
    check_call(&call);
    call.options.clamp = COVEY_CLAMP_BEFORE, call.options.limit = 1;
    CHECK(strcmp(experts_path(&call), fuses ? "fused_gate" : "composed") == 0);
    experts_free(&call);
    for (layer_function f = CALL_UP; f < FUNCTION_COUNT; f++) {
      call = experts_example(&memory, f, all_dtypes[d], gathering);
      check_call(&call);
      experts_free(&call);
    }
    if (!is_half) continue;
    static const layer_shape many = {"many", {65, 300}, {2, 9}, {1, 200}, {1, 200}, 100};
    call = experts_draw_on_path(&memory, &r, &many, all_dtypes[d],
                                (layer_extras){true, true, true, .is_tidy = true},
                                fuses ? "fused_gate" : "composed");
    CHECK(check_call(&call) == (fuses ? 4 : 6));
    experts_free(&call);
    check_quantized_activations(&memory, &r, all_dtypes[d]);
  }
  for (const fake_kernel *kernel = fake.kernels; kernel->name[0]; kernel++)
    CHECK_THAT(!kernel->moe || (kernel->launches > 0) == (!kernel->is_sm90 || capability == 90),
               "%s was launched %d times on sm_%d", kernel->name, kernel->launches, capability);
  CHECK(fake.allocations <= allocations + !lends); /* The pool. */
  CHECK(lends == (lender.loans > 0) && lends == !fake.scratch_stream);
  CHECK(fake.copies == 0 && fake.synchronisations == 0 && fake.waits == 0 && fake.depth == 0);
  arena_free(&memory);
  device_close(&on);
}

/* `row_cols` is the scratch that each choice may take beside its routing. */
static void hopper_gathers_in_its_products(layer_function function, int launches,
                                           int64_t row_cols) {
  device on = open_fake_device(90, on_launch, STREAM, true);
  arena memory = {.device = &on};
  experts_call call = experts_example(&memory, function, COVEY_BF16, gathering);
  const int found = check_call(&call);
  CHECK_THAT(found == launches, "%s takes %d launches", function_names[function], found);
  CHECK_THAT((int64_t)lender.bytes <= choice_count(&call) * (2 * row_cols + 9),
             "%s takes %zu bytes", function_names[function], lender.bytes);
  for (const fake_kernel *kernel = fake.kernels; kernel->name[0]; kernel++)
    CHECK_THAT(!kernel->launches ||
                   !(strstr(kernel->name, "GATHER") || strstr(kernel->name, "ACTIVATE")),
               "%s launched %s", function_names[function], kernel->name);
  experts_free(&call);
  arena_free(&memory);
  device_close(&on);
}

static void a_large_routing_reads_its_choices_a_few_times(void) {
  static const int64_t experts[] = {256, MOST_EXPERTS_OF_TWO_LAUNCHES,
                                    MOST_EXPERTS_OF_TWO_LAUNCHES + 1, COVEY_MAX_EXPERTS};
  device on = open_fake_device(90, on_launch, STREAM, true);
  arena memory = {.device = &on};
  for (int64_t i = 0; i < COUNT_OF(experts); i++) {
    const layer_sizes sizes = {300000, 2, experts[i], 1, 1};
    experts_call call = experts_example(&memory, CALL_ROUTE, COVEY_BF16, sizes);
    sort_reads = 0;
    check_call(&call);
    CHECK_THAT(sort_reads <= 8 * choice_count(&call), "%ld reads for %ld experts", (long)sort_reads,
               (long)experts[i]);
    experts_free(&call);
  }
  arena_free(&memory);
  device_close(&on);
}

static void one_experts_bias_gradient_takes_many_blocks(covey_dtype dtype, int64_t cols) {
  device on = open_fake_device(90, on_launch, STREAM, true);
  arena memory = {.device = &on};
  experts_call call =
      experts_example(&memory, CALL_DOWN_BACKWARD, dtype, (layer_sizes){1, 40000, 1, cols, 1});
  slab_blocks = 0;
  check_call(&call);
  CHECK_THAT(slab_blocks >= 39, "%ld blocks", (long)slab_blocks);
  experts_free(&call);
  arena_free(&memory);
  device_close(&on);
}

static void no_memory_means_no_launch(const experts_call *call, bool nested) {
  int launches = fake.launches;
  lender.refuses = !nested;
  lender.refuses_nested = nested;
  CHECK(experts_launch(call) == COVEY_OUT_OF_MEMORY && fake.launches == launches &&
        fake.depth == 0);
  CHECK(!lender.lent);
  lender.refuses = lender.refuses_nested = false;
}

static void each_driver_failure_is_reported(const experts_call *call, int launches) {
  int failing = 0;
  do {
    fake.failed = NULL;
    fake.failing_call = fake.calls + ++failing;
    covey_status status = experts_launch(call);
    CHECK(status == (fake.failed ? COVEY_DRIVER_ERROR : COVEY_OK) && fake.depth == 0);
    CHECK_THAT(!fake.failed || strstr(covey_last_error(), fake.failed), "%s", covey_last_error());
    CHECK(!lender.lent && fake.scratch_in_use == 0 &&
          fake.capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL);
  } while (fake.failed);
  CHECK(failing > launches);
  fake.failing_call = 0;
}

static void failures(bool lends, layer_function function, layer_sizes sizes) {
  device on = open_fake_device(90, on_launch, STREAM, lends);
  arena memory = {.device = &on};
  experts_call call = experts_example(&memory, function, COVEY_BF16, sizes);
  int launches = check_call(&call);
  CHECK(launches > 0);
  for (int loan = 0, loans = lender.loans; loan < loans; loan++)
    no_memory_means_no_launch(&call, loan > 0);
  each_driver_failure_is_reported(&call, launches);
  experts_free(&call);
  arena_free(&memory);
  device_close(&on);
}

/* No kernel runs here, so the factors and their gradients may lie anywhere. */
static void adapt(experts_call *call, int64_t rank) {
  void *anywhere = (void *)call->problem.choices.index.data;
  const int64_t longest = 2 * call->sizes.width + call->sizes.hidden_size, size = rank * longest;
  const covey_lora lora = {rank, {anywhere, size, longest, 1}, {anywhere, size, rank, 1}};
  const covey_lora_gradients gradients = {{anywhere, size, longest, 1}, {anywhere, size, rank, 1}};
  call->options.gate_up_lora = call->options.down_lora = lora;
  call->gradients.d_gate_up_lora = call->gradients.d_down_lora = gradients;
  call->options.fresh_outputs = 1;
}

static int launches_of(const experts_call *call) {
  const int before = fake.launches;
  REQUIRE_OK(experts_launch(call));
  CHECK(!lender.lent && fake.scratch_in_use == 0);
  return fake.launches - before;
}

static void adapters_take_a_few_products_more(layer_function function, int products) {
  device on = open_fake_device(90, on_launch, STREAM, true);
  arena memory = {.device = &on};
  experts_call call =
      experts_example(&memory, function, COVEY_BF16, (layer_sizes){200, 2, 4, 128, 64});
  const int plain = launches_of(&call);
  adapt(&call, 16);
  const int adapted = launches_of(&call);
  CHECK_THAT(adapted == plain + products, "%d launches, and %d without adapters", adapted, plain);
  CHECK(fake.copies == 0 && fake.synchronisations == 0);
  no_memory_means_no_launch(&call, false);
  each_driver_failure_is_reported(&call, adapted);
  experts_free(&call);
  arena_free(&memory);
  device_close(&on);
}

static void adapters_rule_out(const char *path, layer_sizes sizes) {
  device on = open_fake_device(90, on_launch, STREAM, true);
  arena memory = {.device = &on};
  experts_call call = experts_example(&memory, CALL_WHOLE, COVEY_BF16, sizes);
  CHECK(strcmp(experts_path(&call), path) == 0);
  adapt(&call, 8);
  call.options.down_lora.rank = 0;
  CHECK(strcmp(experts_path(&call), "composed") == 0);
  experts_free(&call);
  arena_free(&memory);
  device_close(&on);
}

int main(void) {
  adapters_rule_out("few_tokens", one_token);
  adapters_rule_out("fused_gate", large);
  adapters_take_a_few_products_more(CALL_WHOLE, 4);
  adapters_take_a_few_products_more(CALL_FOR_TRAINING, 4);
  adapters_take_a_few_products_more(CALL_UP, 2);
  adapters_take_a_few_products_more(CALL_DOWN, 2);
  adapters_take_a_few_products_more(CALL_DOWN_BACKWARD, 5);
  adapters_take_a_few_products_more(CALL_UP_BACKWARD, 5);
  hopper_gathers_in_its_products(CALL_UP, 2, 0);
  hopper_gathers_in_its_products(CALL_FOR_TRAINING, 4, 512 + 256);
  hopper_gathers_in_its_products(CALL_DOWN_BACKWARD, 5, 256 + 64);
  hopper_gathers_in_its_products(CALL_UP_BACKWARD, 5, 0);
  calls_only_launch(90, true);
  calls_only_launch(90, false);
  calls_only_launch(80, true);
  one_experts_bias_gradient_takes_many_blocks(COVEY_BF16, 8);
  one_experts_bias_gradient_takes_many_blocks(COVEY_F64, 600);
  a_large_routing_reads_its_choices_a_few_times();
  for (int lends = 0; lends < 2; lends++) {
    failures(lends, CALL_ROUTE, many_experts);
    failures(lends, CALL_WHOLE, one_token);
    for (layer_function f = 0; f < FUNCTION_COUNT; f++) failures(lends, f, large);
    failures(lends, CALL_DOWN_BACKWARD, gathering);
  }
  return check_summary();
}
