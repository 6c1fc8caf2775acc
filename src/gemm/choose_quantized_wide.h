/* Which products with quantised operands suit Hopper's kernels, and the shapes of their tiles. */
#ifndef COVEY_GEMM_CHOOSE_QUANTIZED_WIDE_H
#define COVEY_GEMM_CHOOSE_QUANTIZED_WIDE_H

#include "gemm/choose.h"
#include "gemm/quantized_schedule.h"

/* Of the launch, only the cut, the offsets, the strides and has_fp8_a are read. */
bool covey_suits_wide(const covey_quantized_launch *launch, const covey_quantized_product *product,
                      covey_gpu_facts gpu);

/* Fills in what only that kernel reads of a product. */
void covey_describe_wide(const covey_quantized_launch *launch, covey_quantized_product *product);

/* For a launch whose products all suit it. */
covey_wide_shape covey_choose_wide_shape(const covey_quantized_launch *launch, covey_gpu_facts gpu);
covey_wide_shape covey_choose_fp8_shape(const covey_quantized_launch *launch, covey_gpu_facts gpu);

#endif
