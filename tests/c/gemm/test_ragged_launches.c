/* The host's part in a ragged product: one launch and nothing else, with sound tensor maps. */
#include "core/fault.h"
#include "gemm/choose_ragged.h"
#include "gemm/ragged_schedule.h"
#include "gemm/schedule.h"
#include "gemm/small_batch.h"
#include "support/check.h"
#include "support/without_gpu/watch.h"

#define STREAM fake_stream(1)

/* Addresses that the host cannot read. */
#define ADDRESS(number) covey_pointer_of((uint64_t)(number) << 40)

static covey_ragged_launch launched;
static bool was_small_batch;

/* A map ends with its lines, so that padding stays out of the sums and is never written. */
static void check_map(const void *bytes, covey_operand operand, int64_t side, int64_t k,
                      int64_t group_bytes, bool cuts_between_lines) {
  fake_tensor_map map;
  memcpy(&map, bytes, sizeof map);
  uint64_t pitch = (uint64_t)(covey_dtype_size(launched.product.out_dtype) * operand.pitch);
  CHECK(map.data == operand.data && map.rank == 4 && map.pitch_bytes[0] == pitch);
  CHECK(map.extents[0] == (uint64_t)(operand.k_major ? k : side));
  if (cuts_between_lines) {
    /* At the coordinates (COVEY_CLIP - end + line, COVEY_CLIP, end), all but `line` cancel. */
    CHECK(map.extents[1] == COVEY_CLIP && map.extents[2] > COVEY_CLIP);
    CHECK(map.extents[3] > (uint64_t)launched.product.offsets.limit && map.pitch_bytes[2] == pitch);
    CHECK(COVEY_CLIP * (map.pitch_bytes[0] + map.pitch_bytes[1]) == 0);
    return;
  }
  CHECK(map.extents[1] == (uint64_t)(operand.k_major ? side : k));
  CHECK(map.extents[3] == (uint64_t)(group_bytes ? launched.product.offsets.count : 1));
  CHECK(!group_bytes || map.pitch_bytes[2] == (uint64_t)group_bytes);
}

static void check_numbering(covey_numbering numbering, uint32_t matrices) {
  const covey_short_divisor divisors[] = {numbering.in_matrix, numbering.in_line};
  for (uint32_t number = 0; number < matrices * numbering.in_matrix.value; number++) {
    for (const covey_short_divisor *by = divisors; by < divisors + COUNT_OF(divisors); by++) {
      if (!CHECK(covey_short_quotient(number, *by) == number / by->value)) return;
    }
  }
}

static void check_small_batch(const fake_launch *launch) {
  const covey_small_batch *batch = launch->parameters;
  const covey_ragged *r = &batch->product;
  const uint32_t each = batch->products_of_block;
  launched = (covey_ragged_launch){.product = *r};
  CHECK(launch->blocks == covey_ceil_div(r->offsets.count, each) && r->cut == COVEY_CUT_NONE);
  CHECK(batch->a_pitch >= r->whole.m && batch->b_pitch >= r->whole.n);
  CHECK(each * batch->patches.in_matrix.value <= COVEY_SMALL_BATCH_THREADS);
  CHECK(r->whole.k * each * (batch->a_pitch + batch->b_pitch) *
            covey_accumulator_size(r->out_dtype) <=
        COVEY_SMALL_BATCH_SHARED_BYTES);
  check_numbering(batch->a, each);
  check_numbering(batch->b, each);
  check_numbering(batch->d, each);
  check_numbering(batch->patches, each);
}

static void on_launch(const fake_launch *launch) {
  was_small_batch = strstr(launch->kernel->name, "small_batch") != NULL;
  if (was_small_batch) {
    check_small_batch(launch);
    return;
  }
  memcpy(&launched, launch->parameters, sizeof launched);
  const covey_ragged *r = &launched.product;
  const covey_product *p = &r->whole;
  bool is_sm90 = covey_is_sm90(r->shape);
  const covey_ragged_extras extras = covey_extras_of(r);
  CHECK(launch->stream == STREAM && launch->kernel->ragged);
  CHECK(fake_room_at(launched.window_jobs, FAKE_DEVICE) >= extras.index_bytes &&
        !launched.window_jobs == !extras.index_bytes);
  CHECK(fake_room_at(launched.parts, FAKE_DEVICE) >= extras.parts_bytes);
  if (launch->kernel->indexes_groups) {
    CHECK(launch->blocks == 1 &&
          extras.index_bytes > (size_t)covey_window_count(r) * sizeof(int64_t));
    return;
  }
  if (launch->kernel->adds_parts) {
    CHECK(launch->blocks == extras.adding_blocks && !launched.error_flag);
    return;
  }
  CHECK(launch->kernel->family == covey_family_of(r->shape));
  CHECK((r->lanes_of_element > 0) == (strstr(launch->kernel->name, "tiny_batch") != NULL));
  CHECK(launch->kernel->is_long || (!extras.index_bytes && !extras.parts_bytes && p->k < 100000));
  CHECK(launch->blocks == r->blocks);
  CHECK(launch->cluster_blocks == (is_sm90 && r->split_k == 1 ? COVEY_SM90_CLUSTER : r->split_k));
  CHECK(fake_room_at(launched.error_flag, FAKE_PINNED) >= sizeof(uint64_t));
  if (!is_sm90) return;
  check_map(launched.a_map, p->a, p->m, p->k, r->strides.a,
            r->cut == (p->a.k_major ? COVEY_CUT_M : COVEY_CUT_K));
  check_map(launched.b_map, p->b, p->n, p->k, r->strides.b,
            r->cut == (p->b.k_major ? COVEY_CUT_N : COVEY_CUT_K));
  if (r->stores_by_map)
    check_map(launched.d_map, (covey_operand){p->d.data, p->d.row_stride, 1, true}, p->m, p->n,
              r->strides.d, r->cut == COVEY_CUT_M);
}

