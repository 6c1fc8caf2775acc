/* How much a long sum may round, and how the testers draw products that have one. */
#ifndef TESTS_LONG_SUMS_H
#define TESTS_LONG_SUMS_H

#include "support/matrix.h"
#include "support/range.h"

typedef struct sum_kind {
  covey_backend backend;
  covey_dtype in, out;
  bool allow_tf32;
  int64_t outputs;
} sum_kind;

/* The last places that a sum may lose: one for each term, but only up to a limit, because long sums
 * are taken in levels. */
int64_t rounding_steps(sum_kind kind, int64_t terms);

typedef struct long_shape {
  const char *name;
  range count, side, depth;
  /* Limits K to roughly this many multiplications for one call's reference. With 0, both inputs
   * repeat one line all along K instead, which takes no memory and no time. */
  int64_t work;
} long_shape;

typedef struct extents {
  int64_t m, n, k;
} extents;

/* For one of `count` products. Many have a side of up to 8, and some are dot products. */
extents draw_long_extents(rng *r, const long_shape *shape, int64_t count);

/* Whether sums of products of VALUES_INTEGERS stay exact. Those of equal terms soon grow too large.
 */
bool stays_exact(const matrix *a, const matrix *b);

#endif
