/* The steps that leave their rows in e4m3, as moe/quantized_row.h lays them out. */

#include "kernels/common/image.cuh"
#include "kernels/common/launch_order.cuh"
#include "kernels/moe/steps.cuh"
#include "moe/quantized_row.h"

/* A thread has this many neighbours, whether or not it can load them at once. */
constexpr int RUN = ALIGNED_RUN<COVEY_ELEMENT>, LANES_IN_BLOCK = COVEY_ROW_BLOCK / RUN;
static_assert(RUN == 8 && 32 % LANES_IN_BLOCK == 0, "a warp has whole blocks");

struct QuantizedRun {
  uint2 codes;
  f32 scale;

  /* All of a warp must come, with zeros past the row's end. */
  template <class Element>
  DEVICE explicit QuantizedRun(const Run<Element, RUN> &run) {
    uint32_t largest = 0;
#pragma unroll
    for (int at = 0; at < RUN; ++at) largest = max(largest, covey_magnitude_bits(run[at]));
#pragma unroll
    for (int distance = 1; distance < LANES_IN_BLOCK; distance *= 2)
      largest = max(largest, __shfl_xor_sync(ALL_LANES, largest, distance));
    const covey_divisor by = covey_row_block_scale(largest);
    scale = by.scale;
    codes.x = covey_row_pair(run[0], run[1], by) | covey_row_pair(run[2], run[3], by) << 16;
    codes.y = covey_row_pair(run[4], run[5], by) | covey_row_pair(run[6], run[7], by) << 16;
  }

  /* A row's last run may be partial, and the rest of it then lies before the scales. */
  DEVICE void store(const covey_step &step, int64_t row, int col) const {
    if (col >= step.cols) return;
    *reinterpret_cast<uint2 *>(in_global_memory(covey_row_codes(step.to, row)) + col) = codes;
    if (col % COVEY_ROW_BLOCK == 0)
      in_global_memory(covey_row_scales(step.to, row, step.cols))[col / COVEY_ROW_BLOCK] = scale;
  }
};

/* By token, so that each is read and quantised once. */
template <class Element>
DEVICE void gather(const covey_step_launch &launch) {
  const covey_step &step = launch.step;
  const Spot spot = spot_of<RUN>(launch, warp_number());
  if (spot.row >= step.route.choices.tokens) return;
  Run<Element, RUN> run = {};
  if (launch.is_aligned) {
    if (spot.col < step.cols) run = Run<Element, RUN>::load(step.from, spot.row, spot.col);
  } else {
#pragma unroll
    for (int at = 0; at < RUN; ++at) {
      if (spot.col + at < step.cols)
        run.elements[at] = Run<Element, 1>::load(step.from, spot.row, spot.col + at).elements[0];
    }
  }
  const QuantizedRun quantized(run);
  const int live = covey_live_rows(&step.route), top_k = static_cast<int>(step.route.choices.top_k);
  const int32_t *rows = step.route.rows + spot.row * top_k;
  for (int nth = 0; nth < top_k; ++nth)
    if (rows[nth] < live) quantized.store(step, rows[nth], spot.col);
}

template <class Element>
DEVICE void activate(const covey_step_launch &launch) {
  const covey_step &step = launch.step;
  const Spot spot = spot_of<RUN>(launch, warp_number());
  if (spot.row >= covey_live_rows(&step.route)) return;
  /* Every activation makes 0 of a gate of 0. */
  GateAndUp<Element, RUN> both = {};
  if (launch.is_aligned) {
    if (spot.col < step.cols) both = GateAndUp<Element, RUN>::load(step, spot.row, spot.col);
  } else {
#pragma unroll
    for (int at = 0; at < RUN; ++at) {
      if (spot.col + at >= step.cols) break;
      const auto one = GateAndUp<Element, 1>::load(step, spot.row, spot.col + at);
      both.gate[at] = one.gate[0], both.up[at] = one.up[0];
    }
  }
  QuantizedRun(both.activated(step.gate)).store(step, spot.row, spot.col);
}

/* NOLINTBEGIN(bugprone-macro-parentheses): `function` names a template */
#define DEFINE_KERNEL(family, variant, threads, shared, bytes, function, least_blocks)             \
  extern "C" __global__ void __launch_bounds__(threads, least_blocks)                              \
      COVEY_SYMBOL(family, variant)(const __grid_constant__ covey_step_launch launch) {            \
    begin_launch(false);                                                                           \
    function<COVEY_ELEMENT>(launch);                                                               \
  }
/* NOLINTEND(bugprone-macro-parentheses) */

COVEY_KERNELS(DEFINE_KERNEL)
