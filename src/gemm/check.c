/* Checks a host list's problems, and puts their faults into words. */
#include "gemm/check.h"

#include "core/error_flag.h"
#include "core/overlap/overlap.h"
#include "gemm/fault.h"

#define SIZES "m = %" PRId64 ", n = %" PRId64 ", k = %" PRId64

/* The row of the matrix that a fault is in, or null. */
static const covey_operand_row *faulty_matrix(int fault) {
  static_assert(COVEY_IN_D == (COVEY_GEMM_D + 1) * COVEY_IN_A, "faults follow the table's order");
  const int number = (fault & COVEY_FAULT_MATRIX) / COVEY_IN_A;
  return number ? &covey_gemm_rows[number - 1] : NULL;
}

__attribute__((cold, noinline)) static covey_status
refuse(int64_t index, const covey_gemm_problem *p, covey_dtypes dtypes, int fault) {
  if (faulty_matrix(fault)) {
    const covey_problem_view view = covey_view_of_product(p, dtypes);
    const covey_array matrix = covey_array_of(faulty_matrix(fault), &view);
    return covey_refuse_array(index, fault & COVEY_FAULT_KIND, &matrix);
  }
  if (fault == COVEY_FAULT_NEGATIVE_SIZE) {
    return COVEY_FAIL_PROBLEM(index, COVEY_INVALID_ARGUMENT, "a size is negative: " SIZES, p->m,
                              p->n, p->k);
  }
  if (fault == COVEY_FAULT_TOO_LARGE) {
    return COVEY_FAIL_PROBLEM(index, COVEY_UNSUPPORTED,
                              SIZES " passes the limit of 2^35 for a size or 2^38 for m * n", p->m,
                              p->n, p->k);
  }
  return COVEY_FAIL_PROBLEM(index, COVEY_INVALID_ARGUMENT, "reserved must be zero");
}

covey_status covey_check_product(int64_t index, const covey_gemm_problem *p, covey_dtypes dtypes) {
  const int fault = covey_problem_fault(p, dtypes);
  return fault ? refuse(index, p, dtypes, fault) : COVEY_OK;
}

__attribute__((flatten)) static inline void describe(const void *list, int64_t index,
                                                     covey_array *matrices) {
  const covey_gemm_call *call = list;
  const covey_problem_view view = covey_view_of_product(&call->problems[index], call->dtypes);
  covey_arrays_of(&covey_gemm_operands, COVEY_GEMM_MATRICES, &view, matrices);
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
    covey_survey_input(survey, COVEY_GEMM_A, usual_range(p->a, p->m, p->k, call->dtypes.in));
    covey_survey_input(survey, COVEY_GEMM_B, usual_range(p->b, p->k, p->n, call->dtypes.in));
    covey_survey_output(survey, COVEY_GEMM_D, d, p->d.row_stride >= p->n);
    return;
  }
  covey_array matrices[COVEY_GEMM_MATRICES];
  describe(call, index, matrices);
  covey_survey_add(survey, matrices, COVEY_GEMM_MATRICES);
}

/* Flattened, so that the survey and the matrices' descriptions stay in registers. */
__attribute__((flatten)) covey_status covey_check_plain_list(const covey_gemm_call *call) {
  covey_survey survey;
  covey_survey_start(&survey, COVEY_GEMM_MATRICES);
  for (int64_t index = 0; index < call->count; ++index) {
    covey_prefetch_problem(call, index);
    COVEY_TRY(covey_check_product(index, &call->problems[index], call->dtypes));
    if (!call->fresh_outputs && !survey.in_doubt) survey_problem(&survey, call, index);
  }
  if (call->fresh_outputs || covey_survey_is_clear(&survey, COVEY_GEMM_MATRICES)) return COVEY_OK;
  return covey_check_overlaps(&(covey_call_arrays){
      .call = call,
      .problems = call->count,
      .per_problem = COVEY_GEMM_MATRICES,
      .most_outputs = covey_count_outputs(&covey_gemm_operands, COVEY_WRITES_D),
      .describe = describe,
      .is_list = true});
}

/* ---- Faults that only the device could see --------------------------------------------------- */

static const char *const record_faults[COVEY_FAULT_KIND + 1] = {
    [COVEY_FAULT_NEGATIVE_SIZE] = "a size is negative",
    [COVEY_FAULT_TOO_LARGE] = "it passes the limit of 2^35 for a size or 2^38 for m * n",
    [COVEY_FAULT_RESERVED] = "reserved must be zero",
    [COVEY_FAULT_TOO_MANY] = "with its neighbours it passes the limit of 2^31 tiles",
    [COVEY_FAULT_NULL] = " is null",
    [COVEY_FAULT_MISALIGNED] = "'s address is not aligned to its elements",
    [COVEY_FAULT_OVERFLOW] = "'s strides overflow the address space",
    [COVEY_FAULT_ZERO_STRIDE] = " has a zero stride along a side longer than 1"};

covey_status covey_word_gemm_fault(int fault, int64_t index, const char *ending) {
  if (fault == COVEY_FAULT_COUNT) {
    return COVEY_FAIL(COVEY_INVALID_ARGUMENT,
                      "the count of an earlier table was outside 0 to its capacity of %" PRId64
                      ", and was clamped%s",
                      index, ending);
  }
  if (fault == COVEY_FAULT_OFFSET) {
    return COVEY_FAIL_IN(language, COVEY_INVALID_ARGUMENT,
                         "%s[%" PRId64 "] of an earlier ragged product " COVEY_OUT_OF_ORDER
                         ", so its output is NaN, or unchanged if it accumulates%s",
                         covey_name_in(language, &covey_gemm_rows[COVEY_GEMM_OFFSETS].names), index,
                         ending);
  }
  /* In any language, a table holds C's records. */
  const covey_operand_row *matrix = faulty_matrix(fault);
  return COVEY_FAIL(COVEY_INVALID_ARGUMENT,
                    "problem %" PRId64 " of an earlier table was not computed: %s%s%s", index,
                    matrix ? matrix->names.c : "", record_faults[fault & COVEY_FAULT_KIND], ending);
}
