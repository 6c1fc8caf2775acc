/* Small exact layers, for tests that choose their own routing or values. */
#ifndef TESTS_EXPERTS_EXAMPLES_H
#define TESTS_EXPERTS_EXAMPLES_H

#include "support/moe/verify.h"

/* Committed, with packed arrays, both biases, every gradient, int32 choices and a gated ReLU. */
experts_call experts_example(arena *memory, layer_function function, covey_dtype dtype,
                             layer_sizes sizes);

/* Sets each choice to rule(its number), and fills the inputs. */
void experts_choose(experts_call *call, int64_t (*rule)(int64_t choice));

/* Waits, downloads into the arena's `after`, and expects no report from the device. */
void experts_collect(const experts_call *call);

/* Fails a check, with the call's description, unless `after` is right. */
void experts_expect_right(const experts_call *call, const char *name);

#endif
