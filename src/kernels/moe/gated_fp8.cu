/* Hopper's kernel for two FP8 operands as moe's first product. It gathers the quantised tokens as
 * it loads them. A tile has the gates and ups of one block of activations, so its epilogue can
 * quantise those in turn. */
#include "kernels/common/image.cuh"
#include "kernels/gemm/fp8_sm90.cuh"
#include "kernels/moe/gated_places.cuh"
#include "moe/quantized_row.h"

namespace {

static_assert(COVEY_ROW_BLOCK == BOX_COLS);

struct GatedEnds : GatedPlaces {
  static constexpr bool DECODES = false, NEEDS_BOTH_BOXES = true;
  /* Of all warps' staged rows each warp takes four, and a lane so many outputs of one. */
  static constexpr int OUTPUTS = COVEY_ROW_BLOCK / 8;

  template <class Element>
  DEVICE void write(const covey_quantized_launch & /* launch */, const covey_quantized_product &p,
                    const Notice &notice, uint32_t warp, const StagedSums<Element> &staged) const {
    static_assert(StagedSums<Element>::ROWS == 4 * CONSUMER_WARPS);
    const uint32_t own_row = 4 * warp + lane_index() % 4, part = lane_index() / 4;
    const uint32_t col = notice.col / 2 + OUTPUTS * part;
#pragma unroll 1
    for (uint32_t first = 0; first < staged.rows; first += StagedSums<Element>::ROWS) {
      staged.stage(first);
      sync_threads<32 * CONSUMER_WARPS>(1);
      uint32_t pairs[OUTPUTS];
      read_gates_and_ups<Element>(own_row, part, pairs);
      sync_threads<32 * CONSUMER_WARPS>(1);
      if (first + 4 * warp >= staged.rows) continue;

      f32 values[OUTPUTS];
      activate<Element>(pairs, values);
      const covey_divisor scale = covey_row_block_scale(largest_of_row(values, col < gated.width));
      if (first + own_row >= staged.rows || col >= gated.width) continue;
      AlignedArray<uint32_t, OUTPUTS / 4> codes;
#pragma unroll
      for (int at = 0; at < OUTPUTS; at += 4) {
        codes.values[at / 4] = covey_row_pair(values[at], values[at + 1], scale) |
                               covey_row_pair(values[at + 2], values[at + 3], scale) << 16;
      }
      const int64_t row = notice.first_row + first + own_row;
      *reinterpret_cast<decltype(codes) *>(in_global_memory(covey_row_codes(p.d, row) + col)) =
          codes;
      if (part == 0)
        in_global_memory(covey_row_scales(p.d, row, gated.width))[col / COVEY_ROW_BLOCK] =
            scale.scale;
    }
  }

private:
  /* Each pair is an output's gate and its up. */
  template <class Element>
  DEVICE void read_gates_and_ups(uint32_t row, uint32_t part, uint32_t (&pairs)[OUTPUTS]) const {
    const auto read = [&](uint32_t warp, uint32_t eight) {
      return load_shared<AlignedArray<uint32_t, 4>>(shared_address(block_memory().staging[warp]) +
                                                    StagedSums<Element>::place_of(row, eight));
    };
    if (is_interleaved()) {
#pragma unroll
      for (int at = 0; at < OUTPUTS; ++at) pairs[at] = read(part, at / 4).values[at % 4];
      return;
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto gates = read(part / 2, part % 2 * 2 + half),
                 ups = read(4 + part / 2, part % 2 * 2 + half);
#pragma unroll
      for (int at = 0; at < 8; ++at)
        pairs[8 * half + at] =
            __byte_perm(gates.values[at / 2], ups.values[at / 2], at % 2 ? 0x7632 : 0x5410);
    }
  }

  /* The values are rounded, as they are where they go through memory. */
  template <class Element>
  DEVICE void activate(const uint32_t (&pairs)[OUTPUTS], f32 (&values)[OUTPUTS]) const {
    with_gate(gated.gate, [&](covey_activation activation, covey_gate_clamp clamp) {
#pragma unroll
      for (int at = 0; at < OUTPUTS; ++at) {
        f32 both[2];
        widen_pair<Element>(pairs[at], both);
        values[at] = activate_gated(activation, clamp, both[0], both[1]);
      }
    });
#pragma unroll
    for (int at = 0; at < OUTPUTS; at += 2)
      widen_pair<Element>(round_pair<Element>(values[at], values[at + 1]), values + at);
  }

  static DEVICE uint32_t largest_of_row(const f32 (&values)[OUTPUTS], bool exist) {
    uint32_t largest = 0;
#pragma unroll
    for (const f32 value : values) largest = max(largest, covey_magnitude_bits(value));
    if (!exist) largest = 0;
#pragma unroll
    for (int apart = 4; apart < 32; apart *= 2)
      largest = max(largest, __shfl_xor_sync(ALL_LANES, largest, apart));
    return largest;
  }
};

} // namespace

#define DEFINE_KERNEL(family, variant, threads, ...)                                               \
  extern "C" __global__ void __launch_bounds__(threads, 1)                                         \
      COVEY_SYMBOL(family, variant)(const __grid_constant__ covey_gated_quantized_launch gated) {  \
    run_fp8_sm90<COVEY_ELEMENT>(*reinterpret_cast<const covey_quantized_launch *>(gated.product),  \
                                GatedEnds{{gated}});                                               \
  }

COVEY_KERNELS(DEFINE_KERNEL)
