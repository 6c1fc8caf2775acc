/* Hopper's kernel for a quantised B, as a plain product. */
#include "kernels/common/image.cuh"
#include "kernels/gemm/quantized_sm90.cuh"

namespace {

/* Writes a thread's eight neighbouring columns, in each row that it is given. */
template <class Element>
struct RunWriter {
  const covey_quantized_launch &launch;
  const covey_quantized_product &p;
  const Notice &notice;
  int32_t col;
  char *whole_runs; /* The tile's first row, unless the elements must go one by one. */

  DEVICE void write(int row, const f32 *low, const f32 *high) const {
    if (__builtin_expect(whole_runs != nullptr, true)) {
      *reinterpret_cast<uint4 *>(in_global_memory(whole_runs) + 2 * row * p.d.row_stride) = {
          round_pair<Element>(low[0], low[1]), round_pair<Element>(low[2], low[3]),
          round_pair<Element>(high[0], high[1]), round_pair<Element>(high[2], high[3])};
      return;
    }
    /* A bias that is the same in all rows has been added. */
    const bool adds_bias = p.bias.data && p.bias.row_stride != 0 && notice.k > 0;
    f32 left[8] = {low[0], low[1], low[2], low[3], high[0], high[1], high[2], high[3]};
#pragma unroll 1
    for (int32_t at = col; at < min(col + 8, p.n); ++at) {
      write_product(launch, p, notice.group, notice.first_row + row, at, left[0], adds_bias);
#pragma unroll
      for (int next = 1; next < 8; ++next) left[next - 1] = left[next];
    }
  }
};

template <class Element>
struct PlainEnds {
  static DEVICE int product_of(const Notice &notice) { return warp_uniform(notice.product); }

  DEVICE int32_t row_of_a(int32_t row) const { return row; }

  /* The column in a line of a band. Each half of a band's lines has neighbouring columns. */
  DEVICE int32_t col_of_b(int32_t band_col, int line) const { return band_col + line; }

  /* Where a line's sum goes in a staged row. Thread j of eight takes four from 4 j on in each run.
   */
  DEVICE int staged_place(int line) const {
    return line / 8 * 4 + line % 4 + line / 4 % 2 * SECOND_RUN;
  }

  DEVICE RunWriter<Element> writer(const covey_quantized_launch &launch,
                                   const covey_quantized_product &p, const Notice &notice,
                                   int32_t band_col, int thread) const {
    const int32_t col = band_col + 8 * thread;
    char *first = static_cast<char *>(p.d.data) + notice.group * launch.strides.d +
                  2 * (notice.first_row * p.d.row_stride + col);
    const bool is_whole = launch.out_dtype != COVEY_F32 && !p.c.data && p.bias.row_stride == 0 &&
                          p.d.col_stride == 1 && p.d.row_stride % 8 == 0 &&
                          reinterpret_cast<uintptr_t>(first) % 16 == 0 && col + 8 <= p.n;
    return {launch, p, notice, col, is_whole ? first : nullptr};
  }
};

} // namespace

#define DEFINE_KERNEL(family, variant, threads, shared, bytes, ...)                                \
  extern "C" __global__ void __launch_bounds__(threads, 1)                                         \
      COVEY_SYMBOL(family, variant)(const __grid_constant__ QuantizedParameter<bytes> parameter) { \
    run_quantized_sm90<COVEY_ELEMENT>(parameter.launch(), PlainEnds<COVEY_ELEMENT>());             \
  }

COVEY_KERNELS(DEFINE_KERNEL)
