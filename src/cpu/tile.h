/* One tile of one product, on the calling thread. */
#ifndef COVEY_CPU_TILE_H
#define COVEY_CPU_TILE_H

#include "base/gemm_call.h"

/* A larger tile converts each input less often; a smaller one stays in a nearer cache. */
enum { COVEY_CPU_TILE = 128, COVEY_CPU_DEPTH = 128 };

/* Sized for f64; the other dtypes fill the first half of each array with f32. */
typedef struct covey_cpu_scratch {
  double a[COVEY_CPU_TILE * COVEY_CPU_DEPTH];
  double b[COVEY_CPU_TILE * COVEY_CPU_DEPTH];
  double sums[COVEY_CPU_TILE * COVEY_CPU_TILE];
} covey_cpu_scratch;

/* Writes the tile of D whose first element is (row, col). */
void covey_cpu_tile_product(const covey_gemm_call *call, const covey_gemm_problem *problem,
                            int64_t row, int64_t col, covey_cpu_scratch *scratch);

/* Writes all of D, which may be empty. */
void covey_cpu_product(const covey_gemm_call *call, const covey_gemm_problem *problem,
                       covey_cpu_scratch *scratch);

/* The caller frees it. */
covey_status covey_cpu_new_scratch(covey_cpu_scratch **scratch);

#endif
