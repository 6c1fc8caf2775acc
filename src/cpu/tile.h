/* One tile of one product, on the calling thread. */
#ifndef COVEY_CPU_TILE_H
#define COVEY_CPU_TILE_H

#include "base/gemm_call.h"
#include "cpu/multiply.h"

/* Writes the tile of D whose first element is (row, col). */
void covey_cpu_tile_product(const covey_gemm_call *call, const covey_gemm_problem *problem,
                            int64_t row, int64_t col, covey_cpu_scratch *scratch);

/* Writes all of D, which may be empty. */
void covey_cpu_product(const covey_gemm_call *call, const covey_gemm_problem *problem,
                       covey_cpu_scratch *scratch);

#endif
