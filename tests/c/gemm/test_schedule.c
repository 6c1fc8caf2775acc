/* Each schedule computes its list, and covers every output element exactly once. */
#include <stdio.h>

#include "gemm/preparation.h"
#include "support/check.h"
#include "support/without_gpu/coverage.h"

static const covey_gpu_facts h100 = {.multiprocessors = 132, .has_sm90 = true};

static _Alignas(COVEY_TABLE_ALIGNMENT) struct {
  unsigned char bytes[COVEY_LARGE_TABLE];
  uint64_t guard;
} room;
static covey_table *const table = (covey_table *)&room;

static covey_gemm_call call_of(const paper_list *list) {
  const covey_gemm_options *options = &list->options;
  return (covey_gemm_call){.dtypes = {options->dtype, options->out_dtype, options->bias_dtype},
                           .allow_tf32 = options->allow_tf32,
                           .kernel = options->kernel,
                           .problems = list->problems,
                           .count = list->count};
}

static int64_t outputs_by_shape[COVEY_SHAPE_COUNT], split_by_shape[COVEY_SHAPE_COUNT];

static void check_schedule(const paper_list *list, covey_gpu_facts gpu) {
  covey_gemm_call call = call_of(list);
  covey_schedule schedule;
  if (!CHECK(covey_schedule_list(&schedule, &call, gpu) == COVEY_OK)) return;
  coverage sum = coverage_begin(list);
  while (schedule.packed < schedule.count) {
    int64_t before = schedule.packed;
    memset(&room, 0x5a, sizeof room);
    uint64_t guard = room.guard;
    covey_launch launch = covey_pack_launch(&schedule, table, sizeof room.bytes);
    if (!CHECK(schedule.packed > before && room.guard == guard &&
               launch.bytes <= sizeof room.bytes))
      break;
    /* A persistent block that had to wait for a multiprocessor would double the time. */
    CHECK(gpu.has_sm90 || launch.family == COVEY_FAMILY_GENERIC);
    if (launch.family == COVEY_FAMILY_SM90) CHECK(launch.blocks <= (uint32_t)gpu.multiprocessors);
    coverage_add(&sum, table, launch);
  }
  coverage_check(&sum);
  CHECK(sum.parts_bytes == schedule.parts_bytes);
  for (int64_t i = 0; i < list->count; i++) {
    if (!sum.outputs[i].records) continue;
    CHECK(covey_has_shape(gpu, call.dtypes.in, sum.outputs[i].shape));
    outputs_by_shape[sum.outputs[i].shape] += !call.kernel;
    split_by_shape[sum.outputs[i].shape] += !call.kernel && sum.outputs[i].split.parts > 1;
  }
  coverage_free(&sum);
  covey_schedule_release(&schedule);
}

static void random_lists(void) {
  static const list_shape shapes[] = {
      {"one", 1, 1, 5000, 5000, 0, 0, 0, 0},
      {"few", 2, 12, 1500, 3000, 0, 0, 0, 0},
      {"mixed", 20, 100, 300, 300, 6, 6000, 6000, 4000},
      {"hundreds", 100, 700, 600, 900, 0, 0, 0, 0},
      {"swarm", 1000, 3000, 48, 80, 2, 2000, 2000, 2000},
      {"long", 1, 6, 700, 300000, 0, 0, 0, 0},
      {"one long", 50, 300, 200, 200, 2, 300, 300, 3000000},
      {"tall", 1, 4, 64, 64, 2, 300000, 300, 500},
      {"flat", 1, 4, 64, 64, 2, 300, 300000, 500},
  };
  static const int multiprocessors[] = {2, 3, 7, 16, 60, 78, 108, 114, 132, 132, 144, 257, 300};
  for (int seed = 0; seed < 1500 && !check_failure_count(); seed++) {
    rng r = {(uint64_t)seed};
    const list_shape *shape = &shapes[seed % COUNT_OF(shapes)];
    covey_gpu_facts gpu = {.multiprocessors = RNG_PICK(&r, multiprocessors)};
    gpu.has_sm90 = rng_percent(&r, 85);
    covey_dtype dtype = rng_percent(&r, 70) ? COVEY_BF16 : RNG_PICK(&r, all_dtypes);
    paper_list list = paper_list_draw(&r, shape, dtype);
    covey_shape forced = (covey_shape)rng_between(&r, 0, COVEY_SHAPE_COUNT - 1);
    if (rng_percent(&r, 50) && covey_has_shape(gpu, dtype, forced))
      list.options.kernel = covey_shape_name(forced);
    check_schedule(&list, gpu);
    if (check_failure_count())
      printf("FAIL the above: seed %d, %d multiprocessors\n", seed, gpu.multiprocessors);
    paper_list_free(&list);
  }
  for (int shape = 0; shape < COVEY_SHAPE_COUNT; shape++)
    CHECK_THAT(outputs_by_shape[shape] > 0 && split_by_shape[shape] > 0,
               "%s is never chosen, or never split", covey_shape_name((covey_shape)shape));
}

