#include "kernels/attention/hopper_backward.cuh"

COVEY_HOPPER_BACKWARDS(COVEY_DEFINE_HOPPER_BACKWARD, bf16)
