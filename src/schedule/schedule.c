/* Chooses each problem's shape and puts the problems in order. */
#include "schedule/schedule.h"

#include <string.h>

static const char *const shape_names[COVEY_SHAPE_COUNT] = {
    [COVEY_WIDE_128X256] = "wide_128x256",     [COVEY_WIDE_128X192] = "wide_128x192",
    [COVEY_WIDE_128X128] = "wide_128x128",     [COVEY_WIDE_128X64] = "wide_128x64",
    [COVEY_GENERAL_64X128] = "general_64x128", [COVEY_GENERAL_64X64] = "general_64x64",
    [COVEY_GENERAL_32X32] = "general_32x32"};

const char *covey_shape_name(covey_shape shape) { return shape_names[shape]; }

static covey_shape shape_named(const char *name) {
  for (covey_shape shape = 0; name && shape < COVEY_SHAPE_COUNT; ++shape) {
    if (strcmp(name, shape_names[shape]) == 0) return shape;
  }
  return COVEY_SHAPE_COUNT;
}

/* Tile times fall into levels an eighth of an octave apart: close enough to balance by, and few
 * enough to sort by counting. */
enum { LEVEL_BITS = 3, SHORTEST_OCTAVE = 9, LEVELS = 12 << LEVEL_BITS, RANKS = 3 * LEVELS };

static int rank_of(const covey_product *product, covey_shape shape) {
  const uint64_t cycles = (uint64_t)covey_longest_tile_cycles(product, shape);
  const int octave = 63 - __builtin_clzll(cycles);
  const int leading_bits = (int)(cycles >> (octave - LEVEL_BITS)) - (1 << LEVEL_BITS);
  const int level = ((octave - SHORTEST_OCTAVE) << LEVEL_BITS) + leading_bits;
  const int group = covey_is_wide(shape) ? 0 : shape == COVEY_GENERAL_32X32 ? 2 : 1;
  return group * LEVELS + (level < LEVELS ? LEVELS - 1 - level : 0);
}

static covey_survey survey_list(const covey_gemm_call *call, covey_gpu_facts gpu) {
  covey_survey survey = {.gpu = gpu, .dtype = call->dtype, .forced = shape_named(call->kernel)};
  for (int64_t index = 0; index < call->count; ++index) {
    if (!covey_has_output(&call->problems[index])) continue;
    const covey_product product = covey_product_of(&call->problems[index]);
    covey_survey_add(&survey, &product);
  }
  return survey;
}

static void sort_by_rank(const covey_entry *entries, int64_t count, covey_entry *sorted) {
  int64_t starts[RANKS + 1] = {0};
  for (int64_t at = 0; at < count; ++at) ++starts[entries[at].rank + 1];
  for (int rank = 0; rank < RANKS; ++rank) starts[rank + 1] += starts[rank];
  for (int64_t at = 0; at < count; ++at) sorted[starts[entries[at].rank]++] = entries[at];
}

covey_status covey_schedule_list(covey_schedule *schedule, const covey_gemm_call *call,
                                 covey_gpu_facts gpu) {
  COVEY_TRY(
      covey_workspace_acquire(&schedule->workspace, (size_t)call->count, 2 * sizeof(covey_entry)));
  schedule->call = call;
  schedule->gpu = gpu;
  schedule->entries = schedule->workspace.data;
  schedule->packed = 0;

  const covey_survey survey = survey_list(call, gpu);
  covey_entry *unsorted = schedule->entries + call->count;
  int64_t count = 0;
  for (int64_t index = 0; index < call->count; ++index) {
    const covey_gemm_problem *problem = &call->problems[index];
    if (!covey_has_output(problem)) continue;
    const covey_product product = covey_product_of(problem);
    const covey_shape shape = covey_choose_shape(&survey, &product);
    unsorted[count++] = (covey_entry){problem, shape, rank_of(&product, shape)};
  }
  sort_by_rank(unsorted, count, schedule->entries);
  schedule->count = count;
  return COVEY_OK;
}

void covey_schedule_release(covey_schedule *schedule) {
  covey_workspace_release(&schedule->workspace);
}
