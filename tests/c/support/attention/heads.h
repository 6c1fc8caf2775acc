/* An array of tokens by heads by dims in an arena: a stack of matrices, one for each head. */
#ifndef TESTS_ATTENTION_HEADS_H
#define TESTS_ATTENTION_HEADS_H

#include "support/matrix.h"

typedef struct heads_array {
  matrix first; /* Head 0: tokens by dims. */
  int64_t heads, head_stride;
  stacking members; /* Of a batch. Otherwise its count is 0. */
} heads_array;

/* Dense and token-major, with no memory yet. */
heads_array heads_shaped(covey_dtype dtype, int64_t tokens, int64_t heads, int64_t dim);

/* Makes a dense array the first of so many. */
void heads_stack(heads_array *x, int64_t members);

/* Like matrix_draw_strides. An aligned array has a unit stride along its dims. */
int64_t heads_draw_strides(heads_array *x, rng *r, layout_style style, bool is_output);

void heads_reserve(heads_array *x, arena *memory, int64_t skew, const char *role, int64_t owner);

/* The tokens from `first` up to `end`. */
heads_array heads_slice(heads_array x, int64_t first, int64_t end);

covey_heads_input heads_input(const heads_array *x, const arena *memory);
covey_heads_output heads_output(const heads_array *x, const arena *memory);

static inline matrix heads_at(const heads_array *x, int64_t head) {
  return matrix_moved(x->first, head * x->head_stride);
}

static inline heads_array heads_of_member(heads_array x, int64_t member) {
  x.first = matrix_moved(x.first, member * x.members.stride);
  return x;
}

static inline void heads_load_row(const heads_array *x, const arena *memory, const char *image,
                                  int64_t token, int64_t head, double *values) {
  matrix one = heads_at(x, head);
  matrix_load_row(&one, memory, image, token, values);
}

#endif
