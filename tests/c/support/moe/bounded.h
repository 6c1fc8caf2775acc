/* Arithmetic on f64 values that carry a bound on how far the library's own may be from them. */
#ifndef TESTS_EXPERTS_BOUNDED_H
#define TESTS_EXPERTS_BOUNDED_H

#include <stdbool.h>

#include "support/element.h"

/* An error that is not finite allows anything: the value may have overflowed. */
typedef struct bounded {
  double value, error;
} bounded;

typedef struct arithmetic {
  covey_dtype dtype;
  double unit; /* The relative error of one operation in the sums' type. */
  bool tf32;
  bool exact; /* All values are integers. */
} arithmetic;

/* Dense and row-major. */
typedef struct grid {
  int64_t rows, cols;
  bounded *at;
} grid;

typedef struct bounded_sum {
  bounded total;
  double magnitude;
  int64_t terms;
} bounded_sum;

/* All zeros. Free `at`. */
grid grid_create(int64_t rows, int64_t cols);
grid grid_transposed(grid x);

static inline bounded *grid_row(grid x, int64_t i) { return x.at + i * x.cols; }

/* A B + bias, not rounded. The bias, a row or null, is an input: it has no error. */
grid grid_product(const arithmetic *how, grid a, grid b, const bounded *bias);

/* Adds to that product what Hopper's FP8 tensor cores may lose of it. */
void grid_allow_narrow_sums(grid product, grid a, grid b);

/* Each row becomes what quantize_activations makes of it. As in bounded_round both ends of a range
 * are rounded, so an element in doubt widens no other, unless it may be its block's largest. */
void grid_quantize_rows(grid x);

/* Whether all are integers with no error. NaNs do not count. */
bool grid_is_integral(grid x);

bounded bounded_times(const arithmetic *how, bounded x, bounded y);

/* Both ends of x's range are rounded, so most of a narrow dtype's values come out with no error. */
bounded bounded_round(covey_dtype dtype, bounded x);

/* For a value that the library is free to round to the dtype, or not. */
bounded bounded_may_round(const arithmetic *how, bounded x);

void bounded_add(bounded_sum *sum, bounded term);
bounded bounded_total(const arithmetic *how, bounded_sum sum);

bounded bounded_activation(const arithmetic *how, covey_activation f, bounded x);
bounded bounded_slope(const arithmetic *how, covey_activation f, double x);

/* One factor of a layer's activation. The slope holds only for an x with no error. */
typedef struct factor {
  bounded value, slope;
} factor;

/* What a gate and its partner become, under the options' activation and clamp. */
factor gate_factor(const arithmetic *how, const covey_experts_options *options, bounded x);
factor up_factor(const arithmetic *how, const covey_experts_options *options, bounded x);

#endif
