/* A slab of a quantised B, decoded into scratch for the kernels that take a plain one. */
#ifndef COVEY_CPU_DECODED_SLAB_H
#define COVEY_CPU_DECODED_SLAB_H

#include "cpu/kernels.h"

/* Both take `depth` by `cols` of B, from where `b` starts. `dtype` has 16 bits. */
covey_cpu_matrix covey_cpu_decode_slab(const covey_cpu_kernels *kernels,
                                       const covey_cpu_quantized *b, int depth, int cols,
                                       covey_dtype dtype, covey_cpu_scratch *scratch);

void covey_cpu_expect_quantized(covey_cpu_ahead *ahead, const covey_cpu_quantized *b, int depth,
                                int cols);

#endif
