/* Hopper's kernel for a quantised B as moe's first product: it gathers the tokens as it loads them,
 * and has the gated activation in its epilogue. A band has the gates and ups of 32 outputs. */
#include "kernels/common/image.cuh"
#include "kernels/gemm/quantized_sm90.cuh"
#include "kernels/moe/common.cuh"

namespace {

static_assert(covey_quantized_capacity(sizeof(covey_gated_quantized_launch::product), true) == 1);

/* Writes four neighbouring outputs. D is scratch, whose rows are padded to whole bands. */
template <class Element>
struct GateWriter {
  const covey_gate &gate;
  Element *first;
  int64_t pitch;

  DEVICE void write(int row, const f32 *gates, const f32 *ups) const {
    f32 values[4];
    with_gate(gate, [&](covey_activation activation, covey_gate_clamp clamp) {
#pragma unroll
      for (int at = 0; at < 4; ++at)
        values[at] = activate_sums<Element>(activation, clamp, gates[at], ups[at]);
    });
    *reinterpret_cast<uint2 *>(in_global_memory(first) + row * pitch) = {
        round_pair<Element>(values[0], values[1]), round_pair<Element>(values[2], values[3])};
  }
};

template <class Element>
struct GatedEnds {
  const covey_gated_quantized_launch &gated;

  static DEVICE int product_of(const Notice & /* notice */) { return 0; }

  DEVICE int32_t row_of_a(int32_t row) const { return gated.order[row] / gated.top_k; }

  DEVICE bool is_interleaved() const { return gated.gate.gating == COVEY_GATE_INTERLEAVED; }

  DEVICE int32_t col_of_b(int32_t band_col, int line) const {
    return is_interleaved() ? band_col + line : band_col / 2 + line % 32 + line / 32 * gated.width;
  }

  /* The first run has the gates, and the second the ups. */
  DEVICE int staged_place(int line) const {
    return is_interleaved() ? line / 2 + line % 2 * SECOND_RUN : line % 32 + line / 32 * SECOND_RUN;
  }

  DEVICE GateWriter<Element> writer(const covey_quantized_launch & /* launch */,
                                    const covey_quantized_product &p, const Notice &notice,
                                    int32_t band_col, int thread) const {
    Element *row = static_cast<Element *>(p.d.data) + notice.first_row * p.d.row_stride;
    return {gated.gate, row + band_col / 2 + 4 * thread, p.d.row_stride};
  }
};

} // namespace

#define DEFINE_KERNEL(family, variant, threads, ...)                                               \
  extern "C" __global__ void __launch_bounds__(threads, 1)                                         \
      COVEY_SYMBOL(family, variant)(const __grid_constant__ covey_gated_quantized_launch gated) {  \
    run_quantized_sm90<COVEY_ELEMENT>(                                                             \
        *reinterpret_cast<const covey_quantized_launch *>(gated.product),                          \
        GatedEnds<COVEY_ELEMENT>{gated});                                                          \
  }

COVEY_KERNELS(DEFINE_KERNEL)
