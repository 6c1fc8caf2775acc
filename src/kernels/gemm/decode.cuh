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

/* Elements `at` and `at` + 1 of a word, where `at` is even. */
template <covey_element ELEMENT>
DEVICE float2 decode_two(uint32_t word, int at) {
  if constexpr (ELEMENT == COVEY_E4M3) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 890
    return {covey_e4m3_value(word >> 8 * at), covey_e4m3_value(word >> (8 * at + 8))};
#else
    const auto codes = static_cast<__nv_fp8x2_storage_t>(word >> 8 * at);
    return __half22float2(__half2(__nv_cvt_fp8x2_to_halfraw2(codes, __NV_E4M3)));
#endif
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

  /* The weights as checkpoints store them: one load and one scale for each column. */
  DEVICE void down(int32_t row, Patch &patch) const {
    with_quantized_element(b.element, [&](auto element) {
      constexpr int IN_WORD = 32 / covey_element_bits(decltype(element)::value);
      using Words = AlignedArray<uint32_t, PATCH_ROWS / IN_WORD>;
      Words words[PATCH_COLS];
#pragma unroll
      for (int j = 0; j < PATCH_COLS; ++j)
        words[j] = *reinterpret_cast<const Words *>(address(row, col_at(j)));
#pragma unroll
      for (int j = 0; j < PATCH_COLS; ++j) {
        const f32 scale = covey_scale_at(&b, group, row, col_at(j));
#pragma unroll
        for (int i = 0; i < PATCH_ROWS; i += 2) {
          const float2 two =
              decode_two<decltype(element)::value>(words[j].values[i / IN_WORD], i % IN_WORD);
          patch.pairs[j][i / 2] = round_pair<Element>(two.x * scale, two.y * scale);
        }
      }
    });
  }

  /* For any layout. Rows from `end_row` on are 0. */
  DEVICE void row_by_row(int32_t row, int32_t end_row, Patch &patch) const {
    const bool has_runs = may_read_across();
    /* Registers take only fixed indices, so each new pair pushes the others along. */
#pragma unroll 1
    for (int i = 0; i < PATCH_ROWS; i += 2) {
      f32 even[PATCH_COLS] = {}, odd[PATCH_COLS] = {};
      if (row + i < end_row) read_row(row + i, has_runs, even);
      if (row + i + 1 < end_row) read_row(row + i + 1, has_runs, odd);
#pragma unroll
      for (int j = 0; j < PATCH_COLS; ++j) {
#pragma unroll
        for (int at = 1; at < PATCH_ROWS / 2; ++at) patch.pairs[j][at - 1] = patch.pairs[j][at];
        patch.pairs[j][PATCH_ROWS / 2 - 1] = round_pair<Element>(even[j], odd[j]);
      }
    }
  }

private:
  DEVICE int32_t col_at(int j) const { return min(col + j, end_col - 1); }

  DEVICE const uint8_t *address(int32_t row, int32_t in_col) const {
    return in_global_memory(covey_byte_at(&b, group, row, in_col));
  }

  /* As a backward pass can, which sums over the rows of a checkpoint's weights. */
  DEVICE bool may_read_across() const {
    const uintptr_t bytes = PATCH_COLS * covey_element_bits(b.element) / 8;
    const auto start = reinterpret_cast<uintptr_t>(covey_byte_at(&b, group, 0, col));
    return covey_has_runs_across(&b, PATCH_COLS) && col % PATCH_COLS == 0 &&
           col + PATCH_COLS <= end_col &&
           ((start | static_cast<uintptr_t>(b.row_bytes)) & (bytes - 1)) == 0;
  }

  DEVICE void read_row(int32_t row, bool has_runs, f32 (&weights)[PATCH_COLS]) const {
    if (!has_runs) {
#pragma unroll
      for (int j = 0; j < PATCH_COLS; ++j) weights[j] = covey_weight_at(&b, group, row, col_at(j));
      return;
    }
    const f32 scale = covey_scale_at(&b, group, row, col);
    with_quantized_element(b.element, [&](auto element) {
      using Word =
          cuda::std::conditional_t<decltype(element)::value == COVEY_E4M3, uint32_t, uint16_t>;
      const uint32_t word = *reinterpret_cast<const Word *>(address(row, col));
#pragma unroll
      for (int j = 0; j < PATCH_COLS; j += 2) {
        const float2 two = decode_two<decltype(element)::value>(word, j);
        weights[j] = two.x * scale, weights[j + 1] = two.y * scale;
      }
    });
  }
};
