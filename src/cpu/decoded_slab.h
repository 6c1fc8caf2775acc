/* A slab of a quantised A or B, decoded into scratch for the kernels that take a plain one. */
#ifndef COVEY_CPU_DECODED_SLAB_H
#define COVEY_CPU_DECODED_SLAB_H

#include "cpu/kernels.h"

/* The slab's A in f32, from where `a_transposed` starts. */
covey_cpu_matrix covey_cpu_decode_a(const covey_cpu_kernels *kernels,
                                    const covey_cpu_quantized *a_transposed,
                                    const covey_cpu_slab *slab, covey_cpu_scratch *scratch);

/* Its B in the dtype of its A, from where `b` starts. */
covey_cpu_matrix covey_cpu_decode_b(const covey_cpu_kernels *kernels, const covey_cpu_quantized *b,
                                    const covey_cpu_slab *slab, covey_cpu_scratch *scratch);

void covey_cpu_expect_quantized(covey_cpu_ahead *ahead, const covey_cpu_quantized *b, int depth,
                                int cols);

#endif
