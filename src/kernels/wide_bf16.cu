#include "kernels/wide.cuh"

COVEY_TABLE_KINDS(COVEY_DEFINE_WIDE_KERNEL, wide, bf16)
