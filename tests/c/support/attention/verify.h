/* Running an attention call and judging what it wrote. */
#ifndef TESTS_ATTENTION_VERIFY_H
#define TESTS_ATTENTION_VERIFY_H

#include "support/attention/call.h"
#include "support/series.h"

/* Judges the arena's `after`, and spoils it. Every element must be written and finite, or 0 and
 * -infinity where no key is seen, and no other byte changed. All rows of a small call, and a sample
 * of each KV head's rows in a large one, are compared with f64. Likewise for gradients. */
bool attention_verify(const attention_call *call, char verdict[VERDICT_BYTES]);

/* Runs the forward pass of a filled call, and puts its out and lse into the arena's `before`. The
 * rows of out that lie in no sequence stay NaN, unless d_sinks sums them. Returns null, or what
 * went wrong. */
const char *attention_prepare_backward(const attention_call *call);

/* Fills the inputs and runs the call: twice, if it is a small forward pass or a deterministic
 * backward pass. False, with the reason in
 * `verdict`, unless the runs agree to the bit, are right, and report just the bad indices. */
bool attention_try(const attention_call *call, char verdict[VERDICT_BYTES]);

#endif
