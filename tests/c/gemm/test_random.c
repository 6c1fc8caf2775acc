/* The seeded random tester: every kernel of a back end, on every kind of list, against f64. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "support/census.h"
#include "support/check.h"
#include "support/gemm/draw.h"
#include "support/gemm/run.h"
#include "support/series.h"

static const char usage[] =
    "usage: test_random --backend cpu|cuda [--seed N] [--rounds N] [--kernel NAME|auto]\n"
    "                   [--dtype f16|bf16|f32|tf32|f64] [--source list|plan|table]\n"
    "                   [--list NAME] [--small] [--memcheck]";

/* Lists with long chains of jobs are slow to check, so a forced generic kernel gets them only if
 * they are asked for by name. */
typedef enum scale { SCALE_CPU = 1, SCALE_GPU = 2, SCALE_LONG_CHAINS = 4, SCALE_SMALL = 8 } scale;

/* Checks and frees a list. Adds to `taken` the problems that its kernel got. */
static bool try_list(gemm_list list, const precision *sums, const char *source_name,
                     int64_t *taken) {
  const char *kernel = list.options.kernel;
  list.options.allow_tf32 = sums->allow_tf32;
  bool right = gemm_list_try_source(&list, source_name);
  int64_t with_output = list.count - gemm_list_share(&list, "none");
  census_count(source_name ? source_name : "list, plan and table", with_output, right);
  *taken += kernel ? gemm_list_share(&list, kernel) : with_output;
  gemm_list_free(&list);
  return right;
}

/* Simple lists come first: a kernel's first failure is the one reported. The middle size of kernel
 * parameters is for "dozen" on an sm90 kernel and "dozens" on a generic one. "segment" fills a
 * table's first segment, "swarm" several launches; "tiles" and "tall" give each block many tiles.
 */
static const struct suite {
  scale scale;
  int64_t lists;
  list_shape shape;
} suites[] = {
    {SCALE_GPU, 4, {"one", 1, 1, 300, 300, 0, 0, 0, 0}},
    {SCALE_GPU, 3, {"few", 2, 8, 300, 520, 0, 0, 0, 0}},
    {SCALE_GPU, 1, {"deep", 2, 4, 700, 1500, 0, 0, 0, 0}},
    {SCALE_GPU, 1, {"dozen", 12, 16, 140, 140, 0, 0, 0, 0}},
    {SCALE_GPU, 1, {"dozens", 32, 40, 70, 70, 0, 0, 0, 0}},
    {SCALE_GPU, 1, {"mixed", 12, 40, 200, 260, 2, 700, 600, 560}},
    {SCALE_GPU, 1, {"hundred", 70, 130, 150, 200, 0, 0, 0, 0}},
    {SCALE_GPU, 1, {"segment", 255, 257, 40, 72, 0, 0, 0, 0}},
    {SCALE_GPU, 1, {"swarm", 1100, 1500, 40, 72, 0, 0, 0, 0}},
    {SCALE_GPU, 1, {"tiles", 1, 4, 260, 130, 1, 3400, 2900, 88}},
    {SCALE_LONG_CHAINS, 1, {"tall", 1, 4, 260, 130, 1, 190000, 24, 32}},

    {SCALE_CPU, 8, {"one", 1, 1, 150, 300, 0, 0, 0, 0}},
    {SCALE_CPU, 4, {"few", 2, 8, 150, 300, 0, 0, 0, 0}},
    {SCALE_CPU, 2, {"deep", 2, 4, 70, 1500, 0, 0, 0, 0}},
    {SCALE_CPU, 1, {"mixed", 12, 40, 70, 70, 1, 400, 300, 200}},
    {SCALE_CPU, 1, {"hundred", 70, 130, 70, 70, 0, 0, 0, 0}},
    {SCALE_CPU, 1, {"swarm", 1100, 1500, 20, 20, 0, 0, 0, 0}},

    {SCALE_SMALL, 1, {"few", 4, 6, 270, 140, 0, 0, 0, 0}},
    {SCALE_SMALL, 1, {"dozens", 20, 30, 70, 70, 0, 0, 0, 0}},
};

/* K is split in "middle". The longest sums take long in any kernel, so only covey's own choice gets
 * them. */
static const struct long_suite {
  scale scale;
  bool is_for_each_kernel;
  int64_t lists;
  long_shape shape;
} long_suites[] = {
    {SCALE_GPU, true, 2, {"middle", {2, 5}, {1, 600}, {500, 50000}, 1 << 29}},
    {SCALE_GPU, true, 1, {"long", {1, 2}, {1, 140}, {1 << 15, 1 << 20}, 1 << 28}},
    {SCALE_GPU, true, 1, {"equal", {2, 3}, {1, 70}, {1 << 14, 1 << 19}, 0}},
    {SCALE_GPU, false, 3, {"heavy", {1, 3}, {1, 600}, {2000, 50000}, INT64_C(1) << 31}},
    {SCALE_GPU, false, 2, {"endless", {1, 2}, {1, 20}, {(1 << 24) + 1, 1 << 25}, 0}},

    {SCALE_CPU, true, 3, {"middle", {2, 5}, {1, 600}, {500, 50000}, 1 << 27}},
    {SCALE_CPU, true, 1, {"long", {1, 2}, {1, 40}, {1 << 15, 1 << 19}, 1 << 27}},
    {SCALE_CPU, true, 2, {"equal", {2, 3}, {1, 20}, {1 << 14, 1 << 17}, 0}},
    {SCALE_CPU, false, 1, {"endless", {1, 1}, {1, 2}, {(1 << 24) + 1, 1 << 25}, 0}},

    {SCALE_SMALL, true, 1, {"middle", {2, 3}, {1, 40}, {4000, 20000}, 1 << 24}},
};