static covey_dtype dtype_for(covey_shape shape) {
  return covey_has_shape(h100, COVEY_BF16, shape) ? COVEY_BF16 : COVEY_F32;
}

/* Every grid of tiles up to a few bands, so every parity of rows, columns and leftovers. */
static void small_grids(void) {
  for (int shape = 0; shape < COVEY_SHAPE_COUNT; shape++) {
    for (int64_t down = 1; down <= 3 * COVEY_BAND + 2; down++) {
      for (int64_t across = 1; across <= 5; across++) {
        paper_list list =
            paper_list_of(dtype_for((covey_shape)shape), 2,
                          down * covey_shape_rows((covey_shape)shape) - down % 3,
                          across * covey_shape_cols((covey_shape)shape) - across % 2, 64);
        list.options.kernel = covey_shape_name((covey_shape)shape);
        check_schedule(&list, h100);
        paper_list_free(&list);
      }
    }
  }
}

static void sides_past_31_bits(void) {
  int64_t side = (INT64_C(1) << 31) + 77;
  paper_list list = paper_list_of(COVEY_F16, 4, 3, side, 100);
  paper_list_resize(&list, 1, (1 << 30) - 1, 9, 8); /* The tallest for the sm90 kernel. */
  paper_list_resize(&list, 2, 200, 300, side);
  paper_list_resize(&list, 3, 200, 300, COVEY_MAX_EXTENT);
  check_schedule(&list, h100);
  paper_list_free(&list);
}

static bool gets_long_generic_kernel(covey_dtype dtype, int64_t m, int64_t n, int64_t k) {
  const covey_gpu_facts ampere = {.multiprocessors = 108};
  paper_list list = paper_list_of(dtype, 1, m, n, k);
  covey_gemm_call call = call_of(&list);
  covey_schedule schedule;
  if (covey_schedule_list(&schedule, &call, ampere) != COVEY_OK) give_up("%s", covey_last_error());
  const covey_launch launch = covey_pack_launch(&schedule, table, sizeof room.bytes);
  CHECK(launch.adding_blocks == 0); /* A split would need the long kernel too. */
  covey_schedule_release(&schedule);
  paper_list_free(&list);
  return launch.is_long;
}

static void an_output_that_fills_the_gpu_keeps_the_short_kernel_longer(covey_dtype dtype) {
  const int64_t span = covey_dtype_is_half(dtype) ? 4096 : 1024;
  CHECK(!gets_long_generic_kernel(dtype, 4096, 2048, span + 1));
  CHECK(!gets_long_generic_kernel(dtype, 4096, 2048, 8192));
  CHECK(gets_long_generic_kernel(dtype, 4096, 2048, 8193));
  /* Just under 2^23 elements. */
  CHECK(!gets_long_generic_kernel(dtype, 4096, 2047, span));
  CHECK(gets_long_generic_kernel(dtype, 4096, 2047, span + 1));
}

