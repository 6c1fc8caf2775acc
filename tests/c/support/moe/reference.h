/* What the header says that an expert layer's functions give, in f64 and with error bounds. */
#ifndef TESTS_EXPERTS_REFERENCE_H
#define TESTS_EXPERTS_REFERENCE_H

#include "support/moe/bounded.h"
#include "support/moe/call.h"

/* Makes a grid for each output that the function can write, before that output's own rounding.
 * A stack's matrices lie one below the other. */
void experts_reference(const experts_call *call, grid expected[ROLE_COUNT]);

#endif
