/* What the CUDA host code launches, as a recording driver sees it. */
#include <inttypes.h>
#include <stdio.h>

#include "cuda/context.h"
#include "support/check.h"
#include "without_gpu/coverage.h"
#include "without_gpu/fake_driver.h"

/* One call's launches. */
typedef struct trace {
  int wide, general, with_large_table;
} trace;

static covey_context *context;
static coverage sum;
static trace seen;
static char stream; /* Only its address matters. */

static void open_gpu(int capability, int multiprocessors) {
  covey_context_destroy(context);
  fake_reset(capability, multiprocessors);
  if (covey_cuda_context_create(&fake.table, 0, &context) != COVEY_OK)
    give_up("sm_%d: %s", capability, covey_last_error());
}

/* A map that ends exactly where its operand does keeps padding and neighbours out of the sums. */
static void check_map(const void *bytes, covey_operand operand, int64_t side, int64_t k) {
  fake_tensor_map map;
  memcpy(&map, bytes, sizeof map);
  uint64_t length = (uint64_t)(operand.k_major ? k : side);
  uint64_t lines = (uint64_t)(operand.k_major ? side : k);
  CHECK(map.data == operand.data && map.extents[0] == length && map.extents[1] == lines);
  CHECK(operand.step == 1 && (lines == 1 || map.pitch_bytes == 2 * (uint64_t)operand.pitch));
  CHECK(map.box[0] == COVEY_WIDE_BOX && map.box[1] == COVEY_WIDE_BOX);
}

static void check_maps(const covey_table *table, uint32_t bytes) {
  const covey_record *record = covey_first_record(table);
  for (uint32_t place = 0; place < table->record_count; place++) {
    uint32_t at = covey_maps_at(table, record);
    if (!CHECK(at % 64 == 0 && at + 2 * sizeof(CUtensorMap) <= bytes)) return;
    covey_product p = covey_unpack_record(record);
    check_map(covey_table_at(table, at), p.a, p.m, p.k);
    check_map(covey_table_at(table, at + sizeof(CUtensorMap)), p.b, p.n, p.k);
    record = covey_next_record(record);
  }
}

static void on_launch(const fake_launch *launch) {
  const fake_kernel *kernel = launch->kernel;
  uint32_t bytes = (uint32_t)kernel->parameter_bytes;
  CHECK(launch->stream == (CUstream)&stream);
  CHECK(kernel->dtype == sum.list->options.dtype);
  /* Code that never waits for the previous kernel must not be started before that one ends. */
  CHECK(launch->dependent == (fake.capability == 90));
  coverage_add(&sum, launch->parameters, (covey_launch){kernel->wide, launch->blocks, bytes});
  if (kernel->wide) check_maps(launch->parameters, bytes);
  ++*(kernel->wide ? &seen.wide : &seen.general);
  seen.with_large_table += bytes > 4096;
}

/* Makes the call, checks its launches against the list and covey_gemm_explain, frees the list. */
static trace run(paper_list list) {
  sum = coverage_begin(&list);
  seen = (trace){0};
  fake.on_launch = on_launch;
  CHECK_THAT(covey_gemm(context, &list.options, list.problems, list.count, &stream) == COVEY_OK,
             "%s", covey_last_error());
  coverage_check(&sum);

  const char **names = (const char **)must_allocate((size_t)list.count, sizeof *names);
  int calls = fake.calls;
  if (CHECK(covey_gemm_explain(context, &list.options, list.problems, list.count, names) ==
            COVEY_OK)) {
    for (int64_t i = 0; i < list.count; i++) {
      const char *launched =
          sum.outputs[i].records ? covey_shape_name(sum.outputs[i].shape) : "none";
      CHECK_THAT(strcmp(names[i], launched) == 0, "%s ran, not %s", launched, names[i]);
    }
  }
  CHECK(fake.calls == calls);
  free((void *)names);
  coverage_free(&sum);
  sum = (coverage){0};
  paper_list_free(&list);
  return seen;
}

