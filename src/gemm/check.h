/* Checks on problems. */
#ifndef COVEY_GEMM_CHECK_H
#define COVEY_GEMM_CHECK_H

#include "core/array.h"
#include "gemm/call.h"
#include "gemm/operands.h"

/* All checks on a list with no quantised B, before any work starts. */
covey_status covey_check_plain_list(const covey_gemm_call *call);

/* Those that leave overlaps aside, on one problem. */
covey_status covey_check_product(int64_t index, const covey_gemm_problem *p, covey_dtypes dtypes);

static inline covey_problem_view covey_view_of_product(const covey_gemm_problem *p,
                                                       covey_dtypes dtypes) {
  const bool multiplies = covey_has_output(p) && covey_has_product(p);
  return (covey_problem_view){
      .records = {[COVEY_GEMM_RECORD] = p},
      .sides = {[COVEY_SIDE_M] = p->m, [COVEY_SIDE_N] = p->n, [COVEY_SIDE_K] = p->k},
      .dtypes = {[COVEY_INPUT_DTYPE] = dtypes.in,
                 [COVEY_OUTPUT_DTYPE] = dtypes.out,
                 [COVEY_BIAS_DTYPE] = dtypes.bias},
      .uses =
          COVEY_WRITES_D | (multiplies ? COVEY_MULTIPLIES : 0) | (p->beta != 0 ? COVEY_ADDS_C : 0)};
}

static inline bool covey_same_elements(const covey_array *a, const covey_array *b) {
  bool same = a->data == b->data && a->dtype == b->dtype && a->rank == b->rank;
  COVEY_UNROLLED for (int side = 0; side < a->rank; ++side) {
    same = same && (a->lengths[side] == 1 || a->strides[side] == b->strides[side]);
  }
  return same;
}

/* A C or bias that is exactly D is no overlap: each element is read by whoever then writes it. */
static inline void covey_excuse_in_place(covey_array *all) {
  const covey_array *d = &all[COVEY_GEMM_D];
  if (covey_same_elements(&all[COVEY_GEMM_C], d)) all[COVEY_GEMM_C].role = COVEY_UNUSED;
  if (covey_same_elements(&all[COVEY_GEMM_BIAS], d)) all[COVEY_GEMM_BIAS].role = COVEY_UNUSED;
}

#endif
