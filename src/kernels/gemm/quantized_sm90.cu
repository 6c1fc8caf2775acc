/* Hopper's kernel for a quantised B, as a plain product. */
#include "kernels/common/image.cuh"
#include "kernels/gemm/quantized_sm90.cuh"

namespace {

struct PlainEnds : PlainPlaces, DecodedTiles {
  DEVICE LineDeal deal(uint32_t /* box_cols */) const { return {16, 8, 8}; }

  /* The sums have alpha, and a bias that is the same in all rows. */
  template <class Element>
  DEVICE void write(const covey_quantized_launch &launch, const covey_quantized_product &p,
                    const Notice &notice, uint32_t slot, const WarpSums<Element> &sums) const {
    const uint32_t lane = lane_index(), first_col = notice.col + 16 * slot;
    const uint32_t end_col = notice.is_rehearsal ? 0 : p.n;
    if (__builtin_expect(!p.has_whole_runs, false)) {
      const bool adds_bias = p.bias.row_stride != 0 && notice.k > 0;
      sums.one_by_one([&](uint32_t row, uint32_t col, f32 value) {
        if (first_col + col < end_col)
          write_product(launch, p, notice.group, notice.first_row + row, first_col + col, value,
                        adds_bias);
      });
      return;
    }
    const uint32_t col = first_col + lane % 2 * 8,
                   from = sums.staging + sums.place_of(lane / 2, lane % 2);
    const char *to = notice.d + 2 * col;
    sums.rounded([&](uint32_t first, uint32_t count) {
#pragma unroll
      for (uint32_t row = 0; row < sums.STAGED_ROWS; row += 16) {
        if (row > 0 && row >= count) break;
        const auto run = load_shared<uint4>(from + sums.ROW_BYTES * row);
        const char *own = stepped(to, 2 * static_cast<int32_t>(p.d.row_stride),
                                  static_cast<int>(first + row + lane / 2));
        if (row + lane / 2 < count && col < end_col)
          *reinterpret_cast<uint4 *>(in_global_memory(const_cast<char *>(own))) = run;
      }
    });
  }
};

} // namespace

#define DEFINE_KERNEL(family, variant, threads, shared, bytes, ...)                                \
  extern "C" __global__ void __launch_bounds__(threads, 1)                                         \
      COVEY_SYMBOL(family, variant)(const __grid_constant__ QuantizedParameter<bytes> parameter) { \
    run_quantized_sm90<COVEY_ELEMENT>(parameter.launch(), PlainEnds());                            \
  }

COVEY_KERNELS(DEFINE_KERNEL)