static void up_to_64_problems_take_one_launch_a_family(void) {
  static const list_shape shapes[] = {{"small", 1, 64, 200, 200, 0, 0, 0, 0},
                                      {"mixed", 60, 64, 200, 200, 20, 2000, 2000, 2000},
                                      {"large", 64, 64, 3000, 3000, 0, 0, 0, 0}};
  int with_both = 0;
  for (int seed = 0; seed < 300; seed++) {
    rng r = {(uint64_t)seed};
    paper_list list = paper_list_draw(&r, &shapes[seed % 3], all_dtypes[seed % 4]);
    trace call = run(list);
    CHECK_THAT(call.wide <= 1 && call.general <= 1, "seed %d", seed);
    with_both += call.wide && call.general;
  }
  CHECK(with_both > 0);

  /* The largest records: both addends, and a D that has no unit stride. */
  for (int64_t side = 8; side <= 2048; side *= 256) {
    paper_list list = paper_list_of(COVEY_F16, 64, side, side, side);
    for (int64_t i = 0; i < list.count; i++) {
      paper_list_add_addends(&list, i);
      list.problems[i].d.row_stride *= 2;
      list.problems[i].d.col_stride = 2;
    }
    trace call = run(list);
    CHECK(call.wide == (side > 8) && call.wide + call.general == 1);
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
    CHECK(call.wide <= 1 && call.general <= 1);
  }
}

static void short_lists_take_small_parameters(void) {
  CHECK(run(paper_list_of(COVEY_F16, 32, 64, 64, 64)).with_large_table == 0);
  CHECK(run(paper_list_of(COVEY_BF16, 8, 4096, 4096, 4096)).with_large_table == 0);
  /* Every length up to several launches crosses each boundary between sizes. */
  for (int64_t count = 1; count < 1100; count++) {
    trace call = run(paper_list_of(COVEY_F32, count, 9, 9, 9));
    CHECK(call.general <= 1 + count / 400);
    if (count < 220) run(paper_list_of(COVEY_F16, count, 512, 512, 512));
  }
}

static void empty_outputs_launch_nothing(void) {
  int launches = fake.launches;
  run(paper_list_of(COVEY_F16, 0, 8, 8, 8));
  run(paper_list_of(COVEY_F16, 3, 0, 8, 8));
  run(paper_list_of(COVEY_F64, 3, 8, 0, 8));
  CHECK(fake.launches == launches);
}

/* Forces each public name on lists of each length, which must reach all that was loaded. */
static void every_kernel_is_reachable(int capability, int multiprocessors) {
  static const list_shape shapes[] = {{"few", 1, 4, 700, 700, 0, 0, 0, 0},
                                      {"many", 300, 900, 300, 300, 3, 3000, 3000, 3000}};
  open_gpu(capability, multiprocessors);
  rng r = {(uint64_t)capability};
  for (int64_t d = 0; d < COUNT_OF(all_dtypes); d++) {
    const char *name = NULL;
    int32_t next = 0;
    do {
      for (int round = 0; round < 6; round++) {
        paper_list list = paper_list_draw(&r, &shapes[round % 2], all_dtypes[d]);
        list.options.kernel = name;
        run(list);
      }
      name = covey_kernel_name(context, all_dtypes[d], next++);
      if (name && capability != 90) CHECK(strncmp(name, "general_", 8) == 0);
    } while (name);
  }
  for (const fake_kernel *kernel = fake.kernels; kernel->name; kernel++)
    CHECK_THAT((kernel->launches > 0) == (!kernel->wide || capability == 90),
               "%s was launched %d times on sm_%d", kernel->name, kernel->launches, capability);
}

int main(void) {
  open_gpu(90, 132);
  up_to_64_problems_take_one_launch_a_family();
  small_problems_by_the_hundred_take_one_launch();
  short_lists_take_small_parameters();
  empty_outputs_launch_nothing();
  every_kernel_is_reachable(90, 114);
  every_kernel_is_reachable(80, 108);
  every_kernel_is_reachable(89, 128);
  every_kernel_is_reachable(100, 148);
  covey_context_destroy(context);
  return check_summary();
}
