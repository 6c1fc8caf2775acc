/* Quantised products whose results can be written down. */
#include <inttypes.h>

#include "support/gemm/checkpoint.h"
#include "support/gemm/run.h"
#include "support/ragged/layer.h"

enum { E4M3_ONE = 0x38, E4M3_NAN = 0x7f, TWO_E2M1_ONES = 0x22, BYTES = 256 };

/* D = A B in f32, where A is full of ones. It is committed, and A is filled. */
static gemm_list one_product(setting in, checkpoint_format format, int64_t m, int64_t n,
                             int64_t k) {
  gemm_list list = gemm_list_create(in.memory, in.dtype, 1);
  list.options.out_dtype = COVEY_F32;
  product *p = list.products;
  *p = (product){m, n, k, .alpha = 1, .exact = true};
  p->a = matrix_of(in.memory, in.dtype, m, k, k, 1, 1);
  p->d = matrix_of(in.memory, COVEY_F32, m, n, n, 1, (double)NAN);
  product_use_checkpoint(p, in.memory, format, 1);
  gemm_list_commit(&list);
  gemm_list_fill(&list);
  p->a.values = VALUES_PADDING; /* So that a test's own values stay. */
  return list;
}

static void set_a(const gemm_list *list, int64_t i, int64_t l, double value) {
  const matrix *a = &list->products->a;
  element_store(a->dtype, list->memory->before + matrix_offset(a, list->memory, i, l), value);
}

/* After a run. */
static double d_at(const gemm_list *list, int64_t i, int64_t j) {
  const arena *memory = list->memory;
  return element_load(COVEY_F32, memory->repeat + matrix_offset(&list->products->d, memory, i, j));
}

static void expect_column(const gemm_list *list, int64_t j, double expected, const char *name) {
  for (int64_t i = 0; i < list->products->m; i++) {
    double got = d_at(list, i, j);
    CHECK_THAT(isnan(expected) ? isnan(got) : got == expected,
               "%s: (%" PRId64 ", %" PRId64 ") is %g, not %g", name, i, j, got, expected);
  }
}

static void partial_blocks(setting in, int64_t m) {
  gemm_list list = one_product(in, block_fp8, m, 576, 160);
  const quantized *w = &list.products->weights;
  checkpoint_set_all(w, in.memory, E4M3_ONE, 1);
  for (int i = 0; i < 5; i++)
    for (int j = 0; j < 2; j++) scale_store(&w->scales, in.memory, 0, j, i, 1 << (i + j));
  CHECK(gemm_list_try_source(&list, "list"));
  for (int j = 0; j < 576; j++) expect_column(&list, j, 192 << j / 128, "partial blocks");
  gemm_list_free(&list);
}

static void a_scale_of_zero_or_nan_stays_in_its_block(setting in, int64_t m) {
  gemm_list list = one_product(in, block_fp8, m, 300, 256);
  const quantized *w = &list.products->weights;
  checkpoint_set_all(w, in.memory, E4M3_ONE, 1);
  scale_store(&w->scales, in.memory, 0, 1, 0, 0);
  scale_store(&w->scales, in.memory, 0, 1, 1, (double)NAN);
  CHECK(gemm_list_try_source(&list, "list"));
  const double sums[] = {128, NAN, 256};
  for (int j = 0; j < 300; j++) expect_column(&list, j, sums[j / 128], "zero and NaN");
  gemm_list_free(&list);
}

static void the_even_element_is_in_the_low_half(setting in, int64_t m) {
  for (int parity = 0; parity < 2; parity++) {
    gemm_list list = one_product(in, mxfp4, m, 1, 32);
    checkpoint_set_all(&list.products->weights, in.memory, 0x21, 1);
    for (int64_t i = 0; i < m; i++)
      for (int l = 0; l < 32; l++) set_a(&list, i, l, l % 2 == parity);
    CHECK(gemm_list_try_source(&list, "list"));
    expect_column(&list, 0, parity ? 16 : 8, "nibble order");
    gemm_list_free(&list);
  }
}

