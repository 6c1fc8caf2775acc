/* Decodes a lane's share of a quantised B, from global memory into the registers that tensor cores
 * take. Every way gives what covey_weight_at defines, rounded once. */
#pragma once

#include <cuda_fp8.h>

#include "core/quantized.h"
#include "kernels/common/ptx.cuh"

/* A lane has a patch of 16 rows of B by 4 columns. NVFP4's blocks allow no longer run down. */
constexpr int PATCH_ROWS = 16, PATCH_COLS = 4;

/* Rows 2 i and 2 i + 1 of a column are its pair i. */
struct Patch {
  uint32_t pairs[PATCH_COLS][PATCH_ROWS / 2];
};

DEVICE __half2 widen_e4m3_pair(uint16_t codes) {
#if __CUDA_ARCH__ >= 890
  return __nv_cvt_fp8x2_to_halfraw2(codes, __NV_E4M3);
#else
  /* With its exponent at the bottom of an f16's, a code is 256 times too small. Only a NaN's
   * magnitude carries into the exponent's top bit, which makes it a NaN there too. */
  const uint32_t spread = __byte_perm(codes, 0, 0x1404), magnitudes = spread >> 1 & 0x3F803F80;
  const uint32_t bits =
      (spread & 0x80008000) | magnitudes | ((magnitudes + 0x00800080) & 0x40004000);
  const __half2_raw pair = {static_cast<uint16_t>(bits), static_cast<uint16_t>(bits >> 16)};
  return __hmul2(pair, __float2half2_rn(256));
#endif
}

/* Elements `at` and `at` + 1 of a word, where `at` is even. */
template <covey_element ELEMENT>
DEVICE float2 decode_two(uint32_t word, int at) {
  if constexpr (ELEMENT == COVEY_E4M3) {
    __half2_raw halves; /* Unlike a shift, taking one of these costs nothing. */
    memcpy(&halves, &word, sizeof word);
    const __half2 both = halves;
    return __half22float2(
        widen_e4m3_pair(__half_as_ushort(at ? __high2half(both) : __low2half(both))));
  } else {
    /* Neither needs a conversion, which has a quarter of the rate of other instructions. */
    const auto decode = [word](int nibble) {
      if constexpr (ELEMENT == COVEY_INT4) {
        return covey_float_of_bits((word >> 4 * nibble & 15) | 0x4B000000) - (0x1p23F + 8);
      } else {
        /* With its exponent at the bottom of an f32's, 0.5 is subnormal in both formats. */
        const int32_t spread = static_cast<int32_t>(word << (28 - 4 * nibble)) >> 6;
        return covey_float_of_bits(static_cast<uint32_t>(spread) & 0x81C00000) * 0x1p126F;
      }
    };
    return {decode(at), decode(at + 1)};
  }
}

/* Calls `work` with the element as a constant. */
template <class Work>
DEVICE void with_quantized_element(covey_element element, Work work) {
  if (element == COVEY_E4M3) {
    work(cuda::std::integral_constant<covey_element, COVEY_E4M3>());
  } else if (element == COVEY_E2M1) {
    work(cuda::std::integral_constant<covey_element, COVEY_E2M1>());
  } else {
    work(cuda::std::integral_constant<covey_element, COVEY_INT4>());
  }
}

/* Calls `work` with the type as a constant. */
template <class Work>
DEVICE void with_scale_type(covey_scale_type type, Work work) {
  switch (type) {
  case COVEY_SCALE_BF16: work(COVEY_SCALE_BF16); break;
  case COVEY_SCALE_F16: work(COVEY_SCALE_F16); break;
  case COVEY_SCALE_E4M3: work(COVEY_SCALE_E4M3); break;
  case COVEY_SCALE_E8M0: work(COVEY_SCALE_E8M0); break;
  case COVEY_SCALE_F32: work(COVEY_SCALE_F32); break;
  }
}

/* Multiplies by the scales of the row and column that `place_of` gives for each of COUNT. With the
 * choice of type between their loads, each would wait for the one before. */
template <int COUNT, class PlaceOf>
DEVICE void apply_grid(const covey_scale_grid &grid, int64_t group, f32 (&values)[COUNT],
                       PlaceOf place_of) {
  if (!grid.data) return;
  const char *from[COUNT];
#pragma unroll
  for (int at = 0; at < COUNT; ++at) {
    const int2 place = place_of(at);
    from[at] = covey_scale_address(&grid, group, place.x, place.y);
  }
  with_scale_type(grid.type, [&](covey_scale_type type) {
#pragma unroll
    for (int at = 0; at < COUNT; ++at)
      values[at] *= covey_load_scale(type, in_global_memory(from[at]));
  });
}

template <int COUNT, class PlaceOf>
DEVICE void load_grid(const covey_scale_grid &grid, int64_t group, f32 (&scales)[COUNT],
                      PlaceOf place_of) {
#pragma unroll
  for (f32 &scale : scales) scale = 1;
  apply_grid(grid, group, scales, place_of);
}

/* covey_scale_at, for such places. */
template <int COUNT, class PlaceOf>
DEVICE AlignedArray<f32, COUNT> load_scales(const covey_quantized &x, int64_t group,
                                            PlaceOf place_of) {
  AlignedArray<f32, COUNT> scales;
#pragma unroll
  for (int at = 0; at < COUNT; ++at) scales.values[at] = 1;
#pragma unroll 1
  for (int level = 0; level < 2; ++level)
    apply_grid(level ? x.global_scales : x.scales, group, scales.values, place_of);
  return scales;
}

/* A lane's four columns of one group's B. Those from `end_col` on repeat the last, and their
 * results are dropped. */
