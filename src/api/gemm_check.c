#include "api/gemm_check.h"

#include <inttypes.h>

#include "base/dtype.h"
#include "base/error.h"

#define PROBLEM "problem %" PRId64 ": "
#define SIZES "m = %" PRId64 ", n = %" PRId64 ", k = %" PRId64
#define LAYOUT "%" PRId64 " by %" PRId64 " with strides (%" PRId64 ", %" PRId64 ")"

/* Keeps every byte offset, and the sum of a row's and a column's, inside int64_t. */
static inline bool reach_fits(int64_t length, int64_t stride) {
  const int64_t limit = INT64_C(1) << 58;
  int64_t reach = 0;
  return !__builtin_mul_overflow(length - 1, stride, &reach) && reach < limit && reach > -limit;
}

static inline covey_status check_matrix(int64_t index, const char *name, covey_input matrix,
                                        int64_t rows, int64_t cols, covey_dtype dtype) {
  if (!matrix.data) {
    return COVEY_FAIL(COVEY_INVALID_ARGUMENT, PROBLEM "%s is null but is %" PRId64 " by %" PRId64,
                      index, name, rows, cols);
  }
  if ((uintptr_t)matrix.data & (uintptr_t)(covey_dtype_size(dtype) - 1)) {
    return COVEY_FAIL(COVEY_INVALID_ARGUMENT,
                      PROBLEM "%s's address %p is not aligned to its %d-byte %s elements", index,
                      name, matrix.data, covey_dtype_size(dtype), covey_dtype_name(dtype));
  }
  if (!reach_fits(rows, matrix.row_stride) || !reach_fits(cols, matrix.col_stride)) {
    return COVEY_FAIL(COVEY_INVALID_ARGUMENT,
                      PROBLEM "%s is " LAYOUT ", which overflows the address space", index, name,
                      rows, cols, matrix.row_stride, matrix.col_stride);
  }
  return COVEY_OK;
}

static inline covey_status check_sizes(int64_t index, const covey_gemm_problem *p) {
  if (p->m < 0 || p->n < 0 || p->k < 0) {
    return COVEY_FAIL(COVEY_INVALID_ARGUMENT, PROBLEM "a size is negative: " SIZES, index, p->m,
                      p->n, p->k);
  }
  int64_t elements = 0;
  if (p->m > COVEY_MAX_EXTENT || p->n > COVEY_MAX_EXTENT || p->k > COVEY_MAX_EXTENT ||
      __builtin_mul_overflow(p->m, p->n, &elements) || elements > COVEY_MAX_OUTPUT_ELEMENTS) {
    return COVEY_FAIL(COVEY_UNSUPPORTED,
                      PROBLEM SIZES " passes the limit of 2^35 for a size or 2^38 for m * n", index,
                      p->m, p->n, p->k);
  }
  return COVEY_OK;
}

static inline covey_status check_problem(const covey_gemm_call *call, int64_t index) {
  const covey_gemm_problem *p = &call->problems[index];
  COVEY_TRY(check_sizes(index, p));
  if (p->reserved[0] | p->reserved[1] | p->reserved[2] | p->reserved[3]) {
    return COVEY_FAIL(COVEY_INVALID_ARGUMENT, PROBLEM "reserved must be zero", index);
  }
  if (!covey_has_output(p)) return COVEY_OK;

  if (covey_has_product(p)) {
    COVEY_TRY(check_matrix(index, "A", p->a, p->m, p->k, call->dtype));
    COVEY_TRY(check_matrix(index, "B", p->b, p->k, p->n, call->dtype));
  }
  if (p->beta != 0) COVEY_TRY(check_matrix(index, "C", p->c, p->m, p->n, call->out_dtype));
  if (p->bias.data) COVEY_TRY(check_matrix(index, "bias", p->bias, p->m, p->n, call->bias_dtype));
  const covey_input d = {p->d.data, p->d.row_stride, p->d.col_stride};
  COVEY_TRY(check_matrix(index, "D", d, p->m, p->n, call->out_dtype));
  if ((p->m > 1 && d.row_stride == 0) || (p->n > 1 && d.col_stride == 0)) {
    return COVEY_FAIL(COVEY_INVALID_ARGUMENT,
                      PROBLEM "the output D is " LAYOUT
                              "; a zero stride would write many results to one element",
                      index, p->m, p->n, d.row_stride, d.col_stride);
  }
  return COVEY_OK;
}

covey_status covey_check_problems(const covey_gemm_call *call) {
  for (int64_t index = 0; index < call->count; ++index) COVEY_TRY(check_problem(call, index));
  return COVEY_OK;
}
