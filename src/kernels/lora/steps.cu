/* The two steps of its own that LoRA takes where it is composed of ragged products. */

#include "kernels/lora/common.cuh"

/* A warp has a piece of a token's row. */
template <class Element, int RUN>
DEVICE void scatter_piece(const covey_lora_launch &launch) {
  using Part = Run<Element, RUN>;
  const covey_lora_problem &p = launch.work.problem;
  const int64_t piece = int64_t{blockIdx.x} * (COVEY_LORA_STEP_THREADS / 32) + warp_index();
  const int64_t token = piece / launch.cuts.expand_parts.count;
  if (token >= p.tokens) return;
  const int first =
      static_cast<int>(piece % launch.cuts.expand_parts.count) * launch.cuts.expand_parts.length;
  const int end = min(first + launch.cuts.expand_parts.length, static_cast<int>(p.n));
  if (!covey_is_adapter(&p, covey_adapter_of(&p, token))) {
    pass_over<Element, RUN>(launch, token, {first, end, lane_index(), 32});
    return;
  }
  const int row = launch.work.route.rows[token];
  for (int col = first + lane_index() * RUN; col < end; col += 32 * RUN) {
    const Part added = Part::load(covey_input_of(launch.work.rows), row, col);
    const Part base = p.base.data ? Part::load(p.base, token, col) : Part{};
    Accumulator<Element> sums[RUN];
#pragma unroll
    for (int at = 0; at < RUN; ++at) sums[at] = base[at] + added[at];
    Part::rounded(sums).store(p.out, token, col);
  }
}

template <class Element>
DEVICE void scatter(const covey_lora_launch &launch) {
  begin_launch(false);
  if (launch.cuts.aligned_out) {
    scatter_piece<Element, ALIGNED_RUN<Element>>(launch);
  } else {
    scatter_piece<Element, 1>(launch);
  }
}

/* Reports a bad index and spoils the routing's offsets, so that every gradient is NaN. */
template <class Element>
DEVICE void check(const covey_lora_launch &launch) {
  const covey_lora_problem &p = launch.work.problem;
  begin_launch(false);
  int64_t bad_token = -1;
  for (int64_t token = blockIdx.x * COVEY_LORA_STEP_THREADS + threadIdx.x; token < p.tokens;
       token += int64_t{gridDim.x} * COVEY_LORA_STEP_THREADS)
    if (bad_token < 0 && covey_is_bad_adapter(&p, covey_adapter_of(&p, token))) bad_token = token;
  report_first_lane(launch.error_flag,
                    bad_token < 0 ? 0 : covey_fault_report(bad_token, COVEY_FAULT_ADAPTER));
  if (!__syncthreads_or(bad_token >= 0)) return;
  for (int64_t adapter = threadIdx.x; adapter < p.adapters; adapter += COVEY_LORA_STEP_THREADS)
    launch.work.route.offsets[adapter] = COVEY_SPOILED_OFFSET;
}

COVEY_KERNELS(DEFINE_LORA_KERNEL)
