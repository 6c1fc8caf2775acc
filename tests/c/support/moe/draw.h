/* Random routings and expert layers. */
#ifndef TESTS_EXPERTS_DRAW_H
#define TESTS_EXPERTS_DRAW_H

#include "support/moe/call.h"
#include "support/range.h"

typedef struct layer_shape {
  const char *name;
  range choices, experts, hidden_size, width;
  /* How often the width is a multiple of 8, and the experts' matrices have aligned rows. At 100, a
   * whole layer is also gated. */
  int tidy_percent;
} layer_shape;

/* What a layer has that takes kernels of its own. */
typedef struct layer_extras {
  bool quantizes_gate_up, quantizes_down, clamps;
  bool is_tidy;               /* The tokens and the quantised stacks suit Hopper's kernels. */
  bool quantizes_activations; /* Then both stacks are quantised, whatever the first two say. */
  bool gathers;               /* All sides and layouts suit Hopper's products that gather. */
} layer_extras;

/* The call is committed and filled. */
experts_call experts_draw(arena *memory, rng *r, const layer_shape *shape, layer_function function,
                          covey_dtype dtype, layer_extras extras);

/* Draws tidy whole layers until one takes that path. */
experts_call experts_draw_on_path(arena *memory, rng *r, const layer_shape *shape,
                                  covey_dtype dtype, layer_extras extras, const char *path);

#endif
