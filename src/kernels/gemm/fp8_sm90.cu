/* Hopper's kernel for two FP8 operands, as a plain product. */
#include "kernels/common/image.cuh"
#include "kernels/gemm/fp8_sm90.cuh"

namespace {

struct Fp8Ends : PlainPlaces {
  static constexpr bool DECODES = false, NEEDS_BOTH_BOXES = false;

  /* The sums have alpha, and a bias that is the same in all rows. */
  template <class Element>
  DEVICE void write(const covey_quantized_launch &launch, const covey_quantized_product &p,
                    const Notice &notice, uint32_t warp, const StagedSums<Element> &staged) const {
    const uint32_t lane = lane_index(), first_col = notice.col + WARP_COLS * warp;
    if (__builtin_expect(!p.has_whole_runs, false)) {
      const bool adds_bias = p.bias.row_stride != 0 && notice.k > 0;
      staged.one_by_one([&](uint32_t row, f32 value) {
        if (first_col + lane < p.n)
          write_product(launch, p, notice.group, notice.first_row + row, first_col + lane, value,
                        adds_bias);
      });
      return;
    }
    const uint32_t col = first_col + lane % 4 * 8,
                   from = staged.staging + staged.place_of(lane / 4, lane % 4);
    const uint32_t end_row = col < p.n ? staged.rows : 0;
    const char *to = notice.d + 2 * col;
#pragma unroll 1
    for (uint32_t first = 0; first < staged.rows; first += StagedSums<Element>::ROWS) {
      staged.stage(first);
      __syncwarp();
      uint4 runs[StagedSums<Element>::ROWS / 8];
#pragma unroll
      for (int at = 0; at < StagedSums<Element>::ROWS / 8; ++at)
        runs[at] = load_shared<uint4>(from + 8 * StagedSums<Element>::ROW_BYTES * at);
      __syncwarp();
#pragma unroll
      for (int at = 0; at < StagedSums<Element>::ROWS / 8; ++at) {
        const uint32_t row = first + 8 * at + lane / 4;
        const char *own =
            stepped(to, 2 * static_cast<int32_t>(p.d.row_stride), static_cast<int>(row));
        if (row < end_row)
          store_streaming(reinterpret_cast<uint4 *>(const_cast<char *>(own)), runs[at]);
      }
    }
  }
};

} // namespace

#define DEFINE_KERNEL(family, variant, threads, shared, bytes, ...)                                \
  extern "C" __global__ void __launch_bounds__(threads, 1)                                         \
      COVEY_SYMBOL(family, variant)(const __grid_constant__ QuantizedParameter<bytes> parameter) { \
    run_fp8_sm90<COVEY_ELEMENT>(parameter.launch(), Fp8Ends());                                    \
  }

COVEY_KERNELS(DEFINE_KERNEL)
