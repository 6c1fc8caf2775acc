/* Products by a quantised B, on Ampere and later.
 *
 * The weights are on the tensor cores' M side and the rows of A on N, in eights, so that a few rows
 * waste little. Both go from global memory straight to registers. The order of a sum's terms is
 * free as long as both operands agree on it, so a lane takes 16 neighbours along K, and not the
 * scattered pairs that the instruction's layout suggests. */
#include "kernels/common/image.cuh"
#include "kernels/common/launch_order.cuh"
#include "kernels/common/second_level.cuh"
#include "kernels/gemm/decode.cuh"
#include "kernels/gemm/quantized_tile_scheduler.cuh"

namespace {

static_assert(COVEY_QUANTIZED_STEP == 4 * PATCH_ROWS && COVEY_QUANTIZED_COLS == 8 * PATCH_COLS,
              "a warp's lanes are 4 along K by 8 along n");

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

/* One warp's sums. For each eight rows of D a lane has two of them, by its patch's columns. */
template <class Element, int ROWS>
struct WarpSums {
  static constexpr int EIGHTS = ROWS / 8, IN_EIGHT = 2 * PATCH_COLS, COUNT = EIGHTS * IN_EIGHT;
  f32 accum[COUNT] = {};

  /* The instruction's rows r and r + 8 are two neighbouring columns of the patch. */
  DEVICE void add(int eight, const Patch &patch, const RowPart &part) {
#pragma unroll
    for (int at = 0; at < PATCH_ROWS / 2; at += 2) {
#pragma unroll
      for (int j = 0; j < PATCH_COLS; j += 2) {
        const uint32_t weights[4] = {patch.pairs[j][at], patch.pairs[j + 1][at],
                                     patch.pairs[j][at + 1], patch.pairs[j + 1][at + 1]};
        mma_16x8x16<Element>(accum + eight * IN_EIGHT + 2 * j, weights, part.values[at],
                             part.values[at + 1]);
      }
    }
  }

  static DEVICE int row_of(int at) { return at / IN_EIGHT * 8 + lane_index() % 4 * 2 + at % 2; }

  static DEVICE int patch_col_of(int at) { return at % IN_EIGHT / 2; }
};

template <class Element, int ROWS>
struct WarpTile {
  using Sums = WarpSums<Element, ROWS>;
  /* Eights of A's rows whose loads overlap. Each takes eight registers. */
  static constexpr int ALIGNED_BATCH = Sums::EIGHTS < 4 ? Sums::EIGHTS : 4;
  const covey_quantized_launch &launch;
  const covey_quantized_product &p;
  int64_t group, first_row;
  int rows;
  int32_t col, end_col; /* The first is the lane's own. */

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
        if (8 * (first + at) < rows) sums.add(first + at, patch, parts[at]);
      }
    }
  }
};

/* A block's sums on their way to D. Going through shared memory lets warps add up a split K, and
 * puts a warp's stores along a row. The odd pitch spreads a column over the banks. */
template <int ROWS>
using StagedSums = f32[COVEY_QUANTIZED_WARPS][ROWS][COVEY_QUANTIZED_COLS + 1];

template <class Element, int ROWS>
DEVICE void run_tile(const covey_quantized_launch &launch, const covey_quantized_product &p,
                     const QuantizedTile &tile, StagedSums<ROWS> &staged) {
  using Sums = WarpSums<Element, ROWS>;
  const bool has_bias = p.bias.data && tile.group < launch.offsets.count;
  if (launch.accumulates && tile.k.is_empty() && !has_bias) return;
  const int warp = warp_index(), lane = lane_index();
  const int parts = launch.splits_k ? COVEY_QUANTIZED_WARPS : 1, part = launch.splits_k ? warp : 0;
  const auto first_col =
      static_cast<int32_t>(tile.cols.start) + (warp - part) * COVEY_QUANTIZED_COLS;
  const WarpTile<Element, ROWS> own = {launch,
                                       p,
                                       tile.group,
                                       tile.rows.start,
                                       static_cast<int>(tile.rows.end - tile.rows.start),
                                       first_col + lane / 4 * PATCH_COLS,
                                       static_cast<int32_t>(tile.cols.end)};
  Sums sums;
  if (first_col < own.end_col && !tile.k.is_empty()) own.multiply(tile.k, part, parts, sums);

  __syncthreads(); /* The block's last job has read its sums. */
#pragma unroll
  for (int at = 0; at < Sums::COUNT; ++at)
    staged[warp][Sums::row_of(at)][lane / 4 * PATCH_COLS + Sums::patch_col_of(at)] = sums.accum[at];
  __syncthreads();
  if (first_col + lane >= own.end_col) return;
  const f32 alpha =
      tile.k.is_empty() ? 0 : p.alpha; /* An infinite one must not meet an empty sum. */
#pragma unroll 1
  for (int row = part; row < own.rows; row += parts) {
    f32 sum = 0;
    for (int from = 0; from < parts; ++from) sum += staged[warp - part + from][row][lane];
    write_product(launch, p, tile.group, own.first_row + row, first_col + lane, alpha * sum,
                  has_bias);
  }
}

template <class Element, int ROWS>
DEVICE void run_quantized(const covey_quantized_launch &launch) {
  __shared__ StagedSums<ROWS> staged;
  begin_launch(false);
  if (launch.offsets.ends && !block_passes_check<COVEY_QUANTIZED_THREADS>(QuantizedCheck{launch}))
    return;
#pragma unroll 1
  for (int64_t job = blockIdx.x; job < launch.jobs; job += gridDim.x) {
    const covey_quantized_product &p = product_of_job(launch, job);
    const QuantizedTile tile = tile_of_job<ROWS>(launch, p, job);
    if (!tile.rows.is_empty() && !tile.cols.is_empty())
      run_tile<Element, ROWS>(launch, p, tile, staged);
    __syncwarp(); /* Lanes past the last column left early. */
  }
}

} // namespace

#define DEFINE_KERNEL(family, variant, threads, shared, bytes, rows, least_blocks)                 \
  extern "C" __global__ void __launch_bounds__(threads, least_blocks)                              \
      COVEY_SYMBOL(family, variant)(const __grid_constant__ QuantizedParameter<bytes> parameter) { \
    run_quantized<COVEY_ELEMENT, rows>(parameter.launch());                                        \
  }

COVEY_KERNELS(DEFINE_KERNEL)
