#include "kernels/layer/gated.cuh"

COVEY_DEFINE_GATED_KERNEL(bf16)
