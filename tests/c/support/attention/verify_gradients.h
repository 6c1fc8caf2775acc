/* Judging what a backward pass wrote. */
#ifndef TESTS_ATTENTION_VERIFY_GRADIENTS_H
#define TESTS_ATTENTION_VERIFY_GRADIENTS_H

#include <stdio.h>

#include "support/attention/call.h"

/* The backward half of attention_verify. Puts the earlier bits back into the gradients of the
 * arena's `after`, and says on `line` what was wrong with each. */
bool gradients_verify(const attention_call *call, FILE *line);

#endif
