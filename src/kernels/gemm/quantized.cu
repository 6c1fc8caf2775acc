/* Products by a quantised B, on Ampere and later.
 *
 * The weights are on the tensor cores' M side and the rows of A on N, in eights, so that a few rows
 * waste little. Both go from global memory straight to registers. The order of a sum's terms is
 * free as long as both operands agree on it, so a lane takes 16 neighbours along K, and not the
 * scattered pairs that the instruction's layout suggests. */
#include "kernels/common/image.cuh"
#include "kernels/common/second_level.cuh"
#include "kernels/gemm/quantized_tiles.cuh"

namespace {

static_assert(COVEY_QUANTIZED_STEP == 4 * PATCH_ROWS, "four lanes share a step");

/* Steps whose sums stay in one level: 4,096 terms, as in the generic kernel. */
constexpr int STEPS_IN_SPAN = 64;

/* A lane's 16 elements of one row of A, in pairs. */
using RowPart = AlignedArray<uint32_t, PATCH_ROWS / 2>;

/* Elements from `count` on are 0. */
DEVICE RowPart gather_row_part(const uint16_t *from, int64_t stride, int count) {
  RowPart part;
#pragma unroll
  for (int i = 0; i < PATCH_ROWS; i += 2) {
    const uint32_t even = i < count ? from[i * stride] : 0;
    const uint32_t odd = i + 1 < count ? from[(i + 1) * stride] : 0;
    part.values[i / 2] = even | odd << 16;
  }
  return part;
}

template <class Element, int OWN_ROWS>
struct WarpTile : WarpPlace {
  static constexpr int ROWS = OWN_ROWS;
  using Sums = WarpSums<ROWS>;
  /* Eights of A's rows whose loads overlap. Each takes eight registers. */
  static constexpr int ALIGNED_BATCH = Sums::EIGHTS < 4 ? Sums::EIGHTS : 4;

  /* Over every `apart`-th step of K, from step `first` on. */
  DEVICE void multiply(Stretch k, int first, int apart, Sums &sums) const {
    const PatchReader<Element> b = {p.b, group, col, end_col};
    const auto start = static_cast<int32_t>(k.start), end = static_cast<int32_t>(k.end);
    const auto *a = static_cast<const uint16_t *>(covey_element_of(
        p.a, ElementTraits<Element>::DTYPE, group * launch.strides.a, first_row, 0));
    const bool b_goes_down = b.may_read_down(start), b_goes_across = b.may_read_across();
    const bool a_is_aligned = p.a.col_stride == 1 && p.a.row_stride % 8 == 0 &&
                              reinterpret_cast<uintptr_t>(a + start) % 16 == 0;
    SecondLevel<sizeof sums.accum> totals;
    int steps = 0;
#pragma unroll 1
    for (int32_t at = start + first * COVEY_QUANTIZED_STEP; at < end;
         at += apart * COVEY_QUANTIZED_STEP, ++steps) {
      if (steps > 0 && steps % STEPS_IN_SPAN == 0)
        totals.template take<Sums::COUNT, 16>(sums.accum, Sums::COUNT, steps == STEPS_IN_SPAN);
      const bool is_whole = at + COVEY_QUANTIZED_STEP <= end;
      const int32_t own = at + lane_index() % 4 * PATCH_ROWS;
      Patch patch = {};
      if (b_goes_down && is_whole) {
        b.down(own, patch);
      } else if (b_goes_across && own + PATCH_ROWS <= end) {
        b.across(own, patch);
      } else {
        b.one_by_one(own, end, patch);
      }
      if (a_is_aligned && is_whole) {
        add_step<ALIGNED_BATCH>(patch, sums, [&](int row) {
          return *reinterpret_cast<const RowPart *>(
              in_global_memory(a + row * p.a.row_stride + own));
        });
      } else {
        add_step<1>(patch, sums, [&](int row) {
          return gather_row_part(in_global_memory(a + row * p.a.row_stride + own * p.a.col_stride),
                                 p.a.col_stride, end - own);
        });
      }
    }
    if (steps > STEPS_IN_SPAN) totals.template give_back<Sums::COUNT, 16>(sums.accum, Sums::COUNT);
  }

  static DEVICE void add_eight(f32 *accum, const Patch &patch, const RowPart &part) {
#pragma unroll
    for (int at = 0; at < PATCH_ROWS / 2; at += 2) {
#pragma unroll
      for (int j = 0; j < PATCH_COLS; j += 2) {
        const uint32_t weights[4] = {patch.pairs[j][at], patch.pairs[j + 1][at],
                                     patch.pairs[j][at + 1], patch.pairs[j + 1][at + 1]};
        mma_16x8x16<Element>(accum + 2 * j, weights, part.values[at], part.values[at + 1]);
      }
    }
  }

  /* Rows past the tile's repeat its last. Tensor cores keep them apart, and they are dropped. */
  template <int BATCH, class ReadRow>
  DEVICE void add_step(const Patch &patch, Sums &sums, ReadRow read_row) const {
#pragma unroll
    for (int first = 0; first < Sums::EIGHTS; first += BATCH) {
      if (8 * first >= rows) break;
      RowPart parts[BATCH];
#pragma unroll
      for (int at = 0; at < BATCH; ++at)
        parts[at] = read_row(min(8 * (first + at) + lane_index() / 4, rows - 1));
      __syncwarp(); /* Lanes may have parted at an edge. */
#pragma unroll
      for (int at = 0; at < BATCH; ++at) {
        if (8 * (first + at) < rows)
          add_eight(sums.accum + (first + at) * Sums::IN_EIGHT, patch, parts[at]);
      }
    }
  }
};

} // namespace

#define DEFINE_KERNEL(family, variant, threads, shared, bytes, rows, least_blocks)                 \
  extern "C" __global__ void __launch_bounds__(threads, least_blocks)                              \
      COVEY_SYMBOL(family, variant)(const __grid_constant__ QuantizedParameter<bytes> parameter) { \
    run_quantized<WarpTile<COVEY_ELEMENT, (rows)>>(parameter.launch());                            \
  }

COVEY_KERNELS(DEFINE_KERNEL)
