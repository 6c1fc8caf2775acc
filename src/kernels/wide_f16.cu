#include "kernels/wide.cuh"

COVEY_PRODUCT_KINDS(COVEY_DEFINE_WIDE_KERNEL, wide, f16)