/* Both factors fill their significands, and the weight needs no rounding. */
static void a_long_sum_of_equal_products(setting in, int64_t m) {
  enum { K = 16384, E4M3_LARGEST = 0x7e };
  const double x = 1 - facts_of(in.dtype)->roundoff, expected = K * x * 1.75;
  gemm_list list = one_product(in, block_fp8, m, 2, K);
  list.products->exact = false;
  list.products->a.values = VALUES_CONSTANT;
  list.products->a.constant = x;
  checkpoint_set_all(&list.products->weights, in.memory, E4M3_LARGEST, 0x1p-8);
  CHECK(gemm_list_try_source(&list, "list"));
  CHECK_THAT(fabs(d_at(&list, m - 1, 1) / expected - 1) <= 0.001, "%.9g, not %.9g",
             d_at(&list, m - 1, 1), expected);
  gemm_list_free(&list);
}

/* Column j of B is full of the byte j, and row i of A picks the weight at k = i. That may be
 * rounded to the dtype once, and its scale not at all. */
static void every_code_is_decoded(setting in, int64_t m, covey_element element, double scale) {
  const checkpoint_format format = {element, COVEY_SCALE_F32, 1, 32, false};
  gemm_list list = one_product(in, format, m, BYTES, 64);
  const quantized *w = &list.products->weights;
  list.products->exact = false;
  checkpoint_set_all(w, in.memory, 0, scale);
  for (int j = 0; j < BYTES; j++) checkpoint_set_bytes(w, in.memory, j, j + 1, j);
  for (int64_t i = 0; i < m; i++)
    for (int l = 0; l < 64; l++) set_a(&list, i, l, l == i);
  CHECK(gemm_list_try_source(&list, "list"));
  for (int64_t i = 0; i < m; i++) {
    for (unsigned j = 0; j < BYTES; j++) {
      unsigned code = element == COVEY_E4M3 ? j : i % 2 ? j / 16 : j % 16;
      double weight = element_round(COVEY_F32, element_value(element, code) * scale);
      double got = d_at(&list, i, j);
      CHECK_THAT(
          isnan(weight) ? isnan(got) : got == weight || got == element_round(in.dtype, weight),
          "element %d: code %u times %g is %.9g, not %.9g", element, code, scale, got, weight);
    }
  }
  gemm_list_free(&list);
}

/* Column j has the scale byte j. An E8M0's global scale undoes it, even where it is subnormal. */
static void every_byte_of_a_scale_is_decoded(setting in, int64_t m, covey_scale_type type) {
  const checkpoint_format format = {COVEY_E2M1, type, 1, 64, true};
  gemm_list list = one_product(in, format, m, BYTES, 64);
  const quantized *w = &list.products->weights;
  checkpoint_set_all(w, in.memory, TWO_E2M1_ONES, 1);
  for (int j = 0; j < BYTES; j++) {
    in.memory->before[matrix_offset(&w->scales.at.first, in.memory, 0, j)] = (char)j;
    if (type == COVEY_SCALE_E8M0)
      scale_store(&w->global_scales, in.memory, 0, 0, j, ldexp(1, 127 - j));
  }
  CHECK(gemm_list_try_source(&list, "list"));
  for (unsigned j = 0; j < BYTES; j++) {
    double undone = j == BYTES - 1 ? (double)NAN : 1;
    expect_column(&list, j, 64 * (type == COVEY_SCALE_E8M0 ? undone : element_value(COVEY_E4M3, j)),
                  "every scale");
  }
  gemm_list_free(&list);
}

/* Groups end at 5, 5 and 128 of 200. All that lies past them is NaN, as are the idle group's
 * scales.
 */
static void padding_is_never_read(setting in, covey_cut cut) {
  const int64_t m = cut == COVEY_CUT_M ? 200 : 3, n = cut == COVEY_CUT_N ? 200 : 8;
  ragged_call call = layer_of_ones(in, cut, m, n, cut == COVEY_CUT_K ? 200 : 64, ENDS(5, 5, 128));
  product *p = &call.whole;
  product_use_checkpoint(p, in.memory, block_fp8, call.groups);
  call.nan_group = 1;
  layer_place(&call, 0);
  const quantized *w = &p->weights;
  checkpoint_set_all(w, in.memory, E4M3_ONE, 2);
  if (cut == COVEY_CUT_N) checkpoint_set_bytes(w, in.memory, 128, 200, E4M3_NAN);
  for (int64_t g = 0; g < call.groups && cut != COVEY_CUT_M; g++)
    scale_store(&w->scales, in.memory, g, cut == COVEY_CUT_K, cut == COVEY_CUT_N, (double)NAN);
  if (cut == COVEY_CUT_K)
    CHECK(layer_gives(&call, VALUES(10, 0, 246)));
  else
    CHECK(layer_gives(&call, VALUES(128, 128, 128, 0)));
}

