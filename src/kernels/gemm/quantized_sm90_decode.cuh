/* Decodes a lane's share of a quantised B for wgmma: 32 neighbours along K, in each of two rows of
 * a checkpoint's weights.
 *
 * Masks and shifts part a word of eight codes into the pairs (0, 4), (1, 5), (2, 6) and (3, 7), and
 * any other pairing costs half as much again. The order of a sum's terms is free, so the rows of A
 * are put into this order too. */
#pragma once

#include "kernels/gemm/decode.cuh"

/* Pair `at` of a word of 4-bit codes, with each code moved to the bottom of an Element's range.
 * Subnormal numbers make that the code's value, or an int4's nibble, over 2^EXPONENT. */
template <class Element, covey_element ELEMENT>
struct TinyPair {
  static constexpr int MANTISSA_BITS = is_f16<Element> ? 10 : 7;
  static constexpr int LEAST_NORMAL = is_f16<Element> ? 14 : 126;
  static constexpr int EXPONENT = LEAST_NORMAL + (ELEMENT == COVEY_INT4 ? 3 : 0);
  /* A smaller scale times 2^EXPONENT is finite. */
  static constexpr f32 SCALE_LIMIT = ELEMENT == COVEY_INT4 ? 0.5F : 4.0F;

  static DEVICE uint32_t of(uint32_t word, int at) {
    if constexpr (ELEMENT == COVEY_INT4) {
      return moved(word, 4 * at, MANTISSA_BITS - 3, 15);
    } else if constexpr (is_f16<Element>) {
      return moved(word, 4 * at, MANTISSA_BITS - 1, 7) | moved(word, 4 * at + 3, 15, 1);
    } else {
      /* One multiplication makes a copy for the magnitude and one for the sign. */
      const int from = at % 2 * 4;
      const uint32_t codes = (word >> at / 2 * 8) & (0x000F000FU << from);
      return codes * ((1U << 6 | 1U << 12) >> from) & 0x81C081C0;
    }
  }

private:
  /* A field of each half of a word. */
  static DEVICE uint32_t moved(uint32_t word, int from, int to, uint32_t mask) {
    return (to > from ? word << (to - from) : word >> (from - to)) & (mask << to) * 0x10001;
  }
};

template <class Element>
DEVICE uint32_t multiply_add_pairs(uint32_t a, uint32_t b, uint32_t addend) {
  uint32_t result;
  if constexpr (is_f16<Element>) {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(addend));
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(addend));
  }
  return result;
}

/* A row's global scale as two factors: one for its weights, and one for its finished sums. With a
 * power of two as the first, NVFP4's scales stay exact in 16 bits. */
struct GlobalScale {
  f32 of_weights, of_sums = 1;

  DEVICE GlobalScale(const covey_quantized &b, int64_t group, int32_t col)
      : of_weights(covey_grid_scale(&b.global_scales, group, 0, col)) {
    /* The weights are then at most twice too large, and far from overflowing. */
    const bool may_split = b.element != COVEY_E4M3 && b.scales.type == COVEY_SCALE_E4M3;
    if (!may_split || !(of_weights >= 0x1p-126F && of_weights <= 1)) return;
    const f32 power = __uint_as_float((__float_as_uint(of_weights) + 0x7FFFFF) & 0x7F800000);
    of_sums = of_weights * __uint_as_float(0x7F000000 - __float_as_uint(power));
    of_weights = power;
  }
};

/* Loads the scales of a lane's two rows some time before they are needed. */
class ScaleLoader {
public:
  DEVICE ScaleLoader(const covey_quantized &b, int64_t group, const int32_t (&cols)[2])
      : grid_(b.scales), form_(form_of(b.scales.type)) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      starts_[row] = covey_scale_address(&grid_, group, 0, cols[row]);
      globals_[row] = GlobalScale(b, group, cols[row]).of_weights;
    }
  }

  DEVICE void start_loading(int32_t k) {
    const int64_t offset =
        int64_t{covey_block_of(grid_.rows, k)} * static_cast<int32_t>(grid_.row_bytes);
    const char *from[2] = {starts_[0] + offset, starts_[1] + offset};
    if (form_.size == 1) {
      load<uint8_t>(from);
    } else if (form_.size == 2) {
      load<uint16_t>(from);
    } else {
      load<uint32_t>(from);
    }
  }

  DEVICE void take(f32 (&scales)[2]) const {
#pragma unroll
    for (int row = 0; row < 2; ++row)
      scales[row] = __uint_as_float(bits_[row] << form_.shift) * form_.factor;
    if (__builtin_expect(max(bits_[0] - 1, bits_[1] - 1) >= form_.largest, false)) {
#pragma unroll
      for (int row = 0; row < 2; ++row) scales[row] = value_of(bits_[row]);
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) scales[row] *= globals_[row];
  }

