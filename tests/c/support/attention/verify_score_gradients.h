/* Judging d_bias and d_sinks. */
#ifndef TESTS_ATTENTION_VERIFY_SCORE_GRADIENTS_H
#define TESTS_ATTENTION_VERIFY_SCORE_GRADIENTS_H

#include <stdio.h>

#include "support/attention/call.h"

/* As gradients_verify, but returns a member in which one is wrong, or -1. */
int64_t score_gradients_verify(const attention_call *call, FILE *line);

#endif
