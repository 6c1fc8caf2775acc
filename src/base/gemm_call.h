/* A checked list of products, as the API hands it down, and what a problem touches. */
#ifndef COVEY_BASE_GEMM_CALL_H
#define COVEY_BASE_GEMM_CALL_H

#include "base/inline.h"
#include "covey.h"

static_assert(sizeof(covey_gemm_problem) == 192, "the public record's size is fixed");

typedef struct covey_gemm_call {
  covey_dtype dtype, out_dtype, bias_dtype; /* Defaults are resolved. */
  const char *kernel;                       /* One of the context's names, or null. */
  const covey_gemm_problem *problems;
  int64_t count;
} covey_gemm_call;

COVEY_INLINE bool covey_has_output(const covey_gemm_problem *problem) {
  return problem->m > 0 && problem->n > 0;
}

/* Whether A and B are read, given that there is an output. */
COVEY_INLINE bool covey_has_product(const covey_gemm_problem *problem) {
  return problem->k > 0 && problem->alpha != 0;
}

#endif
