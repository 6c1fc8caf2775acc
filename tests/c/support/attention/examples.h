/* Packed batches of the kinds that go wrong. With q zero, v's row j full of j + 1 and d_out ones,
 * an output is the mean of the rows that it sees, and a row of d_v is the sum of its key's weights.
 */
#ifndef TESTS_ATTENTION_EXAMPLES_H
#define TESTS_ATTENTION_EXAMPLES_H

#include "support/attention/call.h"

enum { MOST_SEQUENCES = 4, MOST_QUERIES = 10, MOST_KEYS = 16 };

typedef struct example {
  const char *name;
  int64_t queries, keys, sequences, q_offsets[MOST_SEQUENCES + 1], k_offsets[MOST_SEQUENCES + 1];
  double out[MOST_QUERIES];          /* NaN for anything. */
  double d_v[MOST_KEYS];             /* Likewise. */
  int64_t used_keys[MOST_SEQUENCES]; /* None if the first is 0. */
  int64_t group, kv_heads, dim;      /* 0 for 1, 1 and 64. */
  bool last_is_nan;
  covey_attention_options options;
} example;

extern const example examples[];
extern const int64_t example_count;

/* These have no `out` or `d_v`. The second is run with the offsets of one_and_the_rest too. */
extern const example mostly_empty, halves;
extern const int64_t one_and_the_rest[3];

/* Filled with random values. */
attention_call example_call(arena *memory, covey_dtype dtype, const char *kernel,
                            attention_pass pass, const example *e);

/* They take effect at the next attention_cut. */
void example_set_offsets(attention_call *call, const int64_t *queries, const int64_t *keys);

void example_fill_tokens(const attention_call *call, heads_array x, double value);
void example_ask_for_means(const attention_call *call);

/* As a list, each packed sequence is a problem, and so is each run of tokens outside them. */
void example_launch(const attention_call *call, attention_form form);

/* Waits, and downloads the arena's `after`. */
void example_collect(const arena *memory);

/* Uploads, launches and collects. A backward pass is preceded by its forward pass. */
void example_run(const attention_call *call, attention_form form);

/* Checks one element of the arena's `after`. */
bool example_gives(const attention_call *call, const char *name, const heads_array *x,
                   const int64_t at[3], double expected, double tolerance);

/* Checks all against f64, and spoils `after`. */
void example_expect_right(const attention_call *call, const char *name, attention_form form);

#endif