/* Too many tiles to walk: their number must fit a grid, and the last must lie at the far end. */
static void largest_outputs(covey_shape shape, int64_t m, int64_t n) {
  paper_list list = paper_list_of(dtype_for(shape), 5, m, n, 1);
  list.options.kernel = covey_shape_name(shape);
  covey_gemm_call call = call_of(&list);
  covey_schedule schedule;
  if (covey_schedule_list(&schedule, &call, h100) != COVEY_OK) give_up("%s", covey_last_error());
  for (int launches = 0; schedule.packed < schedule.count && CHECK(launches < 5); launches++) {
    covey_launch launch = covey_pack_launch(&schedule, table, sizeof room.bytes);
    const covey_record *last = covey_find_record(table, table->jobs - 1);
    covey_shape used = covey_record_shape(last);
    int64_t rows = covey_shape_rows(used), cols = covey_shape_cols(used);
    int64_t tiles = covey_ceil_div(m, rows) * covey_ceil_div(n, cols);
    int64_t jobs = covey_is_sm90(used) ? covey_ceil_div(tiles, COVEY_SM90_CLUSTER) : tiles;
    CHECK(launch.blocks <= INT32_MAX && table->jobs == jobs * table->record_count);
    covey_extent tile = covey_job_extent(last, used, 1, table->jobs - 1, 0);
    CHECK(tile.rows > 0 && tile.row < m && tile.row + COVEY_BAND * rows >= m);
    CHECK(tile.cols > 0 && tile.col < n && tile.col + COVEY_SM90_CLUSTER * cols >= n);
  }
  covey_schedule_release(&schedule);
  paper_list_free(&list);
}

/* Each turn of each segment goes to one worker, and no worker gets two more than another. */
static void segments_are_dealt_once(uint64_t seed) {
  enum { MOST_SEGMENTS = 40, MOST_TURNS = 700 };
  rng r = {seed};
  uint32_t turns[MOST_SEGMENTS], total = 0;
  covey_resident resident = {.turns = turns,
                             .segments = (uint32_t)rng_between(&r, 1, MOST_SEGMENTS)};
  int empty_percent = (int)rng_between(&r, 0, 100);
  for (uint32_t s = 0; s < resident.segments; s++)
    total += turns[s] = rng_percent(&r, empty_percent) ? 0 : (uint32_t)rng_extent(&r, MOST_TURNS);
  uint32_t workers = (uint32_t)rng_between(&r, 1, rng_percent(&r, 50) ? 8 : 600), dealt = 0;
  bool taken[MOST_SEGMENTS][MOST_TURNS] = {{false}};
  for (uint32_t worker = 0; worker < workers; worker++) {
    covey_cursor cursor = {0, 0, 0};
    uint32_t share = 0;
    for (; covey_next_turn(&resident, &cursor, worker, workers); share++) {
      uint32_t turn = cursor.turn;
      if (!CHECK(cursor.segment < resident.segments && turn < turns[cursor.segment] &&
                 !taken[cursor.segment][turn]))
        return;
      taken[cursor.segment][turn] = true;
    }
    CHECK(share == total / workers || share == total / workers + 1);
    dealt += share;
  }
  CHECK_THAT(dealt == total, "seed %d: %u of %u turns", (int)seed, dealt, total);
}

static void turns_add_up_past_32_bits(void) {
  const uint32_t turns[] = {INT32_MAX, INT32_MAX, INT32_MAX}, workers = 1U << 29;
  covey_resident resident = {.turns = turns, .segments = 3};
  covey_cursor cursor = {0, 0, 0};
  uint32_t turn = 0, share = 0;
  for (; share < 13 && covey_next_turn(&resident, &cursor, 5, workers); share++) turn = cursor.turn;
  CHECK(share == 12 && turn == INT32_MAX - 3);
}

static void blocks_are_distinct_workers(void) {
  enum { MOST_BLOCKS = 1200 };
  for (uint32_t blocks = 1; blocks <= MOST_BLOCKS; blocks++) {
    bool taken[MOST_BLOCKS] = {false};
    for (uint32_t block = 0; block < blocks; block++) {
      uint32_t worker = covey_generic_worker(block, blocks);
      if (!CHECK_THAT(worker < blocks && !taken[worker], "block %u of %u", block, blocks)) return;
      taken[worker] = true;
    }
  }
}

int main(void) {
  blocks_are_distinct_workers();
  for (uint64_t seed = 0; seed < 2000; seed++) segments_are_dealt_once(seed);
  turns_add_up_past_32_bits();
  random_lists();
  small_grids();
  sides_past_31_bits();
  for (int64_t d = 0; d < COUNT_OF(all_dtypes); d++)
    an_output_that_fills_the_gpu_keeps_the_short_kernel_longer(all_dtypes[d]);
  for (int shape = 0; shape < COVEY_SHAPE_COUNT; shape++) {
    largest_outputs((covey_shape)shape, COVEY_MAX_EXTENT, 8);
    largest_outputs((covey_shape)shape, 8, COVEY_MAX_EXTENT);
    largest_outputs((covey_shape)shape, 1 << 19, 1 << 19);
  }
  return check_summary();
}
