/* A few attentions of one size, as a call of any form. */
#ifndef TESTS_ATTENTION_ALIKE_H
#define TESTS_ATTENTION_ALIKE_H

#include "support/attention/call.h"

typedef struct alike {
  int64_t members, queries, keys, heads, dim;
  covey_attention_options options; /* Its size, dtype and kernel are set for it. */
  /* Sinks and slopes have lse's dtype. The backward pass gets each gradient that there is. All
   * members of a batch share one bias, and so do all heads. */
  bool has_bias, has_sinks, has_slopes, has_key_mask, has_remainder, has_seed_addend;
} alike;

/* Committed, explained and filled with random values. */
attention_call alike_call(arena *memory, covey_dtype dtype, const char *kernel, attention_pass pass,
                          attention_form form, const alike *spec);

#endif