/* On a GPU, warps then split K, and blocks take several jobs each: with 3 rows on two
 * multiprocessors, and with 150 on an H100. All groups share one B. */
static void few_rows_among_many_groups(setting in, int64_t m) {
  enum { GROUPS = 1100 };
  int64_t ends[GROUPS];
  for (int64_t g = 0; g < GROUPS; g++) ends[g] = m * (g + 1) / GROUPS;
  ragged_call call = layer_of_ones(in, COVEY_CUT_M, m, 192, 256, ends, GROUPS);
  product *p = &call.whole;
  p->a.values = VALUES_INTEGERS;
  product_use_checkpoint(p, in.memory, block_fp8, 1);
  p->weights.bytes.stride = p->weights.scales.at.stride = 0;
  layer_place(&call, 0);
  checkpoint_set_all(&p->weights, in.memory, E4M3_ONE, 1);
  CHECK(layer_gives(&call, NULL, 0));
}

/* ---- A is quantised too ---------------------------------------------------------------------- */

typedef struct recipe {
  checkpoint_format a, b;
} recipe;

/* D = A B in f32. It is committed, and all elements and scales are 1. */
static gemm_list fp8_product(setting in, recipe formats, int64_t m, int64_t n, int64_t k) {
  gemm_list list = gemm_list_create(in.memory, in.dtype, 1);
  list.options.out_dtype = COVEY_F32;
  product *p = list.products;
  *p = (product){m, n, k, .alpha = 1, .exact = true};
  p->d = matrix_of(in.memory, COVEY_F32, m, n, n, 1, (double)NAN);
  product_use_quantized_a(p, in.memory, formats.a, 1);
  product_use_checkpoint(p, in.memory, formats.b, 1);
  gemm_list_commit(&list);
  checkpoint_set_all(&p->quantized_a, in.memory, E4M3_ONE, 1);
  checkpoint_set_all(&p->weights, in.memory, E4M3_ONE, 1);
  return list;
}

static void set_byte(const arena *memory, const matrix *bytes, int64_t i, int64_t j, int byte) {
  memory->before[matrix_offset(bytes, memory, i, j)] = (char)byte;
}

static void expect_near(const gemm_list *list, int64_t i, int64_t j, double expected, double error,
                        const char *name) {
  const double got = d_at(list, i, j);
  CHECK_THAT(isnan(expected) ? isnan(got) : fabs(got - expected) <= error * fabs(expected),
             "%s on %s: (%" PRId64 ", %" PRId64 ") is %.9g, not %.9g", name, *list->kernels, i, j,
             got, expected);
}

static void partial_blocks_of_both(setting in, int64_t m) {
  gemm_list list = fp8_product(in, (recipe){group_fp8, block_fp8}, m, 576, 160);
  const product *p = list.products;
  for (int l = 0; l < 2; l++) {
    for (int i = 0; i < m; i++) scale_store(&p->quantized_a.scales, in.memory, 0, i, l, i + l);
    for (int j = 0; j < 5; j++) scale_store(&p->weights.scales, in.memory, 0, l, j, 1 << (j + l));
  }
  CHECK(gemm_list_try_source(&list, "list"));
  for (int i = 0; i < m; i++)
    for (int j = 0; j < 576; j++)
      expect_near(&list, i, j, (192 * i + 64) << j / 128, 0, "partial blocks");
  gemm_list_free(&list);
}

