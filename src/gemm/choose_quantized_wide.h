/* Which products by a quantised B suit Hopper's kernel, and the shape of its tiles. */
#ifndef COVEY_GEMM_CHOOSE_QUANTIZED_WIDE_H
#define COVEY_GEMM_CHOOSE_QUANTIZED_WIDE_H

#include "gemm/choose.h"
#include "gemm/quantized_schedule.h"

/* Of the launch, only the cut, the offsets and the strides are read. */
bool covey_suits_wide(const covey_quantized_launch *launch, const covey_quantized_product *product,
                      covey_gpu_facts gpu);

/* Fills in what only that kernel reads of a product. */
void covey_describe_wide(const covey_quantized_launch *launch, covey_quantized_product *product);

/* For a launch whose products all suit it. */
covey_wide_shape covey_choose_wide_shape(const covey_quantized_launch *launch, covey_gpu_facts gpu);

#endif
