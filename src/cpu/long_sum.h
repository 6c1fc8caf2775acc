/* Sums whose error does not grow with their length.
 *
 * A kernel adds up a short run of terms in registers, and adds that to a running sum. After a few
 * dozen runs the running sum is carried into a total. What the total's rounding loses stays behind
 * as the start of the next running sum, so nothing is lost at that level. */
#ifndef COVEY_CPU_LONG_SUM_H
#define COVEY_CPU_LONG_SUM_H

#include <math.h>
#include <string.h>

#include "cpu/kernels.h"

/* A padded matrix of the kernels' dtype in scratch. */
typedef struct covey_cpu_sums {
  covey_cpu_matrix matrix;
  int rows, cols;
} covey_cpu_sums;

static inline void *covey_cpu_row_of(const covey_cpu_sums *sums, int row) {
  return covey_cpu_from(sums->matrix, row, 0).data;
}

static inline void covey_cpu_clear(const covey_cpu_sums *sums) {
  const covey_cpu_matrix x = sums->matrix;
  memset(x.data, 0, (size_t)(sums->rows * x.row_stride * covey_dtype_size(x.dtype)));
}

typedef struct covey_cpu_long_sums {
  covey_cpu_sums running;
  void *totals; /* As much room again. A sum that is never carried does not touch it. */
  bool has_totals;
} covey_cpu_long_sums;

static inline covey_cpu_sums covey_cpu_totals_of(const covey_cpu_long_sums *sums) {
  covey_cpu_sums totals = sums->running;
  totals.matrix.data = sums->totals;
  return totals;
}

/* Each row's total is first multiplied by its factor, unless those are null. */
static inline void covey_cpu_carry(const covey_cpu_kernels *kernels, covey_cpu_long_sums *sums,
                                   const double *factors) {
  const covey_cpu_sums totals = covey_cpu_totals_of(sums);
  if (!sums->has_totals) covey_cpu_clear(&totals);
  sums->has_totals = true;
  for (int row = 0; row < totals.rows; ++row) {
    kernels->carry(covey_cpu_row_of(&totals, row), factors ? factors[row] : 1,
                   covey_cpu_row_of(&sums->running, row), totals.cols);
  }
}

/* Whether to carry before the run that has this many before it. */
static inline bool covey_cpu_is_time_to_carry(int64_t runs) {
  return runs > 0 && runs % COVEY_CPU_RUNS_IN_CARRY == 0;
}

/* Ends the sums, and tells where they are. */
static inline covey_cpu_sums covey_cpu_settle(const covey_cpu_kernels *kernels,
                                              covey_cpu_long_sums *sums) {
  if (!sums->has_totals) return sums->running;
  covey_cpu_carry(kernels, sums, NULL);
  return covey_cpu_totals_of(sums);
}

/* The kernels' carry, for one double. */
static inline void covey_cpu_carry_one(double *total, double *running) {
  const double old = *total, sum = old + *running, taken = sum - old;
  const double lost = (old - (sum - taken)) + (*running - taken);
  *total = sum;
  *running = isfinite(lost) ? lost : 0;
}

#endif
