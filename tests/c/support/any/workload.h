/* A sound bf16 call of each operation, whose work grows in proportion to a count. */
#ifndef TESTS_WORKLOAD_H
#define TESTS_WORKLOAD_H

#include "support/any/call.h"

/* `count` is of problems, groups, sequences, members, experts or adapters; a layer has 64 tokens
 * for each expert, and LoRA 512 for each adapter. `side` is each matrix's, and a head's dim. On
 * paper the arrays' addresses point at nothing. */
any_call workload_of(operation which, int64_t count, int64_t side, bool on_paper);

/* Takes the weights' bytes as FP8: all of a layer's, which also gets a clamp, and two thirds of a
 * list's. False, with nothing changed, if the operation takes no quantised weights. */
bool workload_quantize(any_call *call);

/* Gives every output the bytes that it had at first. */
void workload_clear_outputs(const any_call *call);

#endif