typedef struct sizes {
  int64_t m, n, k, groups;
} sizes;

/* Bits 0, 1 and 2 of `majors` make A, B and D column-major. */
static covey_ragged_problem problem_of(sizes s, covey_cut cut, int majors) {
  bool m = cut == COVEY_CUT_M, n = cut == COVEY_CUT_N, k = cut == COVEY_CUT_K;
  return (covey_ragged_problem){
      .size = sizeof(covey_ragged_problem),
      .whole = {s.m, s.n, s.k, .a = {ADDRESS(1), majors & 1 ? 1 : s.k, majors & 1 ? s.m : 1},
                .b = {ADDRESS(2), majors & 2 ? 1 : s.n, majors & 2 ? s.k : 1},
                .d = {(void *)ADDRESS(3), majors & 4 ? 1 : s.n, majors & 4 ? s.m : 1}, .alpha = 1},
      .group_strides = {.a = m || k ? 0 : s.m * s.k,
                        .b = n || k ? 0 : s.k * s.n,
                        .d = m || n ? 0 : s.m * s.n},
      .groups = s.groups,
      .offsets = cut == COVEY_CUT_NONE ? NULL : ADDRESS(4),
      .cut = cut};
}

static covey_context *open_gpu(int capability) {
  fake_reset(capability, 132);
  fake.on_launch = on_launch;
  return open_fake_gpu();
}

static bool cuts_lines(const covey_ragged_problem *p) {
  const covey_input a = p->whole.a, b = p->whole.b;
  const bool by_cut[] = {false, a.row_stride == 1, b.col_stride == 1,
                         a.col_stride == 1 || b.row_stride == 1};
  return by_cut[p->cut];
}

static void check_call(covey_context *context, covey_dtype dtype, const char *kernel,
                       const covey_ragged_problem *problem) {
  covey_gemm_options options = {
      .size = sizeof options, .dtype = dtype, .allow_tf32 = 1, .kernel = kernel};
  const char *name = NULL;
  int32_t split_k = 0;
  int calls = fake.calls, launches = fake.launches;
  REQUIRE_OK(covey_gemm_ragged_explain(context, &options, problem, &name, &split_k));
  CHECK(fake.calls == calls);
  REQUIRE_OK(covey_gemm_ragged(context, &options, problem, STREAM));
  const covey_ragged *r = &launched.product;
  const bool is_indexed = problem->offsets && problem->groups > 2048;
  CHECK(fake.scratch_in_use == 0);
  CHECK(fake.launches == launches + 1 + is_indexed + (r->split_parts > 0 && !was_small_batch) &&
        launched.product.offsets.ends == problem->offsets);
  CHECK(strcmp(name, was_small_batch       ? "small_batch"
                     : r->lanes_of_element ? "tiny_batch"
                                           : covey_shape_name(r->shape)) == 0);
  CHECK(split_k == (int32_t)(was_small_batch ? 1 : r->split_parts ? r->split_parts : r->split_k));
  const bool tma_cannot_cut =
      dtype == COVEY_F32 && covey_is_sm90(covey_shape_named(kernel)) && cuts_lines(problem);
  CHECK_THAT(!kernel || (strcmp(name, kernel) == 0) != tma_cannot_cut, "%s ran, not %s", name,
             kernel);
}

