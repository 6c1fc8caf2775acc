/* Hopper's kernel for a quantised B as moe's first product: it gathers the tokens as it loads them,
 * and has the gated activation in its epilogue. A warp has the gates and ups of eight outputs. */
#include "kernels/common/image.cuh"
#include "kernels/gemm/quantized_sm90.cuh"
#include "kernels/moe/gated_places.cuh"

namespace {

struct GatedEnds : GatedPlaces, DecodedTiles {
  DEVICE LineDeal deal(uint32_t box_cols) const {
    return is_interleaved() ? LineDeal{16, 8, 8} : LineDeal{8, box_cols, gated.width};
  }

  /* A lane writes two outputs of a row. D is scratch, whose rows are padded to whole bands. */
  template <class Element>
  DEVICE void write(const covey_quantized_launch & /* launch */, const covey_quantized_product &p,
                    const Notice &notice, uint32_t slot, const WarpSums<Element> &sums) const {
    const uint32_t lane = lane_index(), two = lane % 4;
    const bool is_mixed = is_interleaved(), writes = !notice.is_rehearsal;
    /* Its two words hold a gate and an up each, or else two gates and two ups. */
    const uint32_t from = sums.staging + (is_mixed ? sums.place_of(lane / 4, two / 2) + two % 2 * 8
                                                   : sums.place_of(lane / 4, 0) + two * 4);
    const uint32_t second = from ^ (is_mixed ? 4 : 16);
    const uint32_t picks[2] = {is_mixed ? 0x3210U : 0x5410U, is_mixed ? 0x7654U : 0x7632U};
    const char *to = notice.d + notice.col + 16 * slot + 4 * two;
    sums.rounded([&](uint32_t first, uint32_t count) {
      with_gate(gated.gate, [&](covey_activation activation, covey_gate_clamp clamp) {
#pragma unroll 1
        for (uint32_t row = 0; row < count; row += 8) {
          const auto low = load_shared<uint32_t>(from + sums.ROW_BYTES * row);
          const auto high = load_shared<uint32_t>(second + sums.ROW_BYTES * row);
          f32 values[2];
#pragma unroll
          for (int at = 0; at < 2; ++at) {
            f32 both[2];
            widen_pair<Element>(__byte_perm(low, high, picks[at]), both);
            values[at] = activate_gated(activation, clamp, both[0], both[1]);
          }
          const uint32_t pair = round_pair<Element>(values[0], values[1]);
          const char *own = stepped(to, 2 * static_cast<int32_t>(p.d.row_stride),
                                    static_cast<int>(first + row + lane / 4));
          if (writes && row + lane / 4 < count)
            *reinterpret_cast<uint32_t *>(in_global_memory(const_cast<char *>(own))) = pair;
        }
      });
    });
  }
};

} // namespace

#define DEFINE_KERNEL(family, variant, threads, ...)                                               \
  extern "C" __global__ void __launch_bounds__(threads, 1)                                         \
      COVEY_SYMBOL(family, variant)(const __grid_constant__ covey_gated_quantized_launch gated) {  \
    run_quantized_sm90<COVEY_ELEMENT>(                                                             \
        *reinterpret_cast<const covey_quantized_launch *>(gated.product), GatedEnds{{gated}, {}}); \
  }

COVEY_KERNELS(DEFINE_KERNEL)
