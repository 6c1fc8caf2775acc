/* How a CPU kernel is chosen, the accuracy of each one's exp, tanh and split weights, and its NaNs
 * and subnormal numbers. */
#include <stdlib.h>

#include "cpu/context.h"
#include "support/check.h"
#include "support/element.h"
#include "support/rng.h"

static const char *explained(const covey_context *context, covey_dtype dtype, const char *forced) {
  double a = 0, d = 0;
  const covey_gemm_problem problem = {
      .m = 1, .n = 1, .k = 1, .alpha = 1, .a = {&a, 1, 1}, .b = {&a, 1, 1}, .d = {&d, 1, 1}};
  const covey_gemm_options options = {.size = sizeof options, .dtype = dtype, .kernel = forced};
  const char *kernel = NULL;
  REQUIRE_OK(covey_gemm_explain(context, &options, &problem, 1, &kernel));
  return kernel;
}

static void test_default(const char *variable, covey_dtype dtype,
                         const covey_cpu_instruction_set *expected) {
  setenv("COVEY_CPU_KERNEL", variable, 1);
  covey_context *context = NULL;
  REQUIRE_OK(covey_context_create(NULL, &context));
  CHECK(strcmp(explained(context, dtype, NULL), expected->kernel) == 0);
  CHECK(strcmp(explained(context, dtype, "cpu_portable"), "cpu_portable") == 0);
  CHECK(dtype != COVEY_BF16 || strstr(covey_context_description(context), expected->title));
  CHECK(covey_cpu_instruction_set_for(context, NULL, dtype) == expected);
  /* A set for one dtype leaves the others to a set with the same f32 kernels. */
  const covey_cpu_instruction_set *for_f64 =
      covey_cpu_instruction_set_for(context, NULL, COVEY_F64);
  CHECK(!for_f64->pairs && for_f64->f32 == expected->f32);
  covey_context_destroy(context);
}

static void test_unknown_default(void) {
  setenv("COVEY_CPU_KERNEL", "fastest", 1);
  covey_context *context = NULL;
  CHECK(covey_context_create(NULL, &context) == COVEY_INVALID_ARGUMENT && !context);
  CHECK(strstr(covey_last_error(), "COVEY_CPU_KERNEL is \"fastest\""));
  CHECK(strstr(covey_last_error(), "cpu_portable"));
}

/* A score's weight against an lse of 0, which is at most 1. */
static double exp_by(const covey_cpu_kernels *kernels, double x) {
  double row[8] = {0}, gradients[8] = {0};
  element_store(kernels->dtype, row, x);
  const covey_scores plain = {.softcap = 0};
  kernels->differentiate(&(covey_cpu_score_row){row, 1, {0, 1}, 1, .scores = &plain},
                         &(covey_cpu_row_terms){0}, COVEY_CPU_BY_PRODUCT, gradients);
  return element_load(kernels->dtype, row);
}

/* A score under a cap of 1. */
static double tanh_by(const covey_cpu_kernels *kernels, double x) {
  double row[8] = {0};
  covey_cpu_softmax softmax = {-INFINITY, 0};
  element_store(kernels->dtype, row, x);
  const covey_scores capped = {.softcap = 1};
  kernels->weigh(&(covey_cpu_score_row){row, 1, {0, 1}, 1, .scores = &capped}, &softmax, NULL, 0);
  return softmax.greatest;
}

static double last_places(covey_dtype dtype, double got, long double expected) {
  return (double)(fabsl(got - expected) / ldexpl(2 * facts_of(dtype)->roundoff, ilogbl(expected)));
}

static void test_functions(const char *name, const covey_cpu_kernels *kernels) {
  const covey_dtype dtype = kernels->dtype;
  const double range = dtype == COVEY_F64 ? 708 : 87;
  rng r = {dtype};
  for (int trial = 0; trial < 20000; trial++) {
    const double fraction = (double)(rng_next(&r) >> 11) * 0x1p-52 - 1;
    const double x = element_round(dtype, ldexp(fraction * range, -(int)rng_between(&r, 0, 16)));
    const double in_exp = last_places(dtype, exp_by(kernels, x), expl(fmin(x, 0)));
    const double in_tanh = last_places(dtype, tanh_by(kernels, x), tanhl(x));
    if (!CHECK_THAT(in_exp <= 2 && in_tanh <= 4, "%s at %a: exp is %g places off, and tanh %g",
                    name, x, in_exp, in_tanh))
      break;
  }
  CHECK(exp_by(kernels, 0) == 1 && exp_by(kernels, -1000) == 0 && exp_by(kernels, -INFINITY) == 0);
  CHECK(isnan(exp_by(kernels, NAN)));
  CHECK(tanh_by(kernels, 0) == 0 && tanh_by(kernels, INFINITY) == 1 &&
        tanh_by(kernels, -1e30) == -1);
}

