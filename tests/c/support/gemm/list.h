/* A list of products whose matrices lie in an arena. */
#ifndef TESTS_GEMM_LIST_H
#define TESTS_GEMM_LIST_H

#include "support/quantized.h"

typedef struct product {
  int64_t m, n, k;
  matrix a, b, c, bias, d;
  double alpha, beta;
  bool exact; /* No sum rounds, so only one result is right. */
  /* If B is quantised, `b` is its bytes, and the product takes the part that starts at `corner`. */
  quantized weights;
  weight_place corner;
  quantized quantized_a; /* Likewise for `a`. */
  weight_place a_corner;
} product;

/* In a committed arena. */
covey_gemm_problem product_record(const product *p, const arena *memory);

typedef struct gemm_list {
  arena *memory;
  covey_gemm_options options;
  int64_t count;
  uint64_t seed; /* For its form as a table. */
  product *products;
  covey_gemm_problem *problems;       /* Set by gemm_list_commit. */
  covey_quantization *b_quantization; /* Likewise. The options have it if a B is quantised. */
  covey_quantization *a_quantization; /* The same for A. */
  const char **kernels;               /* Set by gemm_list_explain. */
} gemm_list;

/* Clears the arena. The products are zeroed, for the caller to set. */
gemm_list gemm_list_create(arena *memory, covey_dtype dtype, int64_t count);
void gemm_list_free(gemm_list *list);

/* Allocates the arena and writes the problem records. */
void gemm_list_commit(gemm_list *list);
void gemm_list_fill(const gemm_list *list);

/* Prints the message if the list is refused. */
bool gemm_list_explain(gemm_list *list);

/* How many problems the named kernel gets. */
int64_t gemm_list_share(const gemm_list *list, const char *kernel);

void gemm_list_print(const gemm_list *list, int64_t index);

/* Calls body(argument, i) for each product. Small ones run side by side; a large one runs alone,
 * so that the loops inside `body` get the threads. */
void gemm_list_each(const gemm_list *list, void (*body)(void *, int64_t), void *argument);

/* Calls `test` with no kernel forced (null), then with each listed one, for each dtype. */
void for_each_gemm_kernel(arena *memory,
                          void (*test)(arena *memory, covey_dtype dtype, const char *kernel));

/* Gives A and B values of one sign, unless the product can stay exact. Their strides are set. */
void product_make_long(product *p);

/* Draws a quantised B for a product whose A, alpha and exactness are set. */
void product_quantize(product *p, arena *memory, rng *r, quantized_request asked);

/* Draws both operands in FP8, for a product whose alpha and exactness are set. */
void product_quantize_both(product *p, arena *memory, rng *r, quantized_request asked,
                           covey_cut cut);

/* Stretches A's one column and B's one row to a length of k. */
void product_repeat_along_k(product *p, int64_t k);

static inline bool product_multiplies(const product *p) { return p->k > 0 && p->alpha != 0; }

#endif
