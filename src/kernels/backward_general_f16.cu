#include "kernels/attention/backward_helpers.cuh"
#include "kernels/attention/general_backward.cuh"

COVEY_DEFINE_GENERAL_BACKWARD(f16)
COVEY_DEFINE_BACKWARD_HELPER(f16, DELTAS, find_deltas<f16>)
COVEY_DEFINE_BACKWARD_HELPER(f16, ROUNDING, round_q_sums<f16>)
