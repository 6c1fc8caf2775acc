#include "kernels/attention/backward_helpers.cuh"
#include "kernels/attention/general_backward.cuh"

COVEY_DEFINE_GENERAL_BACKWARD(bf16)
COVEY_DEFINE_BACKWARD_HELPER(bf16, DELTAS, find_deltas<bf16>)
COVEY_DEFINE_BACKWARD_HELPER(bf16, ROUNDING, round_q_sums<bf16>)
