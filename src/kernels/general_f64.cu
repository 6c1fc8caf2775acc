#include "kernels/general.cuh"

COVEY_PRODUCT_KINDS(COVEY_DEFINE_GENERAL_KERNEL, general, f64)
