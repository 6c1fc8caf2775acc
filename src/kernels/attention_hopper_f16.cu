#include "kernels/attention/hopper.cuh"

COVEY_HOPPER_ATTENTIONS(COVEY_DEFINE_HOPPER_ATTENTION, f16)
