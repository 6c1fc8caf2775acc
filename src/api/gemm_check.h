/* Checks on a list's problems. Both run before any work starts. */
#ifndef COVEY_API_GEMM_CHECK_H
#define COVEY_API_GEMM_CHECK_H

#include "base/gemm_call.h"

/* Each problem by itself: sizes, limits, pointers and strides. */
covey_status covey_check_problems(const covey_gemm_call *call);

/* Outputs that start where another matrix of the list does. The problems must be sound. */
covey_status covey_check_overlaps(const covey_gemm_call *call);

#endif