private:
  /* The codes from 1 to `largest` of any type become f32 by a shift and a factor. A choice among
   * the types would take as long as a third of the decoding. */
  struct Form {
    int size, shift;
    f32 factor;
    uint32_t largest;
  };

  const covey_scale_grid &grid_;
  const Form form_;
  const char *starts_[2];
  f32 globals_[2];
  uint32_t bits_[2];

  static DEVICE Form form_of(covey_scale_type type) {
    Form form = {4, 0, 1, UINT32_MAX};
    if (type == COVEY_SCALE_BF16) form = {2, 16, 1, UINT16_MAX};
    if (type == COVEY_SCALE_F16) form = {2, 13, 0x1p112F, 0x7BFF};
    if (type == COVEY_SCALE_E4M3) form = {1, 20, 0x1p120F, 0x7E};
    if (type == COVEY_SCALE_E8M0) form = {1, 23, 1, 0xFE};
    return {warp_uniform(form.size), warp_uniform(form.shift), __shfl_sync(~0U, form.factor, 0),
            __shfl_sync(~0U, form.largest, 0)};
  }

  template <class Bits>
  DEVICE void load(const char *const (&from)[2]) {
#pragma unroll
    for (int row = 0; row < 2; ++row)
      bits_[row] = *reinterpret_cast<const Bits *>(in_global_memory(from[row]));
  }

  DEVICE f32 value_of(uint32_t bits) const {
    if (grid_.type == COVEY_SCALE_F16) return __half2float(__ushort_as_half(bits));
    if (grid_.type == COVEY_SCALE_E4M3) return decode_two<COVEY_E4M3>(bits, 0).x;
    if (grid_.type == COVEY_SCALE_E8M0) return covey_e8m0_value(bits);
    return __uint_as_float(bits << form_.shift);
  }
};

/* wgmma's A for four slices of 16 of K. */
using WeightFragments = uint32_t[4][4];

/* Turns 16 codes of each row into weights. Both of its ways round each weight once. */
template <class Element, covey_element ELEMENT>
class RunDecoder {
public:
  static constexpr int WORDS = 16 * covey_element_bits(ELEMENT) / 32;

  /* A whole warp calls this. The usual scales of 4-bit weights are small and exact as Elements, and
   * then one instruction scales two weights. Past the end of K the codes are zeros, which must not
   * decode to anything infinite. */
  DEVICE void set_scales(const f32 (&scales)[2], bool is_past_k) {
    if constexpr (ELEMENT != COVEY_E4M3) {
      const f32 larger = fmaxf(fabsf(scales[0]), fabsf(scales[1]));
      goes_by_pairs_ = __all_sync(~0U, are_exact(scales) & (larger < Tiny::SCALE_LIMIT));
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if (__builtin_expect(goes_by_pairs_, ELEMENT != COVEY_E4M3)) {
        /* For an int4, 2^EXPONENT itself may be too large for an f32. */
        const f32 raised = scales[row] * (1 << (Tiny::EXPONENT - Tiny::LEAST_NORMAL));
        const f32 factor = raised * __uint_as_float((127 + Tiny::LEAST_NORMAL) << 23);
        factors_[row] = round_pair<Element>(factor, factor);
        addends_[row] = round_pair<Element>(-raised, -raised);
      } else {
        factors_[row] = ELEMENT == COVEY_INT4 && is_past_k ? 0 : __float_as_uint(scales[row]);
      }
    }
  }

  DEVICE void decode(const uint32_t *first_row, const uint32_t *second_row,
                     WeightFragments &weights) const {
    const auto fill = [&](auto pair_of) {
#pragma unroll
      for (int pair = 0; pair < 8; ++pair) {
        weights[pair / 2][pair % 2 * 2] = pair_of(first_row, 0, pair);
        weights[pair / 2][pair % 2 * 2 + 1] = pair_of(second_row, 1, pair);
      }
    };
    if (ELEMENT != COVEY_E4M3 && __builtin_expect(goes_by_pairs_, true)) {
      fill([&](const uint32_t *words, int row, int pair) {
        constexpr uint32_t NEGATIVE_ZEROS = 0x80008000;
        return multiply_add_pairs<Element>(Tiny::of(words[pair / 4], pair % 4), factors_[row],
                                           ELEMENT == COVEY_INT4 ? addends_[row] : NEGATIVE_ZEROS);
      });
    } else {
      fill([&](const uint32_t *words, int row, int pair) {
        const int first = pair / 4 * 8 + pair % 4;
        const f32 scale = __uint_as_float(factors_[row]);
        return round_pair<Element>(value_at(words, first) * scale,
                                   value_at(words, first + 4) * scale);
      });
    }
  }

private:
  using Tiny = TinyPair<Element, ELEMENT>;
  int goes_by_pairs_ = 0;            /* A bool would be packed and unpacked. */
  uint32_t factors_[2], addends_[2]; /* Pairs of Elements, or else the scales' bits. */

  static DEVICE bool are_exact(const f32 (&scales)[2]) {
    if constexpr (is_f16<Element>) {
      f32 rounded[2];
      widen_pair<Element>(round_pair<Element>(scales[0], scales[1]), rounded);
      return (rounded[0] == scales[0]) & (rounded[1] == scales[1]);
    } else {
      return ((__float_as_uint(scales[0]) | __float_as_uint(scales[1])) & 0xFFFF) == 0;
    }
  }

  static DEVICE f32 value_at(const uint32_t *words, int at) {
    constexpr int IN_WORD = 16 / WORDS;
    const float2 two = decode_two<ELEMENT>(words[at / IN_WORD], at % IN_WORD / 2 * 2);
    return at % 2 ? two.y : two.x;
  }
};
