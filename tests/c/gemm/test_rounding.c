/* Every 16-bit pattern goes through each operand: ties, subnormals, overflow, infinities, NaN. */
#include "support/check.h"
#include "support/gemm/run.h"

enum { PATTERNS = 1 << 16, SIDE = 1 << 8 };

/* The tests' own rounding, against values worked out from the formats' definitions. */
static void check_the_reference(void) {
  static const struct {
    double value;
    covey_dtype dtype;
    uint16_t bits;
  } known[] = {
      {1 + 0x1p-11, COVEY_F16, 0x3c00},
      {1 + 0x3p-11, COVEY_F16, 0x3c02},
      {1 + 0x1p-11 + 0x1p-40, COVEY_F16, 0x3c01},
      {65519.99, COVEY_F16, 0x7bff},
      {-65520, COVEY_F16, 0xfc00},
      {0x1p-25, COVEY_F16, 0x0000},
      {0x1.01p-25, COVEY_F16, 0x0001},
      {0x3p-25, COVEY_F16, 0x0002},
      {0x1.ffcp-15, COVEY_F16, 0x0400},
      {1 + 0x1p-8, COVEY_BF16, 0x3f80},
      {1 + 0x3p-8, COVEY_BF16, 0x3f82},
      {0x1.ffp127, COVEY_BF16, 0x7f80},
      {-0x1p-133, COVEY_BF16, 0x8001},
      {0x1p-134, COVEY_BF16, 0x0000},
  };
  for (int64_t i = 0; i < COUNT_OF(known); i++) {
    uint16_t bits[4] = {0}; /* Room for any dtype. */
    element_store(known[i].dtype, bits, known[i].value);
    CHECK_THAT(bits[0] == known[i].bits, "%a became %#x", known[i].value, bits[0]);
    CHECK(element_load(known[i].dtype, bits) == element_round(known[i].dtype, known[i].value));
  }
}

static void fill_with_every_pattern(const matrix *x, const arena *memory) {
  for (int64_t pattern = 0; pattern < PATTERNS; pattern++) {
    uint16_t bits = (uint16_t)pattern;
    int64_t offset = matrix_offset(x, memory, pattern / x->cols, pattern % x->cols);
    memcpy(memory->before + offset, &bits, sizeof bits);
  }
}

/* D = scale * A * 1, where A is a column. The layouts suit every kernel. */
static product through_a(arena *memory, covey_dtype dtype, covey_dtype out, double scale) {
  product p = {.m = PATTERNS, .n = 1, .k = 1, .alpha = scale, .exact = true};
  p.a = matrix_of(memory, dtype, PATTERNS, 1, 1, PATTERNS, (double)NAN);
  p.b = matrix_of(memory, dtype, 1, 1, 8, 1, 1);
  p.d = matrix_of(memory, out, PATTERNS, 1, 1, 1, (double)NAN);
  return p;
}

/* D = 0 * 0, for an addend to be put in. */
static product square_of_zeros(arena *memory, covey_dtype dtype, covey_dtype out) {
  product p = {.m = SIDE, .n = SIDE, .k = 8, .alpha = 1, .exact = true};
  p.a = matrix_of(memory, dtype, SIDE, 8, 8, 1, 0);
  p.b = matrix_of(memory, dtype, 8, SIDE, SIDE, 1, 0);
  p.d = matrix_of(memory, out, SIDE, SIDE, SIDE, 1, (double)NAN);
  return p;
}

static void widens_exactly(arena *memory, covey_dtype dtype, const char *kernel) {
  if (facts_of(dtype)->size != 2) return;
  gemm_list list = gemm_list_create(memory, dtype, 2);
  list.options.kernel = kernel;
  list.options.out_dtype = COVEY_F32;
  list.options.bias_dtype = dtype;
  list.products[0] = through_a(memory, dtype, COVEY_F32, 1);
  list.products[1] = square_of_zeros(memory, dtype, COVEY_F32);
  list.products[1].bias = matrix_of(memory, dtype, SIDE, SIDE, SIDE, 1, (double)NAN);
  gemm_list_commit(&list);
  fill_with_every_pattern(&list.products[0].a, memory);
  fill_with_every_pattern(&list.products[1].bias, memory);
  CHECK(gemm_list_run_and_verify(&list));
  gemm_list_free(&list);
}

static void narrows_to_nearest_even(arena *memory, covey_dtype dtype, const char *kernel) {
  if (facts_of(dtype)->size != 2) return;
  /* Each product is exact in f32. They make ties and overflow; underflow; and near ties. */
  static const double scales[] = {1.5, -0x1p-3, 1 + 0x3p-12};
  gemm_list list = gemm_list_create(memory, dtype, 2 * COUNT_OF(scales));
  list.options.kernel = kernel;
  for (int64_t i = 0; i < COUNT_OF(scales); i++) {
    product *pair = &list.products[2 * i];
    pair[0] = through_a(memory, dtype, dtype, scales[i]);
    pair[1] = square_of_zeros(memory, dtype, dtype);
    pair[1].c = matrix_of(memory, dtype, SIDE, SIDE, SIDE, 1, (double)NAN);
    pair[1].beta = scales[i];
  }
  gemm_list_commit(&list);
  for (int64_t i = 0; i < list.count; i++)
    fill_with_every_pattern(i % 2 ? &list.products[i].c : &list.products[i].a, memory);
  CHECK(gemm_list_run_and_verify(&list));
  gemm_list_free(&list);
}

