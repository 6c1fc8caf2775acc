/* Checks on products whose B, or A and B, may be quantised. */
#ifndef COVEY_GEMM_CHECK_QUANTIZED_H
#define COVEY_GEMM_CHECK_QUANTIZED_H

#include "core/quantization.h"
#include "gemm/check.h"

/* One instruction of the tensor cores adds up so many FP8 terms, which must share their scales. */
enum { COVEY_LEAST_FP8_BLOCK = 32 };

/* Those of A and of B. */
enum { COVEY_SCALE_ARRAYS = 2 * (COVEY_QUANTIZED_ARRAYS - 1) };

/* All checks on a list, before any work starts. If no A is quantised, a_quantization becomes null,
 * and likewise for B. */
covey_status covey_check_list(covey_gemm_list *list);

/* A problem's A and B. The `quantization` of a plain one is null or COVEY_NOT_QUANTIZED. */
typedef struct covey_factors {
  covey_quantized_operand a, b;
} covey_factors;

covey_factors covey_factors_of(const covey_gemm_problem *p,
                               const covey_quantization *a_quantization,
                               const covey_quantization *b_quantization);

/* covey_check_product, for a problem that has a quantised factor. */
covey_status covey_check_factors(int64_t index, const covey_gemm_problem *p, covey_dtypes dtypes,
                                 const covey_factors *factors);

/* Puts each quantised factor's bytes in its place among the matrices, and sets COVEY_SCALE_ARRAYS
 * arrays. */
void covey_replace_factors(const covey_factors *factors, covey_array *matrices,
                           covey_array *scales);

#endif
