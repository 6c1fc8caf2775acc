/* Small lists of the kinds that break grouped products, with known answers, on every kernel. */
#include <pthread.h>
#include <stdio.h>

#include "support/check.h"
#include "support/gemm/run.h"

#define NOT_A_NUMBER ((double)NAN)

static void expect_full_of(const gemm_list *list, const char *image, int64_t index, double value) {
  CHECK_THAT(matrix_is_full_of(&list->products[index].d, list->memory, image, value),
             "the above, in output %d", (int)index);
}

static void run_and_expect(gemm_list *list, const char *kernel, const double *values,
                           int64_t count) {
  list->options.kernel = kernel;
  for (int64_t i = 0; i < list->count; i++) list->products[i].exact = true;
  gemm_list_commit(list);
  CHECK(gemm_list_run_and_verify(list));
  for (int64_t i = 0; i < count; i++) expect_full_of(list, list->memory->repeat, i, values[i]);
}

/* Row-major, and null if it is empty. */
static matrix dense(arena *memory, covey_dtype dtype, int64_t rows, int64_t cols, double value) {
  return rows && cols ? matrix_of(memory, dtype, rows, cols, cols, 1, value) : (matrix){0};
}

static product dense_product(arena *memory, covey_dtype dtype, int64_t m, int64_t n, int64_t k,
                             double b) {
  product p = {.m = m, .n = n, .k = k, .alpha = 1, .exact = true};
  p.a = dense(memory, dtype, m, k, 1);
  p.b = dense(memory, dtype, k, n, b);
  p.d = dense(memory, dtype, m, n, NOT_A_NUMBER);
  return p;
}

static void empty_sides(arena *memory, covey_dtype dtype, const char *kernel) {
  static const int64_t sizes[][3] = {{16, 16, 8}, {16, 16, 0}, {16, 0, 8}, {0, 16, 8}};
  gemm_list list = gemm_list_create(memory, dtype, 4);
  for (int i = 0; i < 4; i++) {
    product *p = &list.products[i];
    *p = dense_product(memory, dtype, sizes[i][0], sizes[i][1], sizes[i][2], 1);
    p->c = dense(memory, dtype, p->m, p->n, 3);
    p->beta = 2;
  }
  run_and_expect(&list, kernel, (double[]){14, 6}, 2);
  CHECK(gemm_list_share(&list, "none") == 2);

  const device *on = memory->device;
  CHECK(covey_gemm(on->context, &list.options, list.problems + 2, 2, on->stream) == COVEY_OK);
  CHECK(covey_gemm(on->context, &list.options, NULL, 0, on->stream) == COVEY_OK);
  CHECK(covey_gemm_explain(on->context, &list.options, NULL, 0, NULL) == COVEY_OK);
  gemm_list_free(&list);
}

/* Column-major and in place, with spare rows that the verification finds untouched. */
static void ignored_operands(arena *memory, covey_dtype dtype, const char *kernel) {
  gemm_list list = gemm_list_create(memory, dtype, 2);
  for (int i = 0; i < 2; i++) {
    bool multiplies = i == 0;
    product *p = &list.products[i];
    *p = (product){.m = 3, .n = 5, .k = 7, .alpha = multiplies, .beta = multiplies ? 0 : 7};
    p->a = matrix_of(memory, dtype, 3, 7, 1, 8, multiplies ? 1 : NOT_A_NUMBER);
    p->b = matrix_of(memory, dtype, 7, 5, 1, 8, multiplies ? 1 : NOT_A_NUMBER);
    p->d = p->c = matrix_of(memory, dtype, 3, 5, 1, 8, multiplies ? NOT_A_NUMBER : 2);
  }
  run_and_expect(&list, kernel, (double[]){7, 14}, 2);
  gemm_list_free(&list);
}

/* With no product to scale, alpha plays no part. */
static void infinite_alpha_without_product(arena *memory, covey_dtype dtype, const char *kernel) {
  gemm_list list = gemm_list_create(memory, dtype, 1);
  list.products[0] = dense_product(memory, dtype, 9, 8, 0, 1);
  list.products[0].alpha = (double)INFINITY;
  list.products[0].bias = matrix_of(memory, dtype, 9, 8, 0, 1, 5);
  run_and_expect(&list, kernel, (double[]){5}, 1);
  gemm_list_free(&list);
}

