/* What can be wrong with one product taken alone. Shared by host and device, so that lists and
 * tables, and the CPU and a GPU, judge alike. */
#ifndef COVEY_GEMM_FAULT_H
#define COVEY_GEMM_FAULT_H

#include "core/fault.h"
#include "gemm/call.h"

COVEY_INLINE int covey_matrix_fault(int name, covey_input matrix, int64_t rows, int64_t cols,
                                    covey_dtype dtype) {
  if (!matrix.data) return name | COVEY_FAULT_NULL;
  if ((uintptr_t)matrix.data & (covey_dtype_size(dtype) - 1)) return name | COVEY_FAULT_MISALIGNED;
  if ((uint64_t)(rows | cols | matrix.row_stride | matrix.col_stride) >> 29 == 0) return 0;
  const bool fits =
      covey_reach_fits(rows, matrix.row_stride) && covey_reach_fits(cols, matrix.col_stride);
  return fits ? 0 : name | COVEY_FAULT_OVERFLOW;
}

COVEY_INLINE int covey_size_fault(const covey_gemm_problem *p) {
  const int64_t all = p->m | p->n | p->k;
  if (all < 0) return COVEY_FAULT_NEGATIVE_SIZE;
  const bool fits = p->m <= COVEY_MAX_EXTENT && p->n <= COVEY_MAX_EXTENT &&
                    p->k <= COVEY_MAX_EXTENT &&
                    (double)p->m * (double)p->n <= (double)COVEY_MAX_OUTPUT_ELEMENTS;
  return fits ? 0 : COVEY_FAULT_TOO_LARGE;
}

/* Of D, given that it has elements. */
COVEY_INLINE int covey_output_fault(const covey_gemm_problem *p, covey_dtype dtype) {
  const covey_input d = covey_input_of(p->d);
  const int fault = covey_matrix_fault(COVEY_IN_D, d, p->m, p->n, dtype);
  if (fault) return fault;
  const bool repeats = (p->m > 1 && d.row_stride == 0) || (p->n > 1 && d.col_stride == 0);
  return repeats ? COVEY_IN_D | COVEY_FAULT_ZERO_STRIDE : 0;
}

COVEY_INLINE int covey_problem_fault(const covey_gemm_problem *p, covey_dtypes dtypes) {
  const int64_t reserved = p->reserved[0] | p->reserved[1] | p->reserved[2] | p->reserved[3];
  /* The output's elements are the widest, so this asks more of A and B than they need. */
  const uintptr_t addresses = (uintptr_t)p->a.data | (uintptr_t)p->b.data | (uintptr_t)p->d.data;
  const bool plainly_sound = covey_is_usual(p) && !reserved && p->a.data && p->b.data &&
                             p->d.data && !(addresses & (covey_dtype_size(dtypes.out) - 1));
  if (__builtin_expect(plainly_sound, true)) return 0;

  int fault = covey_size_fault(p);
  if (fault) return fault;
  if (reserved) return COVEY_FAULT_RESERVED;
  if (!covey_has_output(p)) return 0;

  if (covey_has_product(p)) {
    fault = covey_matrix_fault(COVEY_IN_A, p->a, p->m, p->k, dtypes.in);
    if (!fault) fault = covey_matrix_fault(COVEY_IN_B, p->b, p->k, p->n, dtypes.in);
  }
  if (!fault && p->beta != 0) fault = covey_matrix_fault(COVEY_IN_C, p->c, p->m, p->n, dtypes.out);
  if (!fault && p->bias.data)
    fault = covey_matrix_fault(COVEY_IN_BIAS, p->bias, p->m, p->n, dtypes.bias);
  return fault ? fault : covey_output_fault(p, dtypes.out);
}

/* Turns a table's bad record into one that writes NaN to its D, from the all-ones word at `nan`.
 * False if it should be skipped instead: its D is bad too, or empty, or accumulates. */
COVEY_INLINE bool covey_spoil_record(covey_gemm_problem *p, covey_dtypes dtypes,
                                     const uint64_t *nan) {
  if (p->beta != 0 && p->c.data == p->d.data) return false;
  const covey_input none = {NULL, 0, 0}, bias = {nan, 0, 0};
  const covey_gemm_problem spoiled = {p->m, p->n, 0, none, none, none, bias, p->d, 0, 0, {0}};
  *p = spoiled;
  return !covey_size_fault(p) && covey_has_output(p) && !covey_output_fault(p, dtypes.out);
}

/* How many records a table has. A count out of range is clamped, and sets *report. */
COVEY_INLINE int64_t covey_table_length(const covey_gemm_call *call, const void *count,
                                        covey_index_type type, uint64_t *report) {
  if (!count) return call->count;
  const int64_t given = covey_index_at(count, type, 0);
  if (given >= 0 && given <= call->count) return given;
  *report = covey_fault_report(call->count, COVEY_FAULT_COUNT);
  return given < 0 ? 0 : call->count;
}

#endif