/* A has a NaN element in its first row and a NaN scale in its last. B has one of each too. */
static void a_nan_stays_in_its_row_or_block(setting in, recipe formats, int64_t m) {
  enum { N = 300, K = 272, SPOILED_COL = 7, SCALED_COL = 128 };
  gemm_list list = fp8_product(in, formats, m, N, K);
  const product *p = list.products;
  const int64_t block_n = formats.b.block_n;
  set_byte(in.memory, &p->a, 0, K - 1, E4M3_NAN);
  set_byte(in.memory, &p->b, 0, SPOILED_COL, E4M3_NAN);
  scale_store(&p->quantized_a.scales, in.memory, 0, m - 1, 0, (double)NAN);
  scale_store(&p->weights.scales, in.memory, 0, 0, SCALED_COL / block_n, (double)NAN);
  CHECK(gemm_list_try_source(&list, "list"));
  for (int64_t i = 0; i < m; i++) {
    for (int64_t j = 0; j < N; j++) {
      bool is_spoiled =
          i == 0 || i == m - 1 || j == SPOILED_COL || j / block_n == SCALED_COL / block_n;
      expect_near(&list, i, j, is_spoiled ? (double)NAN : K, 0, "NaN");
    }
  }
  gemm_list_free(&list);
}

/* 128 of these products fill 14 bits, so a sum that stays in the tensor cores soon stalls. */
static void a_long_sum_of_equal_fp8_products(setting in, recipe formats, int64_t m) {
  enum { K = 16384, E4M3_UNDER_TWO = 0x3f, E4M3_LARGEST = 0x7e };
  gemm_list list = fp8_product(in, formats, m, 2, K);
  list.products->exact = false;
  checkpoint_set_all(&list.products->quantized_a, in.memory, E4M3_UNDER_TWO, 0.3);
  checkpoint_set_all(&list.products->weights, in.memory, E4M3_LARGEST, 0.007);
  CHECK(gemm_list_try_source(&list, "list"));
  expect_near(&list, m - 1, 1, K * 1.875 * 0.3 * 448 * 0.007, 0.001, "a long sum");
  gemm_list_free(&list);
}

/* Row i of A has the byte i, and column j of B the byte j, among zeros. Their product is scaled in
 * f32, though both factors lie outside f16's range. */
static void every_pair_of_codes_is_multiplied(setting in, recipe formats) {
  enum { K = 64, PLACE = 37 };
  const double a_scale = (double)0.3e9F, b_scale = (double)0.7e-12F;
  gemm_list list = fp8_product(in, formats, BYTES, BYTES, K);
  product *p = list.products;
  p->exact = false;
  checkpoint_set_all(&p->quantized_a, in.memory, 0, a_scale);
  checkpoint_set_all(&p->weights, in.memory, 0, b_scale);
  for (int byte = 0; byte < BYTES; byte++) {
    set_byte(in.memory, &p->a, byte, PLACE, byte);
    set_byte(in.memory, &p->b, PLACE, byte, byte);
  }
  CHECK(gemm_list_try_source(&list, "list"));
  for (unsigned i = 0; i < BYTES; i++) {
    for (unsigned j = 0; j < BYTES; j++) {
      const double unscaled = element_value(COVEY_E4M3, i) * element_value(COVEY_E4M3, j);
      expect_near(&list, i, j, unscaled * a_scale * b_scale, 0x1p-22, "every pair");
    }
  }
  gemm_list_free(&list);
}

/* Groups end at 5, 5 and 128 of 200. ragged_try makes NaN of A's elements and scales past them. */
static void the_padding_of_a_is_never_used(setting in, recipe formats, covey_cut cut) {
  const bool cuts_k = cut == COVEY_CUT_K;
  ragged_call call =
      layer_of_ones(in, cut, cuts_k ? 3 : 200, 8, cuts_k ? 200 : 64, ENDS(5, 5, 128));
  product *p = &call.whole;
  product_use_quantized_a(p, in.memory, formats.a, 1);
  product_use_checkpoint(p, in.memory, formats.b, call.groups);
  call.nan_group = 1;
  layer_place(&call, 0);
  checkpoint_set_all(&p->quantized_a, in.memory, E4M3_ONE, 0.5);
  checkpoint_set_all(&p->weights, in.memory, E4M3_ONE, 4);
  if (cuts_k)
    CHECK(layer_gives(&call, VALUES(10, 0, 246)));
  else
    CHECK(layer_gives(&call, VALUES(128, 128, 128, 0)));
}

