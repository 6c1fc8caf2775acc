/* One of each kind of call, large enough to be shared among threads, on sums that round. */
#ifndef TESTS_CPU_WORK_H
#define TESTS_CPU_WORK_H

#include <stdlib.h>
#include <string.h>

#include "support/check.h"
#include "support/element.h"
#include "support/rng.h"

enum { WORK_INPUTS = 1 << 18, WORK_OUTPUTS = 1 << 19 };

/* 16-bit inputs and outputs lie at the same addresses as f32 ones, with room to spare. */
static float work_inputs[WORK_INPUTS];
static covey_dtype work_dtype;

static inline void draw_work_inputs(covey_dtype dtype) {
  work_dtype = dtype;
  rng r = {1};
  const int64_t size = facts_of(dtype)->size, count = (int64_t)sizeof work_inputs / size;
  for (int64_t at = 0; at < count; at++)
    element_store(dtype, (char *)work_inputs + at * size, (double)rng_between(&r, -999, 999) / 999);
}

static inline float *take(float **out, int64_t count) {
  *out += count;
  return *out - count;
}

/* A large product among small ones, and a thin one in each major. */
static inline covey_status work_on_list(covey_context *context, const char *kernel, float **out) {
  enum { COUNT = 300 };
  covey_gemm_problem problems[COUNT];
  rng r = {2};
  for (int at = 0; at < COUNT; at++) {
    int64_t m = rng_extent(&r, 24), n = rng_extent(&r, 24), k = rng_extent(&r, 24);
    if (at == 100) m = 300, n = 270, k = 260;
    if (at == 200 || at == 201) m = 3, n = 700, k = 300;
    const float *a = work_inputs + at, *b = work_inputs + 1000;
    problems[at] = (covey_gemm_problem){.m = m,
                                        .n = n,
                                        .k = k,
                                        .alpha = 0.7,
                                        .beta = at % 3 ? 0.3 : 0,
                                        .a = {a, k, 1},
                                        .b = {b, n, 1},
                                        .c = {a, n, 1},
                                        .d = {take(out, m * n + 1), n, 1}};
    if (at % 2) problems[at].b = (covey_input){b, 1, k};
  }
  const covey_gemm_options options = {
      .size = sizeof options, .dtype = work_dtype, .kernel = kernel};
  return covey_gemm(context, &options, problems, COUNT, NULL);
}

/* Few outputs and a K that is long enough to be split, for each of the three ways to multiply. */
static inline covey_status work_on_long_sums(covey_context *context, const char *kernel,
                                             float **out) {
  const covey_input windows = {work_inputs, 1, 3}, lines = {work_inputs + 5, 2, 1};
  covey_gemm_problem problems[] = {{.m = 50, .n = 20, .k = 8500, .a = windows, .b = lines},
                                   {.m = 2, .n = 20, .k = 30001, .a = lines, .b = windows},
                                   {.m = 3, .n = 5, .k = 70000, .a = windows, .b = lines}};
  for (covey_gemm_problem *p = problems; p < problems + COUNT_OF(problems); p++) {
    p->alpha = 0.7;
    p->bias = lines;
    p->d = (covey_output){take(out, p->m * p->n), p->n, 1};
  }
  const covey_gemm_options options = {
      .size = sizeof options, .dtype = work_dtype, .kernel = kernel};
  return covey_gemm(context, &options, problems, COUNT_OF(problems), NULL);
}

static inline void work_on_groups(covey_context *context, const char *kernel, float **out) {
  enum { M = 200, N = 130, K = 90 };
  static const int32_t offsets[] = {1, 1, 150, 157, 190};
  const covey_ragged_problem problem = {.size = sizeof problem,
                                        .whole = {.m = M,
                                                  .n = N,
                                                  .k = K,
                                                  .alpha = 1,
                                                  .a = {work_inputs, K, 1},
                                                  .b = {work_inputs, N, 1},
                                                  .d = {take(out, M * N), N, 1}},
                                        .group_strides = {.b = N * K},
                                        .groups = COUNT_OF(offsets),
                                        .offsets = offsets,
                                        .cut = COVEY_CUT_M};
  const covey_gemm_options options = {
      .size = sizeof options, .dtype = work_dtype, .kernel = kernel};
  REQUIRE_OK(covey_gemm_ragged(context, &options, &problem, NULL));
}

