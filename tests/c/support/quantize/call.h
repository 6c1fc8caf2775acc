/* A call of covey_quantize in an arena: drawing it, and checking every byte that it leaves. */
#ifndef TESTS_QUANTIZE_CALL_H
#define TESTS_QUANTIZE_CALL_H

#include "support/arena.h"
#include "support/range.h"
#include "support/rng.h"

typedef struct quantize_shape {
  const char *name;
  range groups, rows, cols;
  int64_t block_rows, block_cols; /* -1 draws a side. */
  bool is_tidy; /* Rows are dense and aligned, and have a multiple of 16 columns. */
} quantize_shape;

/* Element (g, i, j) is at byte `start` of the arena's images, plus its strides in elements. */
typedef struct placed_stack {
  int64_t buffer, start, size, strides[3];
} placed_stack;

typedef struct quantize_call {
  arena *memory;
  const char *name;
  covey_quantize_problem problem;
  placed_stack x, data, scales, global_scales;
} quantize_call;

/* Clears the arena, commits it and fills x. */
quantize_call quantize_draw(arena *memory, rng *r, const quantize_shape *shape, covey_dtype dtype,
                            covey_element element, covey_scale_type scale_type);

covey_status quantize_launch(const quantize_call *call);

/* Uploads, launches and checks. The reference follows covey.h, and shares no code with the library.
 */
void quantize_check(const quantize_call *call);

#endif
