/* Checks on problems. */
#ifndef COVEY_API_GEMM_CHECK_H
#define COVEY_API_GEMM_CHECK_H

#include "base/gemm_call.h"

/* All checks on a host list, before any work starts. */
covey_status covey_check_list(const covey_gemm_call *call);

/* Outputs that start where another matrix of the list does. There is at least one problem, and each
 * is sound. */
covey_status covey_check_overlaps(const covey_gemm_call *call);

/* "A", "B" and so on, or "" for a fault that is in no matrix. */
const char *covey_faulty_matrix(int fault);

#endif
