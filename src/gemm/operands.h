/* The operands of a product, in a list or ragged. A device table's records are judged on the GPU,
 * by gemm/fault.h, which numbers the matrices in the same order. */
#ifndef COVEY_GEMM_OPERANDS_H
#define COVEY_GEMM_OPERANDS_H

#include "core/operand.h"

enum { COVEY_SIDE_M, COVEY_SIDE_N, COVEY_SIDE_K, COVEY_SIDE_GROUPS };

static const covey_side_row covey_gemm_sides[] = {
    [COVEY_SIDE_M] = {.limit = COVEY_MAX_EXTENT},
    [COVEY_SIDE_N] = {.limit = COVEY_MAX_EXTENT},
    [COVEY_SIDE_K] = {.mismatch = "inner sizes differ", .limit = COVEY_MAX_EXTENT},
    [COVEY_SIDE_GROUPS] = {.mismatch = "numbers of groups differ", .limit = COVEY_MAX_EXTENT}};

/* What a problem does. */
enum { COVEY_WRITES_D = 1, COVEY_MULTIPLIES = 2, COVEY_ADDS_C = 4, COVEY_IS_CUT = 8 };

enum { COVEY_GEMM_RECORD, COVEY_RAGGED_RECORD };

enum {
  COVEY_GEMM_A,
  COVEY_GEMM_B,
  COVEY_GEMM_C,
  COVEY_GEMM_BIAS,
  COVEY_GEMM_D,
  COVEY_GEMM_MATRICES, /* A ragged product gives each a stride between groups. */
  COVEY_GEMM_OFFSETS = COVEY_GEMM_MATRICES,
  COVEY_GEMM_OPERANDS
};

#define MATRIX(rows, cols, member)                                                                 \
  COVEY_SIDES(COVEY_SIDE_##rows, COVEY_SIDE_##cols),                                               \
      COVEY_AT(COVEY_GEMM_RECORD, covey_gemm_problem, member)

/* clang-format off */
static const covey_operand_row covey_gemm_rows[COVEY_GEMM_OPERANDS] = {
    [COVEY_GEMM_A] = {{"A", "a", "A"},   MATRIX(M, K, a), .readers = COVEY_MULTIPLIES},
    [COVEY_GEMM_B] = {{"B", "b", "B"},   MATRIX(K, N, b), .readers = COVEY_MULTIPLIES},
    [COVEY_GEMM_C] = {{"C", "out", "C"}, MATRIX(M, N, c), .readers = COVEY_ADDS_C,
                      .dtype = COVEY_OUTPUT_DTYPE},
    [COVEY_GEMM_BIAS] = {{"bias", "bias", NULL}, MATRIX(M, N, bias), .readers = COVEY_WRITES_D,
                         .optional_for = COVEY_WRITES_D, .dtype = COVEY_BIAS_DTYPE},
    [COVEY_GEMM_D] = {{"D", "out", NULL}, MATRIX(M, N, d), .writers = COVEY_WRITES_D,
                      .dtype = COVEY_OUTPUT_DTYPE},
    [COVEY_GEMM_OFFSETS] = {{"offsets", "offs", NULL}, COVEY_SIDES(COVEY_SIDE_GROUPS),
                            COVEY_AT(COVEY_RAGGED_RECORD, covey_ragged_problem, offsets),
                            COVEY_INDEX_TYPE_AT(covey_ragged_problem, offset_type),
                            .is_dense = true, .readers = COVEY_IS_CUT}};
/* clang-format on */

#undef MATRIX

COVEY_DEFINE_OPERAND_TABLE(covey_gemm_operands, covey_gemm_rows, covey_gemm_sides);

/* A matrix's entry in the strides between groups, whose fields are in the table's order. */
static inline int64_t *covey_group_stride_of(covey_group_strides *strides, int which) {
  static_assert(sizeof *strides == COVEY_GEMM_MATRICES * sizeof(int64_t), "one for each matrix");
  return (int64_t *)((char *)strides + (size_t)which * sizeof(int64_t));
}

#endif
