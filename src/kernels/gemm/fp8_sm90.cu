/* Hopper's kernel for two FP8 operands, as a plain product. */
#include "kernels/common/image.cuh"
#include "kernels/gemm/fp8_sm90.cuh"

namespace {

struct Fp8Ends : PlainPlaces, Fp8Tiles {
  static constexpr bool NEEDS_BOTH_BOXES = false;

  /* The sums have alpha, and a bias that is the same in all rows. */
  template <class Element>
  DEVICE void write(const covey_quantized_launch &launch, const covey_quantized_product &p,
                    const Notice &notice, uint32_t warp, const WarpSums &sums) const {
    const uint32_t lane = lane_index(), first_col = notice.col + warp / 4 * BOX_COLS;
    const uint32_t rows = warp_uniform(notice.rows);
    if (__builtin_expect(!p.has_whole_runs, false)) {
      const bool adds_bias = p.bias.row_stride != 0 && notice.k > 0;
      sums.one_by_one(warp, rows, [&](uint32_t row, uint32_t col, f32 value) {
        if (first_col + col < p.n)
          write_product(launch, p, notice.group, notice.first_row + row, first_col + col, value,
                        adds_bias);
      });
      return;
    }
    const uint32_t col = first_col + lane % 16 * 8, end_row = col < p.n ? rows : 0;
    const char *to = notice.d + 2 * col;
#pragma unroll 1
    for (uint32_t round = 0; round < WarpSums::ROUNDS && WarpSums::first_row_of(round, warp) < rows;
         ++round) {
      sums.stage<Element>(round, warp);
      __syncwarp();
      uint4 runs[4];
#pragma unroll
      for (int at = 0; at < 4; ++at)
        runs[at] = load_shared<uint4>(WarpSums::place_of(warp, 2 * at + lane / 16, lane % 16));
      __syncwarp();
#pragma unroll
      for (int at = 0; at < 4; ++at) {
        const uint32_t row = WarpSums::first_row_of(round, warp) + 2 * at + lane / 16;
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
