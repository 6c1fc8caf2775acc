/* Ragged products of constants, whose results can be written down. */
#ifndef TESTS_RAGGED_LAYER_H
#define TESTS_RAGGED_LAYER_H

#include "support/ragged/call.h"

/* Each gives two arguments: an array and its length. */
#define ENDS(...) (const int64_t[]){__VA_ARGS__}, COUNT_OF(((const int64_t[]){__VA_ARGS__}))
#define VALUES(...) (const double[]){__VA_ARGS__}, COUNT_OF(((const double[]){__VA_ARGS__}))

/* Where a test runs. */
typedef struct setting {
  arena *memory;
  covey_dtype dtype;
  const char *kernel;
} setting;

/* D = A B, row-major, with A and B full of ones. The caller may change `whole`, then places it. */
ragged_call layer_of_ones(setting in, covey_cut cut, int64_t m, int64_t n, int64_t k,
                          const int64_t *ends, int64_t groups);

/* Gives each group a matrix of its own unless that is cut, and commits the call. A C of D's dtype
 * with no rows stands for D itself. The inputs start `skew` elements past an aligned address.
 * What is quantised is reserved already. */
void layer_place(ragged_call *call, int64_t skew);

/* Makes group g's B full of g + 1. */
void layer_number_groups(ragged_call *call);

/* Runs the call as ragged_try does, frees it, and prints what is wrong. Each value is that of one
 * piece's D, or NAN where ragged_try's judgement is to stand alone. */
bool layer_gives(ragged_call *call, const double *values, int64_t count);

/* Only the last step: waits, and compares the device's D with the values. */
bool layer_holds(const ragged_call *call, const double *values, int64_t count);

#endif
