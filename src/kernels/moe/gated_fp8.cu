/* Hopper's kernel for two FP8 operands as moe's first product. A tile has the gates and ups of one
 * block of activations, so its epilogue can quantise those in turn. */
#include "kernels/common/image.cuh"
#include "kernels/gemm/fp8_sm90.cuh"
#include "kernels/moe/gated_places.cuh"
#include "moe/quantized_row.h"

namespace {

struct GatedEnds : GatedPlaces, Fp8Tiles {
  static constexpr int PASSES = 2 * COVEY_ROW_BLOCK / PASS_COLS;
  /* A pass gives a lane so many outputs in each of its two rows: four of each piece of 16. */
  static constexpr int OUTPUTS = PASS_COLS / 8, PIECES = OUTPUTS / 4;
  using Activated = AlignedArray<uint32_t, OUTPUTS / 2>; /* In pairs. */

  /* The pass's number is no constant, so these lie in local memory. No registers are left. */
  struct Kept {
    Activated of[PASSES][2];
  };

  template <class Element>
  DEVICE void write(const covey_quantized_launch & /* launch */, const covey_quantized_product &p,
                    const Notice &notice, WarpPart part, const WarpSums &sums, Kept &kept) const {
    uint32_t projected[2][OUTPUTS];
    pair_gates_and_ups<Element>(sums, projected);
    /* Each loop's code is fetched once for both rows. */
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
      kept.of[part.pass][half] = activate<Element>(projected[0]);
      memcpy(projected[0], projected[1], sizeof projected[0]);
    }
    if (part.pass < PASSES - 1) return;
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
      write_eight_rows<Element>(p.d, notice.first_row + WARP_ROWS * part.warp + 8 * half,
                                part.rows - 8 * half, notice.col / 2,
                                {kept.of[0][half], kept.of[1][half]}, WarpStaging(part.warp));
    }
  }

private:
  /* The projection and the activation are rounded, as they are where they go through memory. */
  template <class Element>
  DEVICE void pair_gates_and_ups(const WarpSums &sums, uint32_t (&projected)[2][OUTPUTS]) const {
    const auto fill = [&](auto pair_at) {
#pragma unroll
      for (int at = 0; at < 2 * OUTPUTS; ++at)
        projected[at / OUTPUTS][at % OUTPUTS] = pair_at(at % OUTPUTS, at / OUTPUTS);
    };
    if (is_interleaved()) {
      fill([&](int at, int half) {
        return round_pair<Element>(sums.two_of(at, half)[0], sums.two_of(at, half)[1]);
      });
    } else {
      fill([&](int at, int half) {
        return round_pair<Element>(sums.two_of(at / 2, half)[at % 2],
                                   sums.two_of(BAND / 8 + at / 2, half)[at % 2]);
      });
    }
  }

  template <class Element>
  DEVICE Activated activate(const uint32_t (&projected)[OUTPUTS]) const {
    Activated pairs;
    with_gate(gated.gate, [&](covey_activation activation, covey_gate_clamp clamp) {
      const auto activated = [&](int at) {
        f32 both[2];
        widen_pair<Element>(projected[at], both);
        return activate_gated(activation, clamp, both[0], both[1]);
      };
#pragma unroll
      for (int at = 0; at < OUTPUTS; at += 2)
        pairs.values[at / 2] = round_pair<Element>(activated(at), activated(at + 1));
    });
    return pairs;
  }

  /* Of which `rows` exist. The warp has one block of each. */
  template <class Element>
  DEVICE void write_eight_rows(covey_output to, int64_t first_row, int rows, uint32_t col,
                               const Activated (&own)[PASSES], WarpStaging staging) const {
    const uint32_t pieces = (gated.width - col) / 16;
    const auto pair_at = [&](int at) { return own[at / (OUTPUTS / 2)].values[at % (OUTPUTS / 2)]; };
    auto both = with_bits_of<Pair<Element>>(0U);
#pragma unroll
    for (int at = 0; at < 2 * PASSES * PIECES; ++at) {
      if (at / 2 < pieces)
        both = __hmax2_nan(both, __habs2(with_bits_of<Pair<Element>>(pair_at(at))));
    }
    uint32_t largest = covey_magnitude_bits(f32(__hmax_nan(both.x, both.y)));
#pragma unroll
    for (int apart = 1; apart < 4; apart *= 2)
      largest = max(largest, __shfl_xor_sync(ALL_LANES, largest, apart));
    const covey_divisor scale = covey_row_block_scale(largest);
    if (const int lane = lane_index(); lane % 4 == 0 && lane / 4 < rows)
      in_global_memory(covey_row_scales(to, first_row + lane / 4,
                                        gated.width))[col / COVEY_ROW_BLOCK] = scale.scale;

    staging.turn_round(
        [&](int piece) {
          f32 values[4];
          widen_pair<Element>(pair_at(2 * piece), values);
          widen_pair<Element>(pair_at(2 * piece + 1), values + 2);
          return covey_row_pair(values[0], values[1], scale) |
                 covey_row_pair(values[2], values[3], scale) << 16;
        },
        [&](int row, uint32_t piece, uint4 quarters) {
          uint8_t *codes = in_global_memory(covey_row_codes(to, first_row + row) + col);
          if (row < rows && piece < pieces)
            reinterpret_cast<uint4 *>(codes)[piece] = in_order(quarters);
        });
  }

  /* Four lanes took turns at a piece's columns: at each, or at each two. */
  DEVICE uint4 in_order(uint4 q) const {
    const uint32_t low = is_interleaved() ? 0x5140 : 0x5410,
                   high = is_interleaved() ? 0x7362 : 0x7632;
    const uint4 r = {__byte_perm(q.x, q.y, low), __byte_perm(q.z, q.w, low),
                     __byte_perm(q.x, q.y, high), __byte_perm(q.z, q.w, high)};
    if (!is_interleaved()) return r;
    return {__byte_perm(r.x, r.y, 0x5410), __byte_perm(r.x, r.y, 0x7632),
            __byte_perm(r.z, r.w, 0x5410), __byte_perm(r.z, r.w, 0x7632)};
  }
};

} // namespace

#define DEFINE_KERNEL(family, variant, threads, ...)                                               \
  extern "C" __global__ void __launch_bounds__(threads, 1)                                         \
      COVEY_SYMBOL(family, variant)(const __grid_constant__ covey_gated_quantized_launch gated) {  \
    run_fp8_sm90<COVEY_ELEMENT>(*reinterpret_cast<const covey_quantized_launch *>(gated.product),  \
                                GatedEnds{{gated}, {}});                                           \
  }

COVEY_KERNELS(DEFINE_KERNEL)
