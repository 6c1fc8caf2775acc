/* Checks on problems. */
#ifndef COVEY_GEMM_CHECK_H
#define COVEY_GEMM_CHECK_H

#include "core/array.h"
#include "gemm/call.h"

/* All checks on a host list, before any work starts. */
covey_status covey_check_list(const covey_gemm_call *call);

/* Those that leave overlaps aside, on one problem. */
covey_status covey_check_problem(const covey_gemm_call *call, int64_t index);

enum { COVEY_A, COVEY_B, COVEY_C, COVEY_BIAS, COVEY_D, COVEY_MATRICES };

/* A problem's matrices, in that order. */
static inline void covey_matrices_of(const covey_gemm_problem *p, covey_dtypes dtypes,
                                     covey_array *all) {
  const covey_role factor = covey_has_output(p) && covey_has_product(p) ? COVEY_READ : COVEY_UNUSED;
  all[COVEY_A] = covey_matrix("A", factor, p->a, dtypes.in, p->m, p->k);
  all[COVEY_B] = covey_matrix("B", factor, p->b, dtypes.in, p->k, p->n);
  all[COVEY_C] =
      covey_matrix("C", p->beta != 0 ? COVEY_READ : COVEY_UNUSED, p->c, dtypes.out, p->m, p->n);
  all[COVEY_BIAS] = covey_matrix("bias", p->bias.data ? COVEY_READ : COVEY_UNUSED, p->bias,
                                 dtypes.bias, p->m, p->n);
  all[COVEY_D] = covey_matrix("D", COVEY_WRITTEN, covey_input_of(p->d), dtypes.out, p->m, p->n);
}

static inline bool covey_same_elements(const covey_array *a, const covey_array *b) {
  bool same = a->data == b->data && a->dtype == b->dtype && a->sides == b->sides;
  COVEY_UNROLLED for (int side = 0; side < a->sides; ++side) {
    same = same && (a->lengths[side] == 1 || a->strides[side] == b->strides[side]);
  }
  return same;
}

/* A C or bias that is exactly D is no overlap: each element is read by whoever then writes it. */
static inline void covey_excuse_in_place(covey_array *all) {
  if (covey_same_elements(&all[COVEY_C], &all[COVEY_D])) all[COVEY_C].role = COVEY_UNUSED;
  if (covey_same_elements(&all[COVEY_BIAS], &all[COVEY_D])) all[COVEY_BIAS].role = COVEY_UNUSED;
}

#endif
