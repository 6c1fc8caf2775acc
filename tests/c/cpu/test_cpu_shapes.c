/* Each CPU kernel on the shapes that have paths of their own, and against unreadable pages. */
#include "fence.h"
#include "support/check.h"
#include "support/gemm/draw.h"
#include "support/gemm/run.h"
#include "support/tester.h"

enum { LISTS = 3 };

static const char *only_kernel;

/* All of a list's problems are "large", and so between 3/4 of the size given and all of it. */
static const list_shape shapes[] = {
    {"several tiles and slabs", 1, 1, 0, 0, 1, 280, 720, 360},
    {"several tall tiles and deep slabs", 1, 1, 0, 0, 1, 560, 50, 750},
    {"few rows", 3, 3, 0, 0, 3, 8, 400, 200},
    {"few rows, very wide", 2, 2, 0, 0, 2, 2, 5800, 50},
    {"few rows, very deep", 3, 3, 0, 0, 3, 4, 30, 5800},
    {"few rows, wide and deep", 1, 1, 0, 0, 1, 2, 360, 5600},
    {"few columns", 3, 3, 0, 0, 3, 400, 2, 400},
    {"crowded rows", 2, 2, 0, 0, 2, 30, 120, 800},
    {"narrow and deep", 3, 3, 0, 0, 3, 4, 6, 900},
    {"tall and narrow", 2, 2, 0, 0, 2, 400, 2, 90},
    {"outer products", 3, 3, 0, 0, 3, 30, 900, 8},
    {"very wide outer products", 1, 1, 0, 0, 1, 3, 5800, 1},
    {"carried sums", 1, 1, 0, 0, 1, 14, 20, 7500},
    {"parts of K", 2, 2, 0, 0, 2, 13, 13, 12000},
};

static void test_special_shapes(arena *memory, covey_dtype dtype, const char *kernel) {
  if (!kernel || !selects(only_kernel, kernel)) return;
  for (const list_shape *shape = shapes; shape < shapes + COUNT_OF(shapes); shape++) {
    rng r = {mix_name(mix_name(dtype, kernel), shape->name)};
    for (int round = 0; round < (shape == shapes ? 1 : LISTS); round++) {
      gemm_list list = gemm_list_draw(memory, &r, shape, dtype, kernel);
      CHECK_THAT(gemm_list_try_source(&list, "list"), "%s", shape->name);
      gemm_list_free(&list);
    }
  }
}

static char *fences[4];

static covey_input ones_before(char *fence, covey_dtype dtype, int64_t rows, int64_t cols,
                               bool by_columns) {
  const int64_t size = facts_of(dtype)->size;
  char one[8], *data = fence - rows * cols * size;
  element_store(dtype, one, 1);
  for (char *at = data; at < fence; at += size) memcpy(at, one, (size_t)size);
  return by_columns ? (covey_input){data, 1, rows} : (covey_input){data, cols, 1};
}

/* With each matrix ending at a fence. */
static bool multiplies_ones(const arena *memory, rng *r, covey_dtype dtype, const char *kernel,
                            int64_t m, int64_t n, int64_t k) {
  const covey_gemm_options options = {.size = sizeof options, .dtype = dtype, .kernel = kernel};
  covey_gemm_problem p = {.m = m, .n = n, .k = k, .alpha = 1, .beta = rng_percent(r, 50)};
  p.a = ones_before(fences[0], dtype, m, k, rng_percent(r, 30));
  p.b = ones_before(fences[1], dtype, k, n, rng_percent(r, 30));
  p.c = ones_before(fences[2], dtype, m, n, false);
  p.d = (covey_output){(void *)ones_before(fences[3], dtype, m, n, false).data, n, 1};
  REQUIRE_OK(covey_gemm(memory->device->context, &options, &p, 1, NULL));
  const double expected = element_round(dtype, (double)k + p.beta);
  int wrong = 0;
  for (const char *at = p.d.data; at < fences[3]; at += facts_of(dtype)->size)
    wrong += element_load(dtype, at) != expected;
  return CHECK_THAT(wrong == 0, "%d wrong in %d by %d by %d", wrong, (int)m, (int)n, (int)k);
}

/* Every width and height of block; outer products; then narrow inputs, whose short lines are read
 * as whole vectors.
 */
static void test_edges(arena *memory, covey_dtype dtype, const char *kernel) {
  if (!kernel || !selects(only_kernel, kernel)) return;
  rng r = {dtype};
  for (int64_t m = 1; m <= 17; m++) {
    for (int64_t n = 1; n <= 67 || (n <= 280 && m <= 2); n++) {
      if (!multiplies_ones(memory, &r, dtype, kernel, m, n, rng_between(&r, 1, 90))) return;
    }
  }
  for (int64_t n = 1; n <= 330; n++) {
    if (!multiplies_ones(memory, &r, dtype, kernel, rng_between(&r, 1, 20), n,
                         rng_between(&r, 1, 8)))
      return;
  }
  for (int64_t m = 1; m <= 8; m++) {
    for (int64_t n = 1; n <= 20; n++) {
      if (!multiplies_ones(memory, &r, dtype, kernel, m, n, 8 * rng_between(&r, 32, 70))) return;
    }
  }
}

/* An argument names the one kernel to test. */
int main(int argc, char **argv) {
  if (argc > 1) only_kernel = argv[1];
  start_tester();
  device on = device_open("cpu");
  arena memory = {.device = &on};
  for (int64_t at = 0; at < COUNT_OF(fences); at++) fences[at] = new_fence();
  for_each_gemm_kernel(&memory, test_edges);
  for_each_gemm_kernel(&memory, test_special_shapes);
  arena_free(&memory);
  device_close(&on);
  return check_summary();
}
