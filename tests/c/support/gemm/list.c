#include "support/gemm/list.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "support/check.h"
#include "support/each_kernel.h"
#include "support/long_sums.h"
#include "support/parallel.h"

/* More equal terms than this, of WEIGHTS_HALVES and VALUES_INTEGERS, may not add up exactly. */
enum { MOST_EQUAL_WEIGHTS = 4096 };

gemm_list gemm_list_create(arena *memory, covey_dtype dtype, int64_t count) {
  arena_clear(memory);
  return (gemm_list){.memory = memory,
                     .options = {.size = sizeof(covey_gemm_options), .dtype = dtype},
                     .count = count,
                     .seed = (uint64_t)(count * COUNT_OF(all_dtypes) + dtype),
                     .products = must_allocate((size_t)count, sizeof(product)),
                     .problems = must_allocate((size_t)count, sizeof(covey_gemm_problem)),
                     .b_quantization = must_allocate((size_t)count, sizeof(covey_quantization)),
                     .a_quantization = must_allocate((size_t)count, sizeof(covey_quantization)),
                     .kernels = (const char **)must_allocate((size_t)count, sizeof(char *))};
}

void gemm_list_free(gemm_list *list) {
  free(list->products);
  free(list->problems);
  free(list->b_quantization);
  free(list->a_quantization);
  free((void *)list->kernels);
}

covey_gemm_problem product_record(const product *p, const arena *memory) {
  return (covey_gemm_problem){.m = p->m,
                              .n = p->n,
                              .k = p->k,
                              .a = matrix_input(&p->a, memory),
                              .b = matrix_input(&p->b, memory),
                              .c = matrix_input(&p->c, memory),
                              .bias = matrix_input(&p->bias, memory),
                              .d = matrix_output(&p->d, memory),
                              .alpha = p->alpha,
                              .beta = p->beta};
}

void product_make_long(product *p) {
  p->exact &= stays_exact(&p->a, &p->b);
  if (!p->exact && p->a.values != VALUES_PADDING) p->a.values = p->b.values = VALUES_POSITIVE;
}

void product_quantize(product *p, arena *memory, rng *r, quantized_request asked) {
  asked.rows = p->k;
  asked.cols = p->n;
  asked.k_is_rows = true;
  p->weights = quantized_draw(memory, r, asked);
  p->b = p->weights.bytes.first;
  if (p->m == 0 || p->n == 0 || !product_multiplies(p)) {
    p->b.is_mask = rng_percent(r, 50); /* Otherwise it is null. */
    return;
  }
  p->exact &= p->a.col_stride != 0 || p->b.row_stride != 0 || p->k <= MOST_EQUAL_WEIGHTS;
  p->weights.values = p->exact ? WEIGHTS_HALVES : WEIGHTS_REALS;
  p->weights.has_nans = rng_percent(r, 10);
}

void product_quantize_both(product *p, arena *memory, rng *r, quantized_request asked,
                           covey_cut cut) {
  asked.is_fp8_factor = true;
  asked.rows = p->m;
  asked.cols = p->k;
  asked.shares_bytes = cut == COVEY_CUT_M || cut == COVEY_CUT_K;
  p->quantized_a = quantized_draw(memory, r, asked);
  p->a = p->quantized_a.bytes.first;
  asked.shares_bytes = cut == COVEY_CUT_N || cut == COVEY_CUT_K;
  product_quantize(p, memory, r, asked);
  if (p->weights.values == WEIGHTS_PADDING) {
    p->a.is_mask = rng_percent(r, 50); /* Otherwise it is null. */
    return;
  }
  p->quantized_a.has_nans = rng_percent(r, 10);
  /* Without scales, most sums of the largest codes would overflow f16. */
  quantized *const factors[] = {&p->quantized_a, &p->weights};
  for (int i = 0; i < 2; i++) {
    const bool has_scales = matrix_exists(&factors[i]->scales.at.first);
    factors[i]->values = p->exact || !has_scales ? WEIGHTS_INTEGERS : WEIGHTS_REALS;
  }
}

void product_repeat_along_k(product *p, int64_t k) {
  p->k = p->a.cols = p->b.rows = k;
  p->a.col_stride = p->b.row_stride = 0;
}

void gemm_list_commit(gemm_list *list) {
  arena_commit(list->memory);
  for (int64_t i = 0; i < list->count; i++) {
    const product *p = &list->products[i];
    list->problems[i] = product_record(p, list->memory);
    if (!p->weights.element) continue;
    list->b_quantization[i] = quantized_record(&p->weights, list->memory);
    list->options.b_quantization = list->b_quantization;
    if (!p->quantized_a.element) continue;
    list->a_quantization[i] = quantized_record(&p->quantized_a, list->memory);
    list->options.a_quantization = list->a_quantization;
  }
}

static void fill_product(void *argument, int64_t index) {
  const gemm_list *list = argument;
  const product *p = &list->products[index];
  matrix_fill(&p->a, list->memory);
  matrix_fill(&p->b, list->memory);
  quantized_fill(&p->quantized_a, list->memory);
  quantized_fill(&p->weights, list->memory);
  matrix_fill(&p->c, list->memory);
  matrix_fill(&p->bias, list->memory);
}

void gemm_list_fill(const gemm_list *list) { gemm_list_each(list, fill_product, (void *)list); }

bool gemm_list_explain(gemm_list *list) {
  covey_status status = covey_gemm_explain(list->memory->device->context, &list->options,
                                           list->problems, list->count, list->kernels);
  if (status != COVEY_OK) printf("  %s: %s\n", covey_status_name(status), covey_last_error());
  return status == COVEY_OK;
}

int64_t gemm_list_share(const gemm_list *list, const char *kernel) {
  int64_t share = 0;
  for (int64_t i = 0; i < list->count; i++)
    share += list->kernels[i] && strcmp(list->kernels[i], kernel) == 0;
  return share;
}

static void print_factor(const matrix *plain, const quantized *x, const char *role) {
  if (x->element) {
    printf("    %-4s ", role);
    quantized_describe(x, stdout);
    printf("\n");
  } else {
    matrix_print(plain, role);
  }
}

void gemm_list_print(const gemm_list *list, int64_t index) {
  const product *p = &list->products[index];
  printf("  problem %" PRId64 " of %" PRId64 " on %s: m %" PRId64 ", n %" PRId64 ", k %" PRId64
         ", alpha %g, beta %g\n",
         index, list->count, list->kernels[index] ? list->kernels[index] : "?", p->m, p->n, p->k,
         p->alpha, p->beta);
  print_factor(&p->a, &p->quantized_a, "A");
  print_factor(&p->b, &p->weights, "B");
  matrix_print(&p->c, "C");
  matrix_print(&p->bias, "bias");
  matrix_print(&p->d, "D");
}

typedef struct visit {
  const gemm_list *list;
  void (*body)(void *, int64_t);
  void *argument;
} visit;

static bool is_large(const product *p) { return p->m * p->n * (p->k + 64) > 1 << 24; }

static void visit_if_small(void *argument, int64_t index) {
  const visit *job = argument;
  if (!is_large(&job->list->products[index])) job->body(job->argument, index);
}

void gemm_list_each(const gemm_list *list, void (*body)(void *, int64_t), void *argument) {
  visit job = {list, body, argument};
  parallel_for(list->count, visit_if_small, &job);
  for (int64_t i = 0; i < list->count; i++)
    if (is_large(&list->products[i])) body(argument, i);
}

void for_each_gemm_kernel(arena *memory, void (*test)(arena *, covey_dtype, const char *)) {
  for_each_kernel(memory, covey_kernel_name, test);
}
