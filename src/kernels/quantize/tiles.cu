/* covey_quantize for aligned rows. A job keeps a tile in registers from finding its blocks' largest
 * magnitudes to writing its elements, so it reads the input once. */

#include "kernels/common/image.cuh"
#include "kernels/common/launch_order.cuh"
#include "kernels/quantize/largest.cuh"

constexpr int RUN = COVEY_TILE_RUN, RUNS = COVEY_TILE_SLOTS / COVEY_QUANTIZE_THREADS;
static_assert(RUNS * WARPS == 32, "a lane can stand for each warp's slots in a tile");

template <class Element>
struct Run {
  static constexpr int WORDS = RUN * sizeof(Element) / 4;
  uint32_t words[WORDS];

  DEVICE void load(const Element *from, bool is_inside) {
#pragma unroll
    for (int at = 0; at < WORDS; at += 4) {
      const uint4 four = is_inside ? reinterpret_cast<const uint4 *>(from)[at / 4] : uint4{};
      words[at] = four.x, words[at + 1] = four.y, words[at + 2] = four.z, words[at + 3] = four.w;
    }
  }

  DEVICE void widen(f32 (&values)[RUN]) const {
#pragma unroll
    for (int at = 0; at < WORDS; ++at) {
      if constexpr (is_half<Element>) {
        widen_pair<Element>(words[at], values + 2 * at);
      } else {
        values[at] = __uint_as_float(words[at]);
      }
    }
  }

  /* As covey_magnitude_bits. */
  DEVICE uint32_t largest() const {
    uint32_t most = 0;
    if constexpr (is_half<Element>) {
      using Pair = cuda::std::conditional_t<is_f16<Element>, __half2, __nv_bfloat162>;
      Pair pairs[WORDS];
      memcpy(static_cast<void *>(pairs), words, sizeof pairs);
      Pair both = __habs2(pairs[0]);
#pragma unroll
      for (int at = 1; at < WORDS; ++at) both = __hmax2_nan(both, __habs2(pairs[at]));
      most = covey_magnitude_bits(f32(__hmax_nan(both.x, both.y)));
    } else {
#pragma unroll
      for (const uint32_t word : words)
        most = max(most, covey_magnitude_bits(__uint_as_float(word)));
    }
    return most;
  }
};

struct Tile {
  uint32_t down, across;

  DEVICE Tile(const covey_quantize_work &work, uint32_t number)
      : down(opaque(number / work.tiling.across)), across(number - down * work.tiling.across) {}
};

/* A thread's slots in a tile lie a launch's threads apart. */
struct Slot {
  int32_t row, col;
  bool is_inside, starts_block;

  DEVICE Slot(const covey_quantize_work &work, Tile tile, int nth) {
    const covey_tiling &tiling = work.tiling;
    const uint32_t slot = nth * COVEY_QUANTIZE_THREADS + threadIdx.x;
    row = static_cast<int32_t>((tile.down * (COVEY_TILE_SLOTS >> tiling.row_bits)) +
                               (slot >> tiling.row_bits));
    col = static_cast<int32_t>((tile.across << tiling.row_bits) +
                               (slot & ((1U << tiling.row_bits) - 1))) *
          RUN;
    is_inside = row < work.rows && col < work.cols;
    starts_block =
        tiling.has_one_block ? (row | col) == 0 : (slot & ((1U << tiling.block_bits) - 1)) == 0;
  }
};

/* Each of a thread's values becomes the largest in its block. */
DEVICE void share_in_blocks(uint32_t (&largest)[RUNS], int block_bits) {
  __shared__ uint32_t of_warps[RUNS * WARPS];
#pragma unroll 1
  for (int bit = 0; bit < min(block_bits, 5); ++bit) {
#pragma unroll
    for (uint32_t &own : largest) own = max(own, __shfl_xor_sync(ALL_LANES, own, 1 << bit));
  }
  if (block_bits <= 5) return;
  const int warp = warp_index();
#pragma unroll
  for (int nth = 0; nth < RUNS; ++nth)
    if (lane_index() == 0) of_warps[nth * WARPS + warp] = largest[nth];
  __syncthreads();
  uint32_t joined = of_warps[lane_index()];
  __syncthreads(); /* Before the job's next tile overwrites them. */
#pragma unroll 1
  for (int bit = 0; bit < block_bits - 5; ++bit)
    joined = max(joined, __shfl_xor_sync(ALL_LANES, joined, 1 << bit));
#pragma unroll
  for (int nth = 0; nth < RUNS; ++nth)
    largest[nth] = __shfl_sync(ALL_LANES, joined, nth * WARPS + warp);
}

/* A power of two brings the scale into covey_divide's range. If it has underflowed to 0, every
 * element but 0 saturates. */
DEVICE void divide(f32 (&values)[RUN], f32 scale) {
  if (__builtin_expect(!(scale >= 0x1p-64F && scale <= 0x1p100F), false)) {
    const f32 boost = scale < 1 ? 0x1p90F : 0x1p-32F;
    scale = fmaxf(scale * boost, 0x1p-70F);
#pragma unroll
    for (f32 &value : values) value *= boost;
  }
  const covey_divisor divisor = covey_divisor_of(scale);
#pragma unroll
  for (f32 &value : values) value = covey_divide(value, divisor);
}

