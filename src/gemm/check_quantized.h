/* Checks on products whose B may be quantised. */
#ifndef COVEY_GEMM_CHECK_QUANTIZED_H
#define COVEY_GEMM_CHECK_QUANTIZED_H

#include "core/quantization.h"
#include "gemm/check.h"

enum { COVEY_SCALE_ARRAYS = COVEY_QUANTIZED_ARRAYS - 1 };

/* All checks on a list, before any work starts. If no B is quantised, b_quantization becomes null.
 */
covey_status covey_check_list(covey_gemm_list *list);

/* covey_check_product, for a problem whose B is quantised. */
covey_status covey_check_all_but_b(int64_t index, const covey_gemm_problem *p, covey_dtypes dtypes);

covey_quantized_operand covey_quantized_b(const covey_gemm_problem *p,
                                          const covey_quantization *quantization);

/* Puts B's bytes in its place among the matrices, and sets COVEY_SCALE_ARRAYS arrays. */
void covey_replace_b(const covey_quantized_operand *b, covey_array *matrices, covey_array *scales);

#endif