static void each_call_only_launches(int capability) {
  static const sizes all_sizes[] = {{8, 8, 8, 1},

                                    {64, 16, 16384, 2},
                                    {16384, 4096, 4096, 64},
                                    {64, 64, 64, 1000000}};
  covey_context *context = open_gpu(capability);
  int allocations = fake.allocations;
  for (int64_t d = 0; d < COUNT_OF(all_dtypes); d++) {
    const char *kernel = NULL;
    int32_t next = 0;
    do {
      for (int64_t i = 0; i < COUNT_OF(all_sizes) * 4 * 8; i++) {
        covey_ragged_problem p =
            problem_of(all_sizes[i / 32], (covey_cut)(i / 8 % 4), (int)(i % 8));
        check_call(context, all_dtypes[d], kernel, &p);
      }
      kernel = covey_kernel_name(context, all_dtypes[d], next++);
    } while (kernel);
    const covey_ragged_problem tiny = problem_of((sizes){2, 3, 400, 500}, COVEY_CUT_NONE, 0);
    check_call(context, all_dtypes[d], NULL, &tiny);
    for (int64_t i = 0; i < 300; i++) {
      const sizes small = {1 + i % 33, 1 + i % 31, 1 + i % 67, 100000};
      const covey_ragged_problem p = problem_of(small, COVEY_CUT_NONE, (int)(i % 8));
      check_call(context, all_dtypes[d], NULL, &p);
    }
  }
  CHECK(fake.allocations == allocations + 1 /* The pool of scratch. */ && fake.scratch_in_use == 0);
  CHECK(fake.copies == 0 && fake.synchronisations == 0 && fake.waits == 0 && fake.depth == 0);
  for (const fake_kernel *kernel = fake.kernels; kernel->name[0]; kernel++)
    CHECK_THAT((kernel->launches > 0) == (kernel->ragged && (!kernel->is_sm90 || capability == 90)),
               "%s was launched %d times on sm_%d", kernel->name, kernel->launches, capability);
  covey_context_destroy(context);
}

static const covey_gemm_options in_bf16 = {.size = sizeof in_bf16, .dtype = COVEY_BF16};
static const sizes layer = {4096, 1024, 1024, 8};

static void empty_outputs_need_no_driver(void) {
  covey_context *context = open_gpu(90);
  int calls = fake.calls;
  covey_ragged_problem problems[] = {problem_of((sizes){0, 8, 8, 3}, COVEY_CUT_M, 0),
                                     problem_of((sizes){8, 8, 8, 0}, COVEY_CUT_K, 0)};
  for (int i = 0; i < 2; i++)
    REQUIRE_OK(covey_gemm_ragged(context, &in_bf16, &problems[i], STREAM));
  CHECK(fake.calls == calls);
  covey_context_destroy(context);
}

static void each_driver_failure_is_reported(void) {
  covey_context *context = open_gpu(90);
  covey_ragged_problem p = problem_of(layer, COVEY_CUT_M, 0);
  int call = 0;
  do {
    fake.failed = NULL;
    fake.failing_call = fake.calls + ++call;
    covey_status status = covey_gemm_ragged(context, &in_bf16, &p, STREAM);
    CHECK(status == (fake.failed ? COVEY_DRIVER_ERROR : COVEY_OK) && fake.depth == 0);
    CHECK_THAT(!fake.failed || strstr(covey_last_error(), fake.failed), "%s", covey_last_error());
  } while (fake.failed);
  CHECK(call > 4 && launched.product.stores_by_map); /* Three maps and the launch. */
  fake.failing_call = 0;
  covey_context_destroy(context);
}

static void a_graph_has_one_node_and_can_report(void) {
  covey_context *context = open_gpu(90);
  covey_ragged_problem p = problem_of(layer, COVEY_CUT_K, 1);
  fake_queue *graph = fake_begin_capture(STREAM);
  REQUIRE_OK(covey_gemm_ragged(context, &in_bf16, &p, STREAM));
  fake_end_capture(STREAM);
  CHECK(graph->count == 1 && graph->object_count == 0 && !graph->invalidated);
  launched.error_flag = NULL;
  fake_replay(graph, STREAM);
  CHECK(covey_check_errors(context, STREAM) == COVEY_OK);
  if (CHECK(launched.error_flag)) *launched.error_flag = covey_fault_report(6, COVEY_FAULT_OFFSET);
  CHECK(covey_check_errors(context, STREAM) == COVEY_INVALID_ARGUMENT);
  CHECK(strstr(covey_last_error(), "offsets[6]"));

  /* The next call takes a report too, and neither waits nor launches. */
  if (launched.error_flag) *launched.error_flag = covey_fault_report(7, COVEY_FAULT_OFFSET);
  fake.launches = fake.synchronisations = 0;
  CHECK(covey_gemm_ragged(context, &in_bf16, &p, STREAM) == COVEY_INVALID_ARGUMENT);
  CHECK(strstr(covey_last_error(), "offsets[7]") && !fake.launches && !fake.synchronisations);
  CHECK(covey_gemm_ragged(context, &in_bf16, &p, STREAM) == COVEY_OK);
  fake_destroy_graph(graph);
  covey_context_destroy(context);
}

int main(void) {
  each_call_only_launches(90);
  each_call_only_launches(80);
  empty_outputs_need_no_driver();
  each_driver_failure_is_reported();
  a_graph_has_one_node_and_can_report();
  return check_summary();
}
