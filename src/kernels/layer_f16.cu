#include "kernels/layer/kernels.cuh"

COVEY_DEFINE_LAYER_KERNELS(f16)
