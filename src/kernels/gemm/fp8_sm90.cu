/* Hopper's kernel for two FP8 operands, as a plain product. */
#include "kernels/common/image.cuh"
#include "kernels/gemm/fp8_sm90.cuh"

namespace {

struct Fp8Ends : PlainPlaces, Fp8Tiles {
  static constexpr uint32_t PASSES = 1;
  struct Kept {}; /* By a lane, from one pass to the next. */

  /* The sums have alpha, and a bias that is the same in all rows. */
  template <class Element>
  DEVICE void write(const covey_quantized_launch &launch, const covey_quantized_product &p,
                    const Notice &notice, WarpPart part, const WarpSums &sums,
                    Kept & /* kept */) const {
    if (__builtin_expect(!p.has_whole_runs, false))
      return write_one_by_one(launch, p, notice, part, sums);
    const uint32_t first_col = notice.col, cols = p.n - first_col;
    const auto pitch = 2 * static_cast<int32_t>(p.d.row_stride);
    const char *to =
        stepped(notice.d + 2 * first_col, pitch, static_cast<int>(WARP_ROWS * part.warp));
#pragma unroll
    for (int turn = 0; turn < 2 * BOXES; ++turn) {
      const int half = turn / BOXES, col = turn % BOXES * BAND;
      WarpStaging(part.warp).turn_round(
          [&](int eight) {
            const f32 *two = sums.two_of(col / 8 + eight, half);
            return round_pair<Element>(two[0], two[1]);
          },
          [&](int row, uint32_t eight, uint4 run) {
            const char *own = stepped(to + 16 * eight, pitch, 8 * half + row) + 2 * col;
            if (8 * half + row < part.rows && col + 8 * eight < cols)
              store_streaming(reinterpret_cast<uint4 *>(const_cast<char *>(own)), run);
          });
    }
  }

private:
  /* In turns of eight rows by 32 columns, of which a lane gets one column. */
  static DEVICE void write_one_by_one(const covey_quantized_launch &launch,
                                      const covey_quantized_product &p, const Notice &notice,
                                      WarpPart part, const WarpSums &sums) {
    constexpr int ACROSS = PASS_COLS / 32;
    const WarpStaging staging(part.warp);
    const uint32_t lane = lane_index();
    const bool adds_bias = p.bias.row_stride != 0 && notice.k > 0;
#pragma unroll 1
    for (int turn = 0; turn < 2 * ACROSS; ++turn) {
#pragma unroll
      for (int at = 0; at < 2 * WarpSums::EIGHTS; ++at) {
        if (at / 4 != turn) continue; /* Registers take only fixed indices. */
        const f32 *two = sums.two_of(at % WarpSums::EIGHTS, at / WarpSums::EIGHTS);
        store_shared(staging.place_of(lane / 4, at % 4 * 2 + lane / 2 % 2) + lane % 2 * 8,
                     float2{two[0], two[1]});
      }
      __syncwarp();
      const uint32_t col = notice.col + turn % ACROSS * 32 + lane;
      const int first = turn / ACROSS * 8;
#pragma unroll 1
      for (int row = 0; row < min(part.rows - first, 8) && col < p.n; ++row) {
        write_product(launch, p, notice.group,
                      notice.first_row + WARP_ROWS * part.warp + first + row, col,
                      load_shared<f32>(staging.place_of(row, lane / 4) + lane % 4 * 4), adds_bias);
      }
      __syncwarp();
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
