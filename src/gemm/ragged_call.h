/* A checked ragged product, as the API hands it down. */
#ifndef COVEY_GEMM_RAGGED_CALL_H
#define COVEY_GEMM_RAGGED_CALL_H

#include "core/dtype.h"
#include "core/offsets.h"
#include "gemm/call.h"

typedef struct covey_ragged_call {
  covey_gemm_call options; /* Its list is unused. */
  covey_gemm_problem whole;
  covey_group_strides strides; /* In bytes; zero for a matrix that is not read. */
  covey_offsets offsets;       /* Its count is that of the groups, even with no cut. */
  covey_cut cut;
  bool accumulates; /* C is D and beta is 1. */
  bool is_inner;    /* It is part of an expert layer, which reports bad choices itself. */
  char *scratch;    /* Null, or what the product would otherwise allocate. */
} covey_ragged_call;

/* Whether all groups write parts of one D, which may then have a rest that no group covers. */
COVEY_INLINE bool covey_cuts_output(covey_cut cut) {
  return cut == COVEY_CUT_M || cut == COVEY_CUT_N;
}

/* Element (row, col) of the group that lies `group_bytes` on. Null stays null. */
COVEY_INLINE const void *covey_element_of(covey_input matrix, covey_dtype dtype,
                                          int64_t group_bytes, int64_t row, int64_t col) {
  const int64_t elements = row * matrix.row_stride + col * matrix.col_stride;
  return matrix.data ? (const char *)matrix.data + group_bytes + covey_dtype_size(dtype) * elements
                     : NULL;
}

#endif