/* A's blocks have 128 rows, which the groups share out at 100 and 130. */
static void an_offset_may_fall_inside_a_block(setting in) {
  ragged_call call = layer_of_ones(in, COVEY_CUT_M, 300, 8, 64, ENDS(100, 128, 130, 256, 300));
  product *p = &call.whole;
  product_use_quantized_a(p, in.memory, block_fp8, 1);
  product_use_checkpoint(p, in.memory, block_fp8, call.groups);
  layer_place(&call, 0);
  checkpoint_set_all(&p->quantized_a, in.memory, E4M3_ONE, 1);
  checkpoint_set_all(&p->weights, in.memory, E4M3_ONE, 1);
  for (int i = 0; i < 3; i++) scale_store(&p->quantized_a.scales, in.memory, 0, i, 0, i + 1);
  CHECK(layer_gives(&call, VALUES(64, 64, 128, 128, 192)));
}

/* Hopper's kernel takes the first two recipes, and not the third. */
static void with_a_quantized_a(setting in) {
  const checkpoint_format short_blocks = {COVEY_E4M3, COVEY_SCALE_F32, 1, 32, false};
  const recipe recipes[] = {
      {group_fp8, block_fp8}, {row_fp8, row_fp8}, {short_blocks, short_blocks}};
  partial_blocks_of_both(in, 2);
  partial_blocks_of_both(in, 131);
  an_offset_may_fall_inside_a_block(in);
  for (const recipe *formats = recipes; formats < recipes + COUNT_OF(recipes); formats++) {
    for (int64_t m = 3; m <= 17; m += 14) {
      a_nan_stays_in_its_row_or_block(in, *formats, m);
      a_long_sum_of_equal_fp8_products(in, *formats, m);
    }
    every_pair_of_codes_is_multiplied(in, *formats);
    the_padding_of_a_is_never_used(in, *formats, COVEY_CUT_M);
    the_padding_of_a_is_never_used(in, *formats, COVEY_CUT_K);
  }
}

/* The tests take the values of codes from one function, so some of those are written down here. */
static void the_reference_knows_its_codes(void) {
  CHECK(element_value(COVEY_E4M3, 0x01) == 0x1p-9 && element_value(COVEY_E4M3, 0x08) == 0x1p-6);
  CHECK(element_value(COVEY_E4M3, 0xfe) == -448 && isnan(element_value(COVEY_E4M3, 0xff)));
  CHECK(element_value(COVEY_E2M1, 5) == 3 && element_value(COVEY_E2M1, 15) == -6);
  CHECK(element_value(COVEY_INT4, 0) == -8 && element_value(COVEY_INT4, 15) == 7);
}

int main(int argc, char **argv) {
  device on = device_from_arguments(argc, argv);
  arena memory = {.device = &on};
  the_reference_knows_its_codes();
  for (covey_dtype dtype = COVEY_F16; dtype <= COVEY_BF16; dtype++) {
    const setting in = {&memory, dtype, NULL};
    for (int64_t m = 2; m <= 17; m += 15) { /* Few rows and many take different kernels. */
      partial_blocks(in, m);
      a_scale_of_zero_or_nan_stays_in_its_block(in, m);
      the_even_element_is_in_the_low_half(in, m);
      a_long_sum_of_equal_products(in, m);
      for (covey_element element = COVEY_E4M3; element <= COVEY_INT4; element++) {
        every_code_is_decoded(in, m, element, 0.25);
        every_code_is_decoded(in, m, element, (double)0.3F);
      }
      every_byte_of_a_scale_is_decoded(in, m, COVEY_SCALE_E4M3);
      every_byte_of_a_scale_is_decoded(in, m, COVEY_SCALE_E8M0);
    }
    for (covey_cut cut = COVEY_CUT_M; cut <= COVEY_CUT_K; cut++) padding_is_never_read(in, cut);
    few_rows_among_many_groups(in, 3);
    few_rows_among_many_groups(in, 150);
    with_a_quantized_a(in);
  }
  arena_free(&memory);
  device_close(&on);
  return check_summary();
}
