/* A strided matrix in an arena: drawing its layout, filling it and reading it. */
#ifndef TESTS_MATRIX_H
#define TESTS_MATRIX_H

#include "support/arena.h"
#include "support/element.h"
#include "support/rng.h"

typedef enum layout_style {
  LAYOUT_ALIGNED, /* A 16-byte address, one unit stride and a pitch that is a multiple of 8. */
  LAYOUT_PACKED,  /* No padding. */
  LAYOUT_ODD,     /* One unit stride; any pitch, any address, or both. */
  LAYOUT_GENERAL  /* Steps over elements, runs backwards or, in an input, broadcasts. */
} layout_style;

typedef enum value_kind {
  VALUES_PADDING,  /* The arena's NaN stays. */
  VALUES_INTEGERS, /* From -8 to 8, so that sums of products are exact. */
  VALUES_REALS,    /* From -1 to 1. */
  VALUES_POSITIVE, /* From 2^-8 to 2^-6: rounding errors add up, and 2^25 products fit in f16. */
  VALUES_CONSTANT
} value_kind;

typedef struct matrix {
  covey_dtype dtype; /* COVEY_DTYPE_DEFAULT: there is no matrix, and its pointer is null. */
  int64_t rows, cols, row_stride, col_stride;
  int64_t buffer, origin; /* Element (0, 0) is `origin` bytes into this buffer of the arena. */
  value_kind values;
  double constant;
  uint64_t seed;
  uint32_t nan_period; /* About one value in so many is NaN; 0 for none. */
  bool is_mask;        /* Of bytes, so it exists though its dtype is COVEY_DTYPE_DEFAULT. */
} matrix;

/* Sets the strides of a matrix whose dtype and extents are set, and returns how many elements
 * past an aligned address its lowest one should lie. */
int64_t matrix_draw_strides(matrix *x, rng *r, layout_style style, bool is_output);

/* Reserves a buffer that ends with the matrix's highest element. */
void matrix_reserve(matrix *x, arena *memory, int64_t skew, const char *role, int64_t owner);

/* The same for `count` such matrices, each `stride` elements after the one before. */
void matrix_reserve_stack(matrix *x, arena *memory, int64_t skew, int64_t count, int64_t stride,
                          const char *role);

/* One more side of an array. */
typedef struct stacking {
  int64_t count, stride;
} stacking;

/* The same for a stack of stacks. */
void matrix_reserve_stacks(matrix *x, arena *memory, int64_t skew, stacking inner, stacking outer,
                           const char *role);

/* Elements from the lowest to the highest, both included. */
int64_t matrix_span(const matrix *x);

/* Reserves a matrix that is full of one value. NAN leaves it as padding. */
matrix matrix_of(arena *memory, covey_dtype dtype, int64_t rows, int64_t cols, int64_t row_stride,
                 int64_t col_stride, double value);

void matrix_fill(const matrix *x, const arena *memory);
void matrix_print(const matrix *x, const char *role);

/* Row i in `image`. */
void matrix_load_row(const matrix *x, const arena *memory, const char *image, int64_t i,
                     double *values);

/* Gives `count` elements of the arena's `after`, from (i, j) along the row, their earlier bits. */
void matrix_undo(const matrix *x, const arena *memory, int64_t i, int64_t j, int64_t count);

/* Whether the call wrote NaN to every element in the arena's `after`; padding's own NaN does not
 * count. The elements then get their earlier bits. */
bool matrix_undo_spoiled(const matrix *x, const arena *memory);

/* Prints the first element in `image` that differs. */
bool matrix_is_full_of(const matrix *x, const arena *memory, const char *image, double value);

covey_input matrix_input(const matrix *x, const arena *memory);
covey_output matrix_output(const matrix *x, const arena *memory);

static inline bool matrix_exists(const matrix *x) {
  return x->dtype != COVEY_DTYPE_DEFAULT || x->is_mask;
}

/* The matrix that lies so many elements further on. */
static inline matrix matrix_moved(matrix x, int64_t elements) {
  x.origin += elements * facts_of(x.dtype)->size;
  return x;
}

/* Where element (i, j) lies in the arena's images. */
static inline int64_t matrix_offset(const matrix *x, const arena *memory, int64_t i, int64_t j) {
  return memory->buffers[x->buffer].start + x->origin +
         (i * x->row_stride + j * x->col_stride) * facts_of(x->dtype)->size;
}

/* Element (i, j) before the call. */
static inline double matrix_at(const matrix *x, const arena *memory, int64_t i, int64_t j) {
  return element_load(x->dtype, memory->before + matrix_offset(x, memory, i, j));
}

#endif
