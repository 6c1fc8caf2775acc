/* A problem in the one form that the GPU kernels know. Shared by host and device. */
#ifndef COVEY_GEMM_PRODUCT_H
#define COVEY_GEMM_PRODUCT_H

#include "gemm/call.h"

/* A or B as lines: element i of line l is data[l * pitch + i * step]. The lines of a K-major
 * operand run along K; the others run along its own side, M or N. `step` is 1 wherever the strides
 * allow. */
typedef struct covey_operand {
  const void *data;
  int64_t pitch, step;
  bool k_major;
} covey_operand;

typedef struct covey_addends {
  covey_input c, bias; /* Null if not read. */
  double beta;
} covey_addends;

typedef struct covey_product {
  int64_t m, n, k; /* k is 0 if A and B are not read. */
  covey_operand a, b;
  covey_output d;
  double alpha;
  covey_addends addends;
} covey_product;

/* A stride along a side of length 1 is arbitrary, so it must not decide anything. */
COVEY_INLINE covey_operand covey_operand_of(const void *data, int64_t side, int64_t side_stride,
                                            int64_t k, int64_t k_stride) {
  covey_operand operand = {data, 0, 1, true};
  if (k == 0) return operand;
  if (k == 1 || k_stride != 1) operand.k_major = side > 1 ? side_stride != 1 : k == 1;
  if (operand.k_major) {
    if (side > 1) operand.pitch = side_stride;
    if (k > 1) operand.step = k_stride;
  } else if (k > 1) {
    operand.pitch = k_stride;
  }
  return operand;
}

/* The operand from (side, k) on, in the group that lies `group_bytes` on. */
COVEY_INLINE covey_operand covey_operand_from(covey_operand operand, int size, int64_t group_bytes,
                                              int64_t side, int64_t k) {
  const int64_t line = operand.k_major ? side : k, element = operand.k_major ? k : side;
  operand.data = (const char *)operand.data + group_bytes +
                 size * (line * operand.pitch + element * operand.step);
  return operand;
}

/* An m by n matrix, transposed if asked. */
COVEY_INLINE covey_input covey_oriented(covey_input matrix, int64_t m, int64_t n, bool transpose) {
  covey_input oriented = {matrix.data, 0, 1};
  if (transpose) {
    if (n > 1) oriented.row_stride = matrix.col_stride;
    if (m > 1) oriented.col_stride = matrix.row_stride;
  } else {
    if (m > 1) oriented.row_stride = matrix.row_stride;
    if (n > 1) oriented.col_stride = matrix.col_stride;
  }
  return oriented;
}

/* covey_product_of, for a problem that covey_is_usual. */
COVEY_INLINE covey_product covey_usual_product(const covey_gemm_problem *p) {
  const bool b_k_major = p->b.row_stride == 1;
  const covey_product product = {
      p->m,
      p->n,
      p->k,
      {p->a.data, p->a.row_stride, 1, true},
      {p->b.data, b_k_major ? p->b.col_stride : p->b.row_stride, 1, b_k_major},
      {p->d.data, p->d.row_stride, 1},
      p->alpha,
      {{NULL, 0, 1}, {NULL, 0, 1}, 0}};
  return product;
}

/* Kernels write along rows, so a column-major D is computed as D^T = B^T A^T. */
COVEY_INLINE bool covey_is_computed_transposed(const covey_gemm_problem *p) {
  return p->m > 1 && p->d.row_stride == 1 && (p->n == 1 || p->d.col_stride != 1);
}

/* For a problem that has an output. */
COVEY_INLINE covey_product covey_product_of(const covey_gemm_problem *p) {
  const bool transpose = covey_is_computed_transposed(p);
  const int64_t k = covey_has_product(p) ? p->k : 0;
  const covey_operand a = covey_operand_of(p->a.data, p->m, p->a.row_stride, k, p->a.col_stride);
  const covey_operand b = covey_operand_of(p->b.data, p->n, p->b.col_stride, k, p->b.row_stride);
  const covey_input d_strides = {NULL, p->d.row_stride, p->d.col_stride};
  const covey_input d = covey_oriented(d_strides, p->m, p->n, transpose);

  covey_product product;
  product.m = transpose ? p->n : p->m;
  product.n = transpose ? p->m : p->n;
  product.k = k;
  product.a = transpose ? b : a;
  product.b = transpose ? a : b;
  product.d.data = p->d.data;
  product.d.row_stride = d.row_stride;
  product.d.col_stride = d.col_stride;
  product.alpha = k > 0 ? p->alpha : 0; /* An infinite alpha must not meet the empty sum. */
  const covey_input none = {NULL, 0, 1};
  product.addends.c = p->beta != 0 ? covey_oriented(p->c, p->m, p->n, transpose) : none;
  product.addends.bias = p->bias.data ? covey_oriented(p->bias, p->m, p->n, transpose) : none;
  product.addends.beta = p->beta;
  return product;
}

#endif
