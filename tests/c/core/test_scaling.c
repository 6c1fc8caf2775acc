/* At ten times the benchmark's counts, nothing that can be counted grows faster than the work. */
#include <inttypes.h>

#include "support/any/heap.h"
#include "support/any/workload.h"
#include "support/check.h"
#ifdef COVEY_HAS_CUDA
#include "support/without_gpu/lender.h"
#include "support/without_gpu/watch.h"
#endif

/* Hash sets and a plan's blocks take powers of two, so ten times as much may take sixteen. */
enum { TIMES = 10, TIMES_ROUNDED = 16 };

/* The benchmark's most problems, groups, sequences and experts. */
static int64_t count_for(operation which) {
  if (which <= ANY_TABLE) return 4096;
  return which == ANY_RAGGED || which >= ANY_ROUTE ? 128 : 256;
}

static void expect_growth(operation which, const char *what, int64_t before, int64_t after,
                          int64_t times) {
  CHECK_THAT(after <= times * before, "%s: %s grow from %" PRId64 " to %" PRId64,
             operation_name(which), what, before, after);
}

static heap_state use_on_cpu(operation which, int64_t count) {
  any_call call = workload_of(which, count, 2, false);
  const covey_context_options where = {.size = sizeof where, .max_threads = 1};
  covey_context *context = NULL;
  heap = (heap_state){0};
  REQUIRE_OK(covey_context_create(&where, &context));
  REQUIRE_OK(any_call_run(context, &call));
  covey_context_destroy(context);
  any_call_free(&call);
  return heap;
}

/* Only checks, plans and layers take memory that follows the count. */
static void check_cpu(operation which) {
  const heap_state one = use_on_cpu(which, count_for(which));
  const heap_state ten = use_on_cpu(which, TIMES * count_for(which));
  const bool is_constant =
      which == ANY_TABLE || which == ANY_RAGGED || (which >= ANY_PACKED && which <= ANY_ROUTE);
  expect_growth(which, "the CPU's bytes", one.bytes, ten.bytes, is_constant ? 1 : TIMES);
  CHECK_THAT(ten.requests <= one.requests + 1, "%s: allocations grow from %d to %d",
             operation_name(which), one.requests, ten.requests);
}

#ifdef COVEY_HAS_CUDA
typedef struct gpu_use {
  int64_t launches, driver_calls, blocks, host_bytes, driver_bytes, scratch_bytes;
} gpu_use;

static gpu_use use;

static void count_blocks(const fake_launch *launch) { use.blocks += launch->blocks; }

static gpu_use use_on_gpu(operation which, int64_t count, int64_t side, int capability) {
  any_call call = workload_of(which, count, side, true);
  fake_reset(capability, 132);
  fake.on_launch = count_blocks;
  heap = (heap_state){0};
  covey_context *context = open_fake_gpu();
  context->allocator = paper_lender();
  use = (gpu_use){.driver_calls = -fake.calls};
  REQUIRE_OK(any_call_run(context, &call));
  use.launches = fake.launches;
  use.driver_calls += fake.calls;
  use.scratch_bytes = (int64_t)lender.bytes;
  use.host_bytes = heap.bytes;
  use.driver_bytes = fake.allocated_bytes;
  covey_context_destroy(context);
  fake_free_pools(heap_free);
  any_call_free(&call);
  return use;
}

/* Only lists, which travel in the kernels' parameters, take ever more launches as they grow. */
static void check_gpu(operation which, int64_t side, int capability) {
  const gpu_use one = use_on_gpu(which, count_for(which), side, capability);
  const gpu_use ten = use_on_gpu(which, TIMES * count_for(which), side, capability);
  const bool is_list =
      which == ANY_LIST || which == ANY_ATTENTION || which == ANY_ATTENTION_BACKWARD;
  CHECK(one.launches > 0);
  /* A routing to that many experts goes by digits. */
  const int64_t for_digits = which >= ANY_ROUTE ? 3 : 0;
  expect_growth(which, "launches", one.launches, ten.launches - for_digits, is_list ? TIMES : 1);
  expect_growth(which, "driver calls", one.driver_calls, ten.driver_calls, TIMES);
  /* The header bounds a routing's scratch by a constant. */
  const int64_t for_routing = which >= ANY_ROUTE ? 300000 : 0;
  expect_growth(which, "blocks", one.blocks, ten.blocks,
                which == ANY_ROUTE || which == ANY_LORA ? TIMES_ROUNDED : TIMES);
  expect_growth(which, "scratch bytes", one.scratch_bytes, ten.scratch_bytes - for_routing,
                which == ANY_ROUTE ? 0 : TIMES);
  expect_growth(which, "the driver's bytes", one.driver_bytes, ten.driver_bytes, TIMES_ROUNDED);
  /* Short lists are checked in 16 KB of the stack. */
  expect_growth(which, "host bytes", one.host_bytes + 16384, ten.host_bytes, TIMES_ROUNDED);
}
#endif

int main(void) {
  for (operation which = 0; which < OPERATION_COUNT; which++) {
    check_cpu(which);
#ifdef COVEY_HAS_CUDA
    const bool is_attention = which >= ANY_ATTENTION && which <= ANY_BATCHED_BACKWARD;
    const int64_t large = is_attention ? 128 : 1024;
    check_gpu(which, 40, 90);
    check_gpu(which, large, 90);
    check_gpu(which, large, 80);
#endif
  }
  return check_summary();
}
