#include "kernels/general.cuh"

COVEY_TABLE_KINDS(COVEY_DEFINE_GENERAL_KERNEL, general, bf16)
