/* The largest of the magnitudes that threads hold, none of which is NaN. All of them get it. */
#pragma once

#include "kernels/common/offsets.cuh"
#include "quantize/schedule.h"

constexpr int WARPS = COVEY_QUANTIZE_THREADS / 32;

DEVICE double largest_in_warp(double own) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2)
    own = covey_larger(own, __shfl_xor_sync(ALL_LANES, own, distance));
  return own;
}

/* A job may call it once, since nothing waits until all have read. */
DEVICE double largest_in_job(double own) {
  __shared__ double of_warp[WARPS];
  own = largest_in_warp(own);
  if (lane_index() == 0) of_warp[threadIdx.x / 32] = own;
  __syncthreads();
  return largest_in_warp(of_warp[lane_index() % WARPS]);
}

/* A thread's share of what COVEY_SURVEY_MATRICES left for a matrix. */
DEVICE double own_surveyed(const covey_quantize_work &work, int64_t group) {
  const double *parts = in_global_memory(work.of_matrices) + group * work.matrix_parts;
  double largest = 0;
#pragma unroll 4
  for (uint32_t at = threadIdx.x; at < work.matrix_parts; at += COVEY_QUANTIZE_THREADS)
    largest = covey_larger(largest, parts[at]);
  return largest;
}

/* The first of the matrix's jobs also writes its global scale. */
DEVICE covey_scale_rule rule_with_global_scale(const covey_quantize_work &work, int64_t group,
                                               uint32_t part, double largest) {
  const covey_scale_rule rule = covey_rule_for_matrix(work.rule, largest);
  char *at = const_cast<char *>(covey_scale_address(&work.to.global_scales, group, 0, 0));
  if (part == 0 && threadIdx.x == 0) *reinterpret_cast<f32 *>(in_global_memory(at)) = rule.global;
  return rule;
}

DEVICE void store_block_scale(const covey_quantize_work &work, int64_t group, int32_t row,
                              int32_t col, uint32_t code) {
  char *at = const_cast<char *>(covey_scale_address(&work.to.scales, group, row, col));
  covey_store_scale(work.to.scales.type, in_global_memory(at), code);
}
