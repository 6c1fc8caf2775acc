#include "kernels/attention/general.cuh"

COVEY_ATTENTION_SIZES(COVEY_DEFINE_GENERAL_ATTENTION, f16)