template <class Element>
struct PatchReader {
  const covey_quantized &b;
  int64_t group;
  int32_t col, end_col;

  /* Whether `down` may take the patches that start at `row`, and at each 16 after it. */
  DEVICE bool may_read_down(int32_t row) const {
    const uintptr_t bytes = PATCH_ROWS * covey_element_bits(b.element) / 8;
    const auto start = reinterpret_cast<uintptr_t>(covey_byte_at(&b, group, row, 0));
    return covey_has_runs_down(&b, PATCH_ROWS) && row % PATCH_ROWS == 0 &&
           ((start | static_cast<uintptr_t>(b.col_bytes)) & (bytes - 1)) == 0;
  }

  DEVICE bool may_read_across() const {
    const uintptr_t bytes = PATCH_COLS * covey_element_bits(b.element) / 8;
    const auto start = reinterpret_cast<uintptr_t>(covey_byte_at(&b, group, 0, col));
    return covey_has_runs_across(&b, PATCH_COLS) && col % PATCH_COLS == 0 &&
           col + PATCH_COLS <= end_col &&
           ((start | static_cast<uintptr_t>(b.row_bytes)) & (bytes - 1)) == 0;
  }

  /* The weights as checkpoints store them: one load and one scale for each column. */
  DEVICE void down(int32_t row, Patch &patch) const {
    with_quantized_element(b.element, [&](auto element) {
      constexpr int IN_WORD = 32 / covey_element_bits(decltype(element)::value);
      using Words = AlignedArray<uint32_t, PATCH_ROWS / IN_WORD>;
      Words words[PATCH_COLS];
#pragma unroll
      for (int j = 0; j < PATCH_COLS; ++j)
        words[j] = *reinterpret_cast<const Words *>(address(row, col_at(j)));
      const Scales scales = scales_from(row, 0, 1);
#pragma unroll
      for (int j = 0; j < PATCH_COLS; ++j) {
        const f32 scale = scales.values[j];
#pragma unroll
        for (int i = 0; i < PATCH_ROWS; i += 2) {
          const float2 two =
              decode_two<decltype(element)::value>(words[j].values[i / IN_WORD], i % IN_WORD);
          patch.pairs[j][i / 2] = round_pair<Element>(two.x * scale, two.y * scale);
        }
      }
    });
  }

  /* As a backward pass can, which sums over the rows of a checkpoint's weights: one load and one
   * scale for each row. */
  DEVICE void across(int32_t row, Patch &patch) const {
    with_quantized_element(b.element, [&](auto element) {
      using Word =
          cuda::std::conditional_t<decltype(element)::value == COVEY_E4M3, uint32_t, uint16_t>;
#pragma unroll 1
      for (int32_t first = row; first < row + PATCH_ROWS; first += SCALES) {
        uint32_t words[SCALES];
#pragma unroll
        for (int i = 0; i < SCALES; ++i)
          words[i] = *reinterpret_cast<const Word *>(address(first + i, col));
        const Scales scales = scales_from(first, 1, 0);
        f32 weights[SCALES][PATCH_COLS];
#pragma unroll
        for (int i = 0; i < SCALES; ++i) {
#pragma unroll
          for (int j = 0; j < PATCH_COLS; j += 2) {
            const float2 two = decode_two<decltype(element)::value>(words[i], j);
            weights[i][j] = two.x * scales.values[i], weights[i][j + 1] = two.y * scales.values[i];
          }
          if (i % 2) push_rows(weights[i - 1], weights[i], patch);
        }
      }
    });
  }

  /* For any layout. Rows from `end_row` on are 0. */
  DEVICE void one_by_one(int32_t row, int32_t end_row, Patch &patch) const {
#pragma unroll 1
    for (int32_t first = row; first < row + PATCH_ROWS; first += 2) {
      f32 even[PATCH_COLS] = {}, odd[PATCH_COLS] = {};
      if (first < end_row) read_row(first, even);
      if (first + 1 < end_row) read_row(first + 1, odd);
      push_rows(even, odd, patch);
    }
  }

private:
  static constexpr int SCALES = PATCH_COLS;
  using Scales = AlignedArray<f32, SCALES>;

  DEVICE int32_t col_at(int j) const { return min(col + j, end_col - 1); }

  DEVICE const uint8_t *address(int32_t row, int32_t in_col) const {
    return in_global_memory(covey_byte_at(&b, group, row, in_col));
  }

  /* For neighbours from the lane's first column of `row` on. */
  DEVICE Scales scales_from(int32_t row, int row_step, int col_step) const {
    return load_scales<SCALES>(
        b, group, [&](int at) { return int2{row + at * row_step, col_at(at * col_step)}; });
  }

  DEVICE void read_row(int32_t row, f32 (&weights)[PATCH_COLS]) const {
#pragma unroll
    for (int j = 0; j < PATCH_COLS; ++j) weights[j] = covey_unscaled_at(&b, group, row, col_at(j));
    const Scales scales = scales_from(row, 0, 1);
#pragma unroll
    for (int j = 0; j < PATCH_COLS; ++j) weights[j] *= scales.values[j];
  }

  /* Registers take only fixed indices, so in a loop each new pair pushes the others along. */
  static DEVICE void push_rows(const f32 *even, const f32 *odd, Patch &patch) {
#pragma unroll
    for (int j = 0; j < PATCH_COLS; ++j) {
#pragma unroll
      for (int at = 1; at < PATCH_ROWS / 2; ++at) patch.pairs[j][at - 1] = patch.pairs[j][at];
      patch.pairs[j][PATCH_ROWS / 2 - 1] = round_pair<Element>(even[j], odd[j]);
    }
  }
};
