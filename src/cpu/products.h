/* Many products at once, on a context's threads. */
#ifndef COVEY_CPU_PRODUCTS_H
#define COVEY_CPU_PRODUCTS_H

#include "cpu/quantized.h"
#include "gemm/call.h"

/* The index-th problem of `source`, which may be built in `room`; null for one to skip. */
typedef const covey_gemm_problem *covey_cpu_problem_finder(const void *source, int64_t index,
                                                           covey_gemm_problem *room);

/* Sets those factors of such a problem that are quantised, if they are read. */
typedef void covey_cpu_quantized_finder(const void *source, int64_t index,
                                        covey_cpu_factors *factors);

/* Of `options` it takes the dtypes and the kernel. `quantized_at` is null if every B is plain. */
covey_status covey_cpu_products(covey_context *context, const covey_gemm_call *options,
                                covey_cpu_problem_finder *problem_at,
                                covey_cpu_quantized_finder *quantized_at, const void *source,
                                int64_t count);

#endif
