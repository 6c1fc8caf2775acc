/* A stack of quantised matrices in an arena: drawing its format, filling it and decoding it. The
 * decoding follows covey.h, and shares no code with the library that it judges. */
#ifndef TESTS_QUANTIZED_H
#define TESTS_QUANTIZED_H

#include <stdio.h>

#include "support/matrix.h"

/* One matrix for each group, `stride` elements apart. */
typedef struct stored_stack {
  matrix first; /* Of bytes, unless its dtype says otherwise. */
  int64_t stride;
} stored_stack;

typedef struct scale_grid {
  stored_stack at; /* It does not exist for ones. */
  covey_scale_type type;
  int64_t block_rows, block_cols;
} scale_grid;

typedef enum weight_kind {
  WEIGHTS_PADDING,  /* The arena's bits stay. */
  WEIGHTS_REALS,    /* Any code, and scales that keep a weight near `amplitude` or under it. */
  WEIGHTS_HALVES,   /* Multiples of 1/2 up to 8, times powers of two from 1 to 8. */
  WEIGHTS_INTEGERS, /* From -4 to 4, times 1, 2 or 4. 128 products of two add up in 12 bits. */
  WEIGHTS_UNITS     /* -1, 0 and 1, times 1, 2 or 4. */
} weight_kind;

typedef struct quantized {
  covey_element element; /* COVEY_NOT_QUANTIZED: the rest is unused. */
  covey_pairing pairing;
  int64_t groups, rows, cols;
  stored_stack bytes;
  scale_grid scales, global_scales;
  weight_kind values;
  double amplitude;
  uint64_t seed;
  bool has_nans; /* A few scales are NaN, and a few elements if they can be. */
} quantized;

double element_value(covey_element element, unsigned code);

/* Sets the extents of the bytes and of a grid from the format, and packs them row by row. */
void quantized_pack_bytes(quantized *x);
scale_grid packed_scales(const quantized *x, covey_scale_type type, int64_t block_rows,
                         int64_t block_cols);

/* Reserves the three arrays. The bytes start `skew` past an aligned address. */
void quantized_reserve(quantized *x, arena *memory, int64_t skew, int64_t owner);

typedef struct quantized_request {
  int64_t groups, rows, cols;
  bool shares_bytes; /* Their group stride is 0, as for a B that is cut. */
  bool k_is_rows;    /* As in a B. A checkpoint's elements lie side by side along K. */
  bool is_tidy;      /* Its layout is always a checkpoint's, with aligned lines and with scales. */
  int64_t owner;
  bool is_fp8_factor; /* It suits a product of two quantised operands, and if tidy, "fp8_wide". */
} quantized_request;

/* What a tester asks of the quantised products that it draws. */
typedef struct quantized_style {
  bool is_tidy; /* They suit Hopper's kernel. */
  bool quantizes_a;
} quantized_style;

/* Draws a format and layouts, most often a checkpoint's, and reserves the arrays. The caller says
 * what values they hold. */
quantized quantized_draw(arena *memory, rng *r, quantized_request asked);

/* A side that is near `length`, and most often suits 4-bit elements and whole blocks. */
int64_t quantized_draw_side(rng *r, int64_t length);

/* The same for K. A tidy one suits Hopper's kernel. */
int64_t quantized_draw_depth(rng *r, int64_t length, bool is_tidy);
int64_t quantized_draw_depth_in(rng *r, int64_t length, quantized_style style);

/* The rest need a committed arena. */

void quantized_fill(const quantized *x, const arena *memory);

/* Makes a group's scales NaN, unless all groups share them. */
void quantized_spoil_group(const quantized *x, const arena *memory, int64_t group);

/* Makes NaN of the e4m3 elements from (row, col) on, and of the scales that only they have. */
void quantized_spoil_from(const quantized *x, const arena *memory, int64_t row, int64_t col);

/* Block (i, j) of a grid. E4M3 and E8M0 drop the bits that they lack, and take no value under 2^-6.
 */
void scale_store(const scale_grid *grid, const arena *memory, int64_t group, int64_t i, int64_t j,
                 double value);

/* The place of a weight, or of the corner of a part. */
typedef struct weight_place {
  int64_t group, row, col;
} weight_place;

/* `count` weights along a row, unrounded, from the arena's `before`. */
void quantized_load_row(const quantized *x, const arena *memory, weight_place from, int64_t count,
                        double *values);

covey_quantization quantized_record(const quantized *x, const arena *memory);

/* As in "e2m1 paired rows (1,64)+4096 @0, e8m0 32x1 (1,4)+256": the bytes' strides, group stride
 * and address modulo 16, then each grid's type, block and strides. */
void quantized_describe(const quantized *x, FILE *line);

/* The most by which the library's weight may differ from w: the product of the scales and the
 * weight are rounded to f32, and the weight perhaps to the dtype. It is this times the larger of
 * |w| and the dtype's smallest normal number. */
static inline double weight_roundoff(covey_dtype dtype) {
  return facts_of(dtype)->roundoff + 0x1p-22;
}

#endif
