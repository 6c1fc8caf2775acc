/* Where the rows and columns of moe's first product lie, for Hopper's kernels for quantised stacks.
 */
#pragma once

#include "kernels/gemm/wide_notices.cuh"
#include "kernels/moe/common.cuh"

static_assert(covey_quantized_capacity(sizeof(covey_gated_quantized_launch::product), 2) == 1);

struct GatedPlaces {
  const covey_gated_quantized_launch &gated;

  static DEVICE int product_of(const Notice & /* notice */) { return 0; }

  DEVICE int32_t row_of_a(int32_t row) const {
    return static_cast<int32_t>(gated.order[row] / gated.top_k);
  }

  DEVICE bool is_interleaved() const { return gated.gate.gating == COVEY_GATE_INTERLEAVED; }

  /* Unless they interleave, the first box has the gates and the second the ups. */
  DEVICE int32_t first_col_of_box(uint32_t tile_col, uint32_t box, uint32_t box_cols) const {
    return static_cast<int32_t>(is_interleaved() ? tile_col + box * box_cols
                                                 : tile_col / 2 + box * gated.width);
  }
};