/* B is a transposed view, then every second column; all problems share one A. */
static void views(arena *memory, covey_dtype dtype, const char *kernel) {
  static const int64_t strides[][2] = {{1, 16}, {24, 2}};
  for (int view = 0; view < 2; view++) {
    gemm_list list = gemm_list_create(memory, dtype, 8);
    matrix a = dense(memory, dtype, 5, 16, 1);
    double expected[8];
    for (int i = 0; i < 8; i++) {
      product *p = &list.products[i];
      *p = (product){.m = 5, .n = 12, .k = 16, .a = a, .alpha = 1};
      p->b = matrix_of(memory, dtype, 16, 12, strides[view][0], strides[view][1], i + 1);
      p->d = dense(memory, dtype, 5, 12, NOT_A_NUMBER);
      expected[i] = 16 * (i + 1);
    }
    run_and_expect(&list, kernel, expected, 8);
    gemm_list_free(&list);
  }
}

enum { CHAIN_LENGTH = 6 };

/* Each call reads the last one's output, with no wait between them, and its record is overwritten
 * as soon as it returns. Aligned and odd outputs take turns, and so may kernel families. */
static void chain_of_calls(arena *memory, covey_dtype dtype, const char *kernel) {
  gemm_list list = gemm_list_create(memory, dtype, CHAIN_LENGTH);
  list.options.kernel = kernel;
  for (int i = 0; i < CHAIN_LENGTH; i++) {
    product *p = &list.products[i];
    *p = (product){.m = 130, .n = 128, .k = 128, .alpha = 1.0 / 64};
    p->a = i ? p[-1].d : dense(memory, dtype, 130, 128, 1);
    p->b = dense(memory, dtype, 128, 128, 1);
    p->d = matrix_of(memory, dtype, 130, 128, 128 + (i % 3 == 1), 1, NOT_A_NUMBER);
  }
  gemm_list_commit(&list);
  gemm_list_fill(&list);
  arena_upload(memory);
  const device *on = memory->device;
  for (int i = 0; i < CHAIN_LENGTH; i++) {
    CHECK(covey_gemm(on->context, &list.options, &list.problems[i], 1, on->stream) == COVEY_OK);
    memset(&list.problems[i], 0xff, sizeof list.problems[i]);
  }
  device_finish(on);
  arena_download(memory, memory->after);
  for (int i = 0; i < CHAIN_LENGTH; i++) expect_full_of(&list, memory->after, i, 2 << i);
  gemm_list_free(&list);
}

enum { THREADS = 4, PROBLEMS_PER_THREAD = 50 };

typedef struct share {
  const gemm_list *list;
  int64_t first;
} share;

static void *run_share(void *argument) {
  const share *mine = argument;
  const device *on = mine->list->memory->device;
  for (int64_t i = 0; i < PROBLEMS_PER_THREAD; i += 5)
    CHECK_THAT(covey_gemm(on->context, &mine->list->options, mine->list->problems + mine->first + i,
                          5, on->stream) == COVEY_OK,
               "%s", covey_last_error());
  return NULL;
}

/* New threads have no current CUDA context. */
static void threads_share_a_context(arena *memory) {
  gemm_list list = gemm_list_create(memory, COVEY_F16, (int64_t)THREADS * PROBLEMS_PER_THREAD);
  for (int64_t i = 0; i < list.count; i++)
    list.products[i] = dense_product(memory, COVEY_F16, 1 + i, 72, 64 + i % 2, (double)(i % 29));
  gemm_list_commit(&list);
  gemm_list_fill(&list);
  arena_upload(memory);
  pthread_t threads[THREADS];
  share shares[THREADS];
  for (int64_t t = 0; t < THREADS; t++) {
    shares[t] = (share){&list, t * PROBLEMS_PER_THREAD};
    if (pthread_create(&threads[t], NULL, run_share, &shares[t]) != 0) give_up("no thread");
  }
  for (int t = 0; t < THREADS; t++) pthread_join(threads[t], NULL);
  device_finish(memory->device);
  arena_download(memory, memory->after);
  CHECK(gemm_list_verify(&list));
  gemm_list_free(&list);
}

int main(int argc, char **argv) {
  device on = device_from_arguments(argc, argv);
  arena memory = {.device = &on};
  for_each_gemm_kernel(&memory, empty_sides);
  for_each_gemm_kernel(&memory, ignored_operands);
  for_each_gemm_kernel(&memory, infinite_alpha_without_product);
  for_each_gemm_kernel(&memory, views);
  for_each_gemm_kernel(&memory, chain_of_calls);
  threads_share_a_context(&memory);
  arena_free(&memory);
  device_close(&on);
  return check_summary();
}
