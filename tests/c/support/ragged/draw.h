/* Random ragged products. */
#ifndef TESTS_RAGGED_DRAW_H
#define TESTS_RAGGED_DRAW_H

#include "support/long_sums.h"
#include "support/ragged/call.h"

/* One group's product is `length` by `side`, or the other way round, and `depth` deep. A cut
 * along M or N draws a length for each group; one along K, a depth. */
typedef struct ragged_shape {
  const char *name;
  range groups, length, side, depth;
  bool is_large; /* So its product is never skipped, and its A and B are always aligned. */
} ragged_shape;

/* `kernel` is the one to force, or null. The call is committed but not filled. */
ragged_call ragged_draw(arena *memory, rng *r, const ragged_shape *shape, covey_cut cut,
                        covey_dtype dtype, const char *kernel);

/* The same with a quantised B. The shape's `length` is along M unless N is cut. */
ragged_call ragged_draw_quantized(arena *memory, rng *r, const ragged_shape *shape, covey_cut cut,
                                  covey_dtype dtype, const char *kernel, quantized_style style);

/* `shape` counts the groups. If they are more than a dozen, the cut must be along K, and all of
 * them but one are short. */
ragged_call ragged_draw_long(arena *memory, rng *r, const long_shape *shape, covey_cut cut,
                             covey_dtype dtype, const char *kernel);

#endif