/* If one input's payload survived, the way that the work was cut would decide which. */
static void test_nans_are_alike(const char *kernel, covey_dtype dtype, int64_t m, int64_t step) {
  enum { MOST_M = 19, N = 37, K = 70 };
  static uint64_t a[MOST_M * K], b[K * N], d[MOST_M * N * 2];
  const size_t size = (size_t)facts_of(dtype)->size;
  memset(a, 0xFF, sizeof a);
  memset(b, 0xFF, sizeof b);
  for (size_t at = 0; at < (size_t)MOST_M * K; at++) ((uint8_t *)a)[at * size] ^= at % 61;
  for (size_t at = 0; at < (size_t)K * N; at++) ((uint8_t *)b)[at * size] ^= at % 59;
  const covey_gemm_problem problem = {
      .m = m, .n = N, .k = K, .alpha = 1, .a = {a, K, 1}, .b = {b, 1, K}, .d = {d, N * step, step}};
  const covey_gemm_options options = {.size = sizeof options, .dtype = dtype, .kernel = kernel};
  covey_context *context = NULL;
  REQUIRE_OK(covey_context_create(NULL, &context));
  REQUIRE_OK(covey_gemm(context, &options, &problem, 1, NULL));
  covey_context_destroy(context);
  bool are_alike = isnan(element_load(dtype, d));
  for (int64_t at = 1; at < m * N; at++)
    are_alike &= memcmp(d, (char *)d + (size_t)(at * step) * size, size) == 0;
  CHECK_THAT(are_alike, "%s, %s, m %d, step %d", kernel, facts_of(dtype)->name, (int)m, (int)step);
}

/* Weights times the identity, whose last column is made infinite. */
static void test_split_weights(const covey_cpu_instruction_set *set) {
  enum { ROWS = 20, SIDE = 130 };
  static float weights[ROWS * SIDE], out[ROWS * SIDE];
  static uint16_t values[SIDE * SIDE];
  rng r = {5};
  for (int at = 0; at < ROWS * SIDE; at++)
    weights[at] =
        at % 7 ? ldexpf((float)rng_between(&r, 1 << 23, 1 << 24), -(int)rng_between(&r, 24, 90))
               : 1;
  for (int at = 0; at < SIDE; at++)
    element_store(COVEY_BF16, &values[at * SIDE + at], at + 1 < SIDE ? 1 : INFINITY);
  const covey_cpu_slab slab = {.rows = ROWS,
                               .cols = SIDE,
                               .depth = SIDE,
                               .a = {(char *)weights, SIDE, 1, COVEY_F32},
                               .b = {(char *)values, SIDE, 1, COVEY_BF16},
                               .out = {(char *)out, SIDE, 1, COVEY_F32},
                               .alpha = 1};
  static covey_cpu_shelf shelf;
  covey_cpu_scratch *scratch = covey_cpu_take_scratch(&shelf);
  if (!scratch) give_up("no scratch");
  set->pairs->multiply(&slab, &(covey_cpu_ahead){0}, scratch);
  free(scratch);
  for (int at = 0; at < ROWS * SIDE; at++) {
    const bool is_right = at % SIDE + 1 < SIDE
                              ? fabsf(out[at] - weights[at]) <= weights[at] * (0x1p-16F + 0x1p-22F)
                              : out[at] == INFINITY;
    if (!CHECK_THAT(is_right, "%s: %a became %a", set->kernel, weights[at], out[at])) break;
  }
}

/* The manual offers the sets without pairs to those who need bf16's subnormal numbers. */
static void test_subnormals(const covey_cpu_instruction_set *set) {
  enum { SIDE = 32 };
  uint16_t a[SIDE * SIDE], b[SIDE * SIDE];
  float d[SIDE * SIDE];
  for (int at = 0; at < SIDE * SIDE; at++) {
    element_store(COVEY_BF16, &a[at], 0x1p-130);
    element_store(COVEY_BF16, &b[at], 0x1p125);
  }
  const covey_gemm_problem problem = {.m = SIDE,
                                      .n = SIDE,
                                      .k = SIDE,
                                      .alpha = 1,
                                      .a = {a, SIDE, 1},
                                      .b = {b, SIDE, 1},
                                      .d = {d, SIDE, 1}};
  const covey_gemm_options options = {
      .size = sizeof options, .dtype = COVEY_BF16, .out_dtype = COVEY_F32, .kernel = set->kernel};
  covey_context *context = NULL;
  REQUIRE_OK(covey_context_create(NULL, &context));
  REQUIRE_OK(covey_gemm(context, &options, &problem, 1, NULL));
  covey_context_destroy(context);
  CHECK_THAT(d[0] == (set->pairs ? 0.0F : 1.0F), "%s gave %a", set->kernel, d[0]);
}

static void test_set(const covey_cpu_instruction_set *set, covey_dtype dtype) {
  test_default(set->kernel, dtype, set);
  if (facts_of(dtype)->size > 2) test_functions(set->kernel, covey_cpu_kernels_of(set, dtype));
  if (dtype == COVEY_BF16) test_subnormals(set);
  if (set->pairs && set->pairs->splits_f32) test_split_weights(set);
  for (int form = 0; form < 4; form++)
    test_nans_are_alike(set->kernel, dtype, form & 1 ? 3 : 19, form & 2 ? 2 : 1);
}

int main(void) {
  for (const covey_dtype *dtype = all_dtypes; dtype < all_dtypes + COUNT_OF(all_dtypes); dtype++) {
    test_default("", *dtype, covey_cpu_instruction_set_at(*dtype, 0));
    const covey_cpu_instruction_set *set = NULL;
    for (int32_t at = 0; (set = covey_cpu_instruction_set_at(*dtype, at)); at++)
      test_set(set, *dtype);
  }
  test_unknown_default();
  return check_summary();
}
