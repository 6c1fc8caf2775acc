/* Calls that each read the previous one's outputs and overwrite an earlier one's inputs, with no
 * wait between them. Sources and kernel families change at random from link to link. */
#ifndef TESTS_GEMM_CHAIN_H
#define TESTS_GEMM_CHAIN_H

#include "support/gemm/run.h"

enum { CHAIN_LINKS = 240, CHAIN_LANES = 2 };

typedef struct chain {
  gemm_list list;              /* CHAIN_LANES problems for each link. */
  covey_gemm_problem *records; /* The same, on the device. */
  source sources[CHAIN_LINKS];
  covey_plan *plans[CHAIN_LINKS]; /* Made beforehand, so that no copy separates the kernels. */
} chain;

/* Leaves it uploaded and ready to run. */
chain chain_draw(arena *memory, uint64_t seed);
void chain_free(chain *c);

void chain_run(const chain *c);

/* Waits, and prints what is wrong. */
bool chain_verify(const chain *c);

#endif