template <covey_element ELEMENT>
DEVICE void store_codes(uint8_t *to, const f32 (&ratios)[RUN], bool is_lost) {
  constexpr int BITS = covey_element_bits(ELEMENT), IN_WORD = 32 / BITS;
  AlignedArray<uint32_t, RUN / IN_WORD> words = {};
#pragma unroll
  for (int at = 0; at < RUN; at += 2) {
    const uint32_t pair = ELEMENT == COVEY_E4M3
                              ? covey_e4m3_pair(ratios[at], ratios[at + 1])
                              : covey_element_code(ELEMENT, ratios[at]) +
                                    covey_element_code(ELEMENT, ratios[at + 1]) * 16;
    words.values[at / IN_WORD] += pair << BITS * (at % IN_WORD);
  }
#pragma unroll
  for (uint32_t &word : words.values)
    if (is_lost) word = ELEMENT == COVEY_INT4 ? 0x88888888U : 0;
  const uint32_t *w = words.values;
  if constexpr (BITS == 8) {
    *reinterpret_cast<uint4 *>(to) = uint4{w[0], w[1], w[2], w[3]};
  } else {
    *reinterpret_cast<uint2 *>(to) = uint2{w[0], w[1]};
  }
}

template <class Element>
DEVICE void write_run(const covey_quantize_work &work, const covey_scale_rule &rule, int64_t group,
                      Slot slot, const Run<Element> &run, uint32_t largest) {
  const uint32_t code = covey_block_scale_code(&rule, __uint_as_float(largest));
  if (slot.starts_block) store_block_scale(work, group, slot.row, slot.col, code);
  f32 ratios[RUN];
  run.widen(ratios);
  divide(ratios, covey_scale_value(&rule.format, code) * rule.global);
  const covey_quantized &q = work.to;
  uint8_t *to = in_global_memory(const_cast<uint8_t *>(q.data)) + group * q.group_bytes +
                slot.row * q.row_bytes + (slot.col >> q.pairs_cols);
  const bool is_lost = code == rule.format.nan;
  if (q.element == COVEY_E4M3) store_codes<COVEY_E4M3>(to, ratios, is_lost);
  if (q.element == COVEY_E2M1) store_codes<COVEY_E2M1>(to, ratios, is_lost);
  if (q.element == COVEY_INT4) store_codes<COVEY_INT4>(to, ratios, is_lost);
}

template <class Element>
DEVICE void load_tile(const covey_quantize_work &work, int64_t group, Tile tile,
                      Run<Element> (&runs)[RUNS]) {
  const Element *x = in_global_memory(static_cast<const Element *>(work.x.data));
#pragma unroll
  for (int nth = 0; nth < RUNS; ++nth) {
    const Slot slot(work, tile, nth);
    runs[nth].load(x + group * work.x.expert_stride + slot.row * work.x.row_stride + slot.col,
                   slot.is_inside);
  }
}

template <class Element>
DEVICE void find_largest(const covey_quantize_work &work, const Run<Element> (&runs)[RUNS],
                         uint32_t (&largest)[RUNS]) {
#pragma unroll
  for (int nth = 0; nth < RUNS; ++nth) largest[nth] = runs[nth].largest();
  share_in_blocks(largest, work.tiling.block_bits);
}

template <class Element>
DEVICE void survey(const covey_quantize_work &work, int64_t group, uint32_t part) {
  uint32_t of_all = 0;
  for (uint32_t tile = part; tile < work.tiling.count; tile += work.parts) {
    Run<Element> runs[RUNS];
    uint32_t largest[RUNS];
    load_tile(work, group, Tile(work, tile), runs);
    find_largest(work, runs, largest);
#pragma unroll
    for (const uint32_t own : largest)
      if (own < COVEY_INFINITY_BITS || work.tiling.has_one_block) of_all = max(of_all, own);
  }
  const double largest = largest_in_job(covey_size_of(__uint_as_float(of_all)));
  if (threadIdx.x == 0) in_global_memory(work.of_matrices)[blockIdx.x] = largest;
}

template <class Element>
DEVICE void write_tile(const covey_quantize_work &work, int64_t group, uint32_t part) {
  const Tile tile(work, part);
  Run<Element> runs[RUNS];
  load_tile(work, group, tile, runs);
  covey_scale_rule rule = work.rule;
  const double of_matrix = work.matrix_parts ? largest_in_job(own_surveyed(work, group)) : 0;
  if (work.to.global_scales.data) rule = rule_with_global_scale(work, group, part, of_matrix);
  uint32_t largest[RUNS];
  find_largest(work, runs, largest);
#pragma unroll
  for (int nth = 0; nth < RUNS; ++nth) {
    const Slot slot(work, tile, nth);
    if (work.tiling.has_one_block) largest[nth] = __float_as_uint(static_cast<f32>(of_matrix));
    if (slot.is_inside) write_run(work, rule, group, slot, runs[nth], largest[nth]);
  }
}

/* Blocks on a multiprocessor. Some load while the others encode. */
constexpr int LEAST_BLOCKS = is_half<COVEY_ELEMENT> ? 3 : 2;

#define DEFINE_KERNEL(family, variant, threads, ...)                                               \
  extern "C" __global__ void __launch_bounds__(threads, LEAST_BLOCKS)                              \
      COVEY_SYMBOL(family, variant)(const __grid_constant__ covey_quantize_work work) {            \
    begin_launch(false);                                                                           \
    const uint32_t group = blockIdx.x / work.parts, part = blockIdx.x % work.parts;                \
    if (work.pass == COVEY_SURVEY_MATRICES) {                                                      \
      survey<COVEY_ELEMENT>(work, group, part);                                                    \
    } else {                                                                                       \
      write_tile<COVEY_ELEMENT>(work, group, part);                                                \
    }                                                                                              \
  }

COVEY_KERNELS(DEFINE_KERNEL)
