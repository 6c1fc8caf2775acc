/* A list that counts its runs: each adds a chosen step to every output element, exactly. On a GPU
 * it needs both kernel families. */
#ifndef TESTS_GEMM_TALLY_H
#define TESTS_GEMM_TALLY_H

#include "support/gemm/list.h"

enum { TALLY_PROBLEMS = 3 };

typedef struct tally {
  arena memory;
  gemm_list list;
} tally;

typedef struct tally_records {
  covey_gemm_problem problems[TALLY_PROBLEMS];
} tally_records;

/* Its outputs start at zero. It points into itself, so it is made in place. */
void tally_open(tally *t, const device *on);
void tally_close(tally *t);

tally_records tally_adding(const tally *t, double step);
covey_plan *tally_plan(const tally *t, double step, covey_stream stream);
void tally_rebind(const tally *t, covey_plan *plan, double step, covey_stream stream);

/* Waits for the tally's own stream, and prints the first element that is not `total`. */
bool tally_is(const tally *t, double total);

#endif
