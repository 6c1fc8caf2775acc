/* A checked ragged product, as the API hands it down. */
#ifndef COVEY_BASE_RAGGED_CALL_H
#define COVEY_BASE_RAGGED_CALL_H

#include "base/gemm_call.h"
#include "base/offsets.h"

typedef struct covey_ragged_call {
  covey_gemm_call options; /* Its list is unused. */
  covey_gemm_problem whole;
  covey_group_strides strides; /* In bytes; zero for a matrix that is not read. */
  covey_offsets offsets;       /* Its count is that of the groups, even with no cut. */
  covey_cut cut;
  bool accumulates; /* C is D and beta is 1. */
} covey_ragged_call;

/* Whether all groups write parts of one D, which may then have a rest that no group covers. */
COVEY_INLINE bool covey_cuts_output(covey_cut cut) {
  return cut == COVEY_CUT_M || cut == COVEY_CUT_N;
}

COVEY_INLINE const void *covey_moved(const void *data, int64_t bytes) {
  return data ? (const char *)data + bytes : data;
}

#endif
