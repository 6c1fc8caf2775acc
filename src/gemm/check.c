/* Checks a host list's problems, and puts their faults into words. */
#include "gemm/check.h"

#include "core/error.h"
#include "core/overlap/overlap.h"
#include "gemm/fault.h"

#define SIZES "m = %" PRId64 ", n = %" PRId64 ", k = %" PRId64

static covey_status refuse(const covey_gemm_call *call, int64_t index, int fault) {
  const covey_gemm_problem *p = &call->problems[index];
  if (fault & COVEY_FAULT_MATRIX) {
    covey_array matrices[COVEY_MATRICES];
    covey_matrices_of(p, call->dtypes, matrices);
    const int faulty = (fault & COVEY_FAULT_MATRIX) / COVEY_IN_A - 1;
    return covey_refuse_array(index, fault & COVEY_FAULT_KIND, &matrices[faulty]);
  }
  if (fault == COVEY_FAULT_NEGATIVE_SIZE) {
    return COVEY_FAIL(COVEY_INVALID_ARGUMENT, COVEY_PROBLEM "a size is negative: " SIZES, index,
                      p->m, p->n, p->k);
  }
  if (fault == COVEY_FAULT_TOO_LARGE) {
    return COVEY_FAIL(COVEY_UNSUPPORTED,
                      COVEY_PROBLEM SIZES " passes the limit of 2^35 for a size or 2^38 for m * n",
                      index, p->m, p->n, p->k);
  }
  return COVEY_FAIL(COVEY_INVALID_ARGUMENT, COVEY_PROBLEM "reserved must be zero", index);
}

covey_status covey_check_problem(const covey_gemm_call *call, int64_t index) {
  const int fault = covey_problem_fault(&call->problems[index], call->dtypes);
  return fault ? refuse(call, index, fault) : COVEY_OK;
}

static inline void describe(const void *list, int64_t index, covey_array *matrices) {
  const covey_gemm_call *call = list;
  covey_matrices_of(&call->problems[index], call->dtypes, matrices);
  covey_excuse_in_place(matrices);
}

static inline covey_range usual_range(covey_input matrix, int64_t rows, int64_t cols,
                                      covey_dtype dtype) {
  const int64_t elements = (rows - 1) * matrix.row_stride + (cols - 1) * matrix.col_stride + 1;
  return covey_range_from((uintptr_t)matrix.data, elements * covey_dtype_size(dtype));
}

static inline void survey_problem(covey_survey *survey, const covey_gemm_call *call,
                                  int64_t index) {
  const covey_gemm_problem *p = &call->problems[index];
  if (covey_is_usual(p)) {
    const covey_range d = usual_range(covey_input_of(p->d), p->m, p->n, call->dtypes.out);
    covey_survey_input(survey, COVEY_A, usual_range(p->a, p->m, p->k, call->dtypes.in));
    covey_survey_input(survey, COVEY_B, usual_range(p->b, p->k, p->n, call->dtypes.in));
    covey_survey_output(survey, COVEY_D, d, p->d.row_stride >= p->n);
    return;
  }
  covey_array matrices[COVEY_MATRICES];
  describe(call, index, matrices);
  covey_survey_add(survey, matrices, COVEY_MATRICES);
}

/* Flattened, so that the survey and the matrices' descriptions stay in registers. */
__attribute__((flatten)) covey_status covey_check_list(const covey_gemm_call *call) {
  covey_survey survey;
  covey_survey_start(&survey, COVEY_MATRICES);
  for (int64_t index = 0; index < call->count; ++index) {
    covey_prefetch_problem(call, index);
    COVEY_TRY(covey_check_problem(call, index));
    if (!call->fresh_outputs && !survey.in_doubt) survey_problem(&survey, call, index);
  }
  if (call->fresh_outputs || covey_survey_is_clear(&survey, COVEY_MATRICES)) return COVEY_OK;
  return covey_check_overlaps(&(covey_operands){call, call->count, COVEY_MATRICES, 1, describe});
}