static rng begin_suite(const series_settings *asked, int64_t round, const char *kernel,
                       const precision *sums, const char *suite_name, progress *state) {
  snprintf(state->doing, sizeof state->doing,
           "--seed %" PRIu64 " --rounds %" PRId64 " --kernel %s --dtype %s --list %s", asked->seed,
           round + 1, kernel, sums->name, suite_name);
  uint64_t seed = rng_at(asked->seed, (uint64_t)round);
  return (rng){mix_name(mix_name(mix_name(seed, kernel), sums->name), suite_name)};
}

static bool run_round(const series_settings *asked, int64_t round, arena *memory,
                      const precision *sums, const char *name, progress *state, int64_t *taken) {
  unsigned scales = memory->device->backend == COVEY_BACKEND_CUDA ? SCALE_GPU : SCALE_CPU;
  if (scales == SCALE_GPU && (asked->shape || strncmp(name, "general_", 8) != 0))
    scales |= SCALE_LONG_CHAINS;
  if (asked->small) scales = SCALE_SMALL;
  const char *kernel = name == unforced ? NULL : name;
  for (const struct suite *suite = suites; suite < suites + COUNT_OF(suites); suite++) {
    if (!(suite->scale & scales) || !selects(asked->shape, suite->shape.name)) continue;
    rng r = begin_suite(asked, round, name, sums, suite->shape.name, state);
    for (int64_t i = 0; i < suite->lists; i++) {
      gemm_list list = gemm_list_draw(memory, &r, &suite->shape, sums->dtype, kernel);
      if (!try_list(list, sums, asked->variant, taken)) return false;
    }
  }
  for (const struct long_suite *suite = long_suites; suite < long_suites + COUNT_OF(long_suites);
       suite++) {
    if (!(suite->scale & scales) || !selects(asked->shape, suite->shape.name)) continue;
    if (kernel && !suite->is_for_each_kernel && !asked->shape) continue;
    rng r = begin_suite(asked, round, name, sums, suite->shape.name, state);
    for (int64_t i = 0; i < suite->lists; i++) {
      gemm_list list = gemm_list_draw_long(memory, &r, &suite->shape, sums->dtype, kernel);
      if (!try_list(list, sums, asked->variant, taken)) return false;
    }
  }
  return true;
}

static bool test_kernel(const series_settings *asked, arena *memory, const precision *sums,
                        const char *name, progress *state) {
  int64_t taken = 0;
  for (int64_t round = 0; round < asked->rounds; round++) {
    if (run_round(asked, round, memory, sums, name, state, &taken)) continue;
    printf("FAIL the above, from: %s\n", state->doing);
    return false;
  }
  printf("%s %-4s %-24s ran %" PRId64 " problems\n", taken ? "ok  " : "FAIL", sums->name, name,
         taken);
  return taken > 0;
}

static void test_all_kernels(const void *argument, progress *state) {
  const series_settings *asked = argument;
  device on = device_open(asked->backend);
  arena memory = {.device = &on, .separate = asked->memcheck};
  int64_t job = 0;
  for (const precision *sums = precisions; sums < precisions + COUNT_OF(precisions); sums++) {
    const char *name = "";
    for (int32_t index = 0; name != unforced; index++) {
      name = covey_kernel_name(on.context, sums->dtype, index);
      if (!name && index == 0) give_up("no kernel is listed for %s", sums->name);
      if (!name) name = unforced;
      if (!selects(asked->dtype, sums->name) || !selects(asked->kernel, name) ||
          !can_take(name, sums))
        continue;
      if (job++ < state->next_job) continue;
      state->next_job = job;
      state->failures += !test_kernel(asked, &memory, sums, name, state);
      state->doing[0] = '\0';
    }
  }
  if (job == 0) give_up("no kernel and dtype match the arguments");
  census_print();
  printf("%" PRId64 " of %" PRId64 " runs failed\n", state->failures, job);
  arena_free(&memory);
  device_close(&on);
}

static series_settings parse_arguments(int argc, char **argv) {
  series_settings asked = series_arguments(usage, "source", "list", argc, argv);
  bool has_source = false;
  for (int from = 0; from < SOURCE_COUNT; from++)
    has_source |= selects(asked.variant, source_names[from]);
  if (!has_source || asked.pass || asked.weights || asked.only_case >= 0) give_up("%s", usage);
  return asked;
}

int main(int argc, char **argv) {
  start_tester();
  series_settings asked = parse_arguments(argc, argv);
  if (!asked.memcheck) return supervise(test_all_kernels, &asked);
  progress state = {0}; /* A memory checker wants the one process that it started. */
  test_all_kernels(&asked, &state);
  return state.failures ? EXIT_FAILURE : EXIT_SUCCESS;
}
