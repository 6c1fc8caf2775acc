#include "kernels/attention/backward_helpers.cuh"
#include "kernels/attention/general_backward.cuh"

COVEY_DEFINE_GENERAL_BACKWARD(f32)
COVEY_DEFINE_BACKWARD_HELPER(f32, DELTAS, find_deltas<f32>)
