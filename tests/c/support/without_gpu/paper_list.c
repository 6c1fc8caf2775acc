#include "support/without_gpu/paper_list.h"

#include <stdlib.h>

#include "support/check.h"

enum { OWNER_SHIFT = 32, OPERAND_SHIFT = 28 };
typedef enum operand { OPERAND_A = 1, OPERAND_B, OPERAND_C, OPERAND_BIAS, OPERAND_D } operand;

static void *address_of(int64_t index, operand which, int64_t byte) {
  return (void *)(uintptr_t)((index << OWNER_SHIFT) + ((int64_t)which << OPERAND_SHIFT) + byte);
}

int64_t paper_list_owner(const void *address) {
  return (int64_t)((uintptr_t)address >> OWNER_SHIFT);
}

void paper_list_resize(paper_list *list, int64_t index, int64_t m, int64_t n, int64_t k) {
  int64_t n_pitch = (n + 7) / 8 * 8, k_pitch = (k + 7) / 8 * 8;
  list->problems[index] = (covey_gemm_problem){.m = m,
                                               .n = n,
                                               .k = k,
                                               .a = {address_of(index, OPERAND_A, 0), k_pitch, 1},
                                               .b = {address_of(index, OPERAND_B, 0), n_pitch, 1},
                                               .d = {address_of(index, OPERAND_D, 0), n_pitch, 1},
                                               .alpha = 1};
}

void paper_list_add_addends(paper_list *list, int64_t index) {
  covey_gemm_problem *p = &list->problems[index];
  p->c = (covey_input){address_of(index, OPERAND_C, 0), p->n, 1};
  p->bias = (covey_input){address_of(index, OPERAND_BIAS, 0), 0, 1};
  p->beta = 0.5 + (double)index;
}

paper_list paper_list_of(covey_dtype dtype, int64_t count, int64_t m, int64_t n, int64_t k) {
  paper_list list = {{sizeof list.options, dtype, dtype, dtype, 0, NULL, 0, NULL, NULL},
                     count,
                     must_allocate((size_t)count, sizeof(covey_gemm_problem))};
  for (int64_t i = 0; i < count; i++) paper_list_resize(&list, i, m, n, k);
  return list;
}

static covey_input draw_matrix(rng *r, matrix x, int aligned_percent, int64_t index,
                               operand which) {
  static const layout_style others[] = {LAYOUT_PACKED, LAYOUT_ODD, LAYOUT_GENERAL};
  layout_style style = rng_percent(r, aligned_percent) ? LAYOUT_ALIGNED : RNG_PICK(r, others);
  int64_t skew = matrix_draw_strides(&x, r, style, which == OPERAND_D);
  if (rng_percent(r, 3)) { /* Past 32 bits, and sometimes past a tensor map's 40. */
    int64_t *pitch = llabs(x.row_stride) > llabs(x.col_stride) ? &x.row_stride : &x.col_stride;
    *pitch = (rng_percent(r, 70) ? 1 : -1) * (INT64_C(1) << rng_between(r, 30, 40));
  }
  return (covey_input){address_of(index, which, skew * facts_of(x.dtype)->size), x.row_stride,
                       x.col_stride};
}

static void draw_problem(paper_list *list, rng *r, const list_shape *shape, int aligned,
                         int64_t index) {
  bool large = index < shape->large_count;
  int64_t m = rng_extent(r, large ? shape->large_m : shape->most_side);
  int64_t n = rng_extent(r, large ? shape->large_n : shape->most_side);
  int64_t k = rng_extent(r, large ? shape->large_k : shape->most_k);
  covey_gemm_problem *p = &list->problems[index];
  *p = (covey_gemm_problem){.m = m, .n = n, .k = k};
  p->alpha = rng_percent(r, 5) ? 0 : 1.0 / (double)(index + 3);
  p->beta = rng_percent(r, 70) ? 0 : -1.0 / (double)(index + 7);

  const covey_gemm_options *options = &list->options;
  matrix result = {.dtype = options->out_dtype, .rows = m, .cols = n};
  matrix a = {.dtype = options->dtype, .rows = m, .cols = k};
  matrix b = {.dtype = options->dtype, .rows = k, .cols = n};
  p->a = draw_matrix(r, a, aligned, index, OPERAND_A);
  p->b = draw_matrix(r, b, aligned, index, OPERAND_B);
  p->c = draw_matrix(r, result, aligned, index, OPERAND_C);
  if (rng_percent(r, 30)) p->bias = draw_matrix(r, result, 0, index, OPERAND_BIAS);
  covey_input d = draw_matrix(r, result, aligned, index, OPERAND_D);
  p->d = (covey_output){(void *)d.data, d.row_stride, d.col_stride};
}

paper_list paper_list_mixed(int64_t count) {
  paper_list list = paper_list_of(COVEY_BF16, count, 8, 8, 7);
  for (int64_t i = 0; i < count; i++) list.problems[i].a.row_stride = 7;
  paper_list_resize(&list, 0, 2048, 2048, 2048);
  paper_list_resize(&list, count - 1, 1024, 2048, 512);
  return list;
}

paper_list paper_list_draw(rng *r, const list_shape *shape, covey_dtype dtype) {
  static const int aligned_percents[] = {30, 80, 100};
  paper_list list =
      paper_list_of(dtype, rng_between(r, shape->least_count, shape->most_count), 0, 0, 0);
  if (facts_of(dtype)->size == 2 && rng_percent(r, 30)) list.options.out_dtype = COVEY_F32;
  if (rng_percent(r, 50)) list.options.bias_dtype = list.options.out_dtype;
  list.options.fresh_outputs = 1; /* The longest pitches reach other problems' addresses. */
  list.options.allow_tf32 = rng_percent(r, 30);
  int aligned = RNG_PICK(r, aligned_percents);
  for (int64_t i = 0; i < list.count; i++) draw_problem(&list, r, shape, aligned, i);
  return list;
}

void paper_list_free(paper_list *list) { free(list->problems); }