/* 1 + 2^-23 has no TF32 form, and 1 + 2^-52 no f32 form. */
static void keeps_the_last_bit(arena *memory, covey_dtype dtype, const char *kernel) {
  if (facts_of(dtype)->size == 2) return;
  double above_one = 1 + 2 * facts_of(dtype)->roundoff;
  gemm_list list = gemm_list_create(memory, dtype, 3);
  list.options.kernel = kernel;
  list.options.allow_tf32 = dtype == COVEY_F64; /* It concerns f32 alone. */
  for (int i = 0; i < 3; i++) {
    product *p = &list.products[i];
    *p = (product){.m = 40, .n = 40, .k = 1, .alpha = i == 2 ? above_one : 1, .exact = true};
    p->a = matrix_of(memory, dtype, 40, 1, 1, 1, i == 0 ? above_one : 1);
    p->b = matrix_of(memory, dtype, 1, 40, 40, 1, i == 1 ? above_one : 1);
    p->d = matrix_of(memory, dtype, 40, 40, 40, 1, (double)NAN);
  }
  gemm_list_commit(&list);
  CHECK(gemm_list_run_and_verify(&list));
  gemm_list_free(&list);
}

/* Each of these products is exact in f32, or overflows. Split into bf16 parts, the factors are not
 * finite, lose bits, or give infinities of both signs. */
static void f32_has_its_whole_range(arena *memory, covey_dtype dtype, const char *kernel) {
  if (dtype != COVEY_F32) return;
  static const double factors[][2] = {{(double)INFINITY, 1},      {-(double)INFINITY, 0x1.01ff02p0},
                                      {(double)INFINITY, 0},      {0x1.01ff02p100, 0x1.01ff02p100},
                                      {0x1.fffffep127, 0.5},      {0x1.fffffep63, 0x1p64},
                                      {0x1.234566p-120, 0x1p100}, {0x1.234566p-102, 0x1p100},
                                      {0x1p-149, 0x1p120},        {0x1p-133, 0x1.fffffep100},
                                      {0x1.2345p-70, 0x1p-60},    {(double)NAN, 1}};
  gemm_list list = gemm_list_create(memory, dtype, 2 * COUNT_OF(factors));
  list.options.kernel = kernel;
  for (int64_t i = 0; i < list.count; i++) {
    product *p = &list.products[i];
    *p = (product){.m = 70, .n = 70, .k = 1, .alpha = 1, .exact = true};
    p->a = matrix_of(memory, dtype, 70, 1, 1, 1, factors[i / 2][i % 2]);
    p->b = matrix_of(memory, dtype, 1, 70, 70, 1, factors[i / 2][1 - i % 2]);
    p->d = matrix_of(memory, dtype, 70, 70, 70, 1, 7);
  }
  gemm_list_commit(&list);
  CHECK(gemm_list_run_and_verify(&list));
  gemm_list_free(&list);
}

/* A GPU rounds A and B to the nearest TF32, and nothing else. The CPU rounds nothing. */
static void tf32_keeps_11_bits(arena *memory, covey_dtype dtype, const char *kernel) {
  if (dtype != COVEY_F32) return;
  double fine = 1 + 0x1p-11 + 0x1p-20;
  gemm_list list = gemm_list_create(memory, dtype, 3);
  list.options.kernel = kernel;
  list.options.allow_tf32 = 1;
  for (int i = 0; i < 3; i++) {
    product *p = &list.products[i];
    *p = (product){.m = 40, .n = 140, .k = 1, .alpha = i == 2 ? fine : 1};
    p->a = matrix_of(memory, dtype, 40, 1, 4, 1, i == 0 ? fine : 1);
    p->b = matrix_of(memory, dtype, 1, 140, 140, 1, i == 1 ? fine : 1);
    p->d = matrix_of(memory, dtype, 40, 140, 140, 1, (double)NAN);
  }
  gemm_list_commit(&list);
  for (int from = 0; from < SOURCE_COUNT; from++) {
    CHECK(gemm_list_try_source(&list, source_names[from]));
    for (int i = 0; i < 3; i++) {
      bool rounds = i < 2 && memory->device->backend == COVEY_BACKEND_CUDA;
      CHECK_THAT(matrix_is_full_of(&list.products[i].d, memory, memory->repeat,
                                   rounds ? 1 + 0x1p-10 : fine),
                 "the above, in problem %d of a %s", i, source_names[from]);
    }
  }
  gemm_list_free(&list);
}

int main(int argc, char **argv) {
  device on = device_from_arguments(argc, argv);
  arena memory = {.device = &on};
  check_the_reference();
  for_each_gemm_kernel(&memory, widens_exactly);
  for_each_gemm_kernel(&memory, narrows_to_nearest_even);
  for_each_gemm_kernel(&memory, keeps_the_last_bit);
  for_each_gemm_kernel(&memory, f32_has_its_whole_range);
  for_each_gemm_kernel(&memory, tf32_keeps_11_bits);
  arena_free(&memory);
  device_close(&on);
  return check_summary();
}