static inline void work_on_attention(covey_context *context, const char *kernel, int64_t keys,
                                     float **out) {
  enum {
    QUERIES = 200,
    HEADS = 4,
    KV_HEADS = 2,
    DIM = 17,
    ROW = HEADS * DIM,
    KV_ROW = KV_HEADS * DIM
  };
  float *lse = take(out, QUERIES * HEADS);
  const covey_attention_problem problem = {.queries = QUERIES,
                                           .keys = keys,
                                           .heads = HEADS,
                                           .kv_heads = KV_HEADS,
                                           .dim = DIM,
                                           .v_dim = DIM,
                                           .q = {work_inputs, ROW, DIM, 1},
                                           .k = {work_inputs + 1, KV_ROW, DIM, 1},
                                           .v = {work_inputs + 2, KV_ROW, DIM, 1},
                                           .out = {take(out, QUERIES * ROW), ROW, DIM, 1},
                                           .lse = {lse, QUERIES, 1}};
  covey_attention_gradients gradients = {.d_out = {work_inputs + 3, ROW, DIM, 1}};
  gradients.d_q = (covey_heads_output){take(out, QUERIES * ROW), ROW, DIM, 1};
  gradients.d_k = (covey_heads_output){take(out, keys * KV_ROW), KV_ROW, DIM, 1};
  gradients.d_v = (covey_heads_output){take(out, keys * KV_ROW), KV_ROW, DIM, 1};
  const covey_attention_options options = {
      .size = sizeof options, .dtype = work_dtype, .causal = 1, .kernel = kernel};
  REQUIRE_OK(covey_attention(context, &options, &problem, 1, NULL));
  REQUIRE_OK(covey_attention_backward(context, &options, &problem, &gradients, 1, NULL));
}

/* A batch with masks, sinks and dropout, whose d_bias sums over its members and heads. */
static inline void work_on_scores(covey_context *context, const char *kernel, float **out) {
  enum { MEMBERS = 3, QUERIES = 40, KEYS = 530, HEADS = 2, DIM = 17, ROW = HEADS * DIM };
  enum { OF_QUERIES = QUERIES * ROW, OF_KEYS = KEYS * ROW, ROWS = QUERIES * HEADS };
  uint8_t shown[MEMBERS * KEYS];
  for (int at = 0; at < MEMBERS * KEYS; at++) shown[at] = at % 7 > 0 && at % 500 < 400;
  covey_batched_problem problem = {
      .size = sizeof problem,
      .first = {QUERIES, KEYS, HEADS, HEADS, DIM, DIM, .q = {work_inputs, ROW, DIM, 1},
                .k = {work_inputs + 1, ROW, DIM, 1}, .v = {work_inputs + 2, ROW, DIM, 1},
                .bias = {work_inputs + 4, 0, KEYS, 1}, .sinks = work_inputs + 5},
      .members = MEMBERS,
      .strides = {.q = OF_QUERIES,
                  .k = OF_KEYS,
                  .v = OF_KEYS,
                  .out = OF_QUERIES,
                  .lse = ROWS,
                  .d_out = OF_QUERIES,
                  .d_q = OF_QUERIES,
                  .d_k = OF_KEYS,
                  .d_v = OF_KEYS,
                  .d_sinks = HEADS},
      .key_mask = {shown, KEYS, 1}};
  problem.first.out = (covey_heads_output){take(out, MEMBERS * OF_QUERIES), ROW, DIM, 1};
  problem.first.lse = (covey_output){take(out, MEMBERS * ROWS), QUERIES, 1};
  covey_attention_gradients gradients = {.d_out = {work_inputs + 3, ROW, DIM, 1}};
  gradients.d_q = (covey_heads_output){take(out, MEMBERS * OF_QUERIES), ROW, DIM, 1};
  gradients.d_k = (covey_heads_output){take(out, MEMBERS * OF_KEYS), ROW, DIM, 1};
  gradients.d_v = (covey_heads_output){take(out, MEMBERS * OF_KEYS), ROW, DIM, 1};
  gradients.d_bias = (covey_scores_output){take(out, QUERIES * KEYS), 0, KEYS, 1};
  gradients.d_sinks = take(out, MEMBERS * HEADS);
  const covey_attention_options options = {
      .size = sizeof options, .dtype = work_dtype, .kernel = kernel, .dropout = 0.1};
  REQUIRE_OK(covey_batched_attention(context, &options, &problem, NULL));
  REQUIRE_OK(covey_batched_attention_backward(context, &options, &problem, &gradients, NULL));
}

/* The caller frees the results. */
static inline float *work_results(covey_context *context, const char *kernel) {
  float *results = must_allocate(WORK_OUTPUTS, sizeof *results), *out = results;
  REQUIRE_OK(work_on_list(context, kernel, &out));
  REQUIRE_OK(work_on_long_sums(context, kernel, &out));
  work_on_groups(context, kernel, &out);
  work_on_attention(context, kernel, 150, &out);
  work_on_attention(context, kernel, 600, &out);
  work_on_scores(context, kernel, &out);
  CHECK(out <= results + WORK_OUTPUTS);
  return results;
}

static inline bool work_gives(covey_context *context, const char *kernel, const void *expected) {
  void *results = work_results(context, kernel);
  const bool same = memcmp(results, expected, WORK_OUTPUTS * sizeof(float)) == 0;
  free(results);
  return same;
}

static inline covey_context *context_with(covey_threads threads, int64_t max_threads) {
  const covey_context_options options = {
      .size = sizeof options, .threads = threads, .max_threads = max_threads};
  covey_context *context = NULL;
  REQUIRE_OK(covey_context_create(&options, &context));
  return context;
}

#endif
