/* Decodes a B for which covey_has_tidy_lines holds. In each step a lane has 32 neighbours along K
 * in each of two columns, which are lines of a checkpoint's weights.
 *
 * Masks and shifts part a word of eight codes into the pairs (0, 4), (1, 5), (2, 6) and (3, 7), and
 * any other pairing costs half as much again. The order of a sum's terms is free, so the rows of A
 * are put into this order too. */
#pragma once

#include "kernels/gemm/decode.cuh"

/* Eight neighbours of a row of A, in that order. */
DEVICE void pair_like_weights(uint4 run, uint32_t (&pairs)[4]) {
  pairs[0] = __byte_perm(run.x, run.z, 0x5410), pairs[1] = __byte_perm(run.x, run.z, 0x7632);
  pairs[2] = __byte_perm(run.y, run.w, 0x5410), pairs[3] = __byte_perm(run.y, run.w, 0x7632);
}

/* ---- Formats ---- */

/* Calls `work` with the format, which is LAST or an earlier one, as a constant. */
template <covey_line_format LAST = COVEY_LINES_OTHER_INT4, int FORMAT = 0, class Work>
DEVICE void with_format(covey_line_format format, Work work) {
  if constexpr (FORMAT < LAST) {
    if (format != FORMAT) return with_format<LAST, FORMAT + 1>(format, work);
  }
  work(cuda::std::integral_constant<covey_line_format, static_cast<covey_line_format>(FORMAT)>());
}

/* covey_block_of, in 32 bits. */
DEVICE uint32_t block_of(covey_block_side side, uint32_t index) {
  return __umulhi(2 * index, side.multiplier) >> (side.shift - 31);
}

/* Of a column, in the group whose scales start at `group`. */
DEVICE const char *first_scale_of(const covey_scale_grid &grid, const char *group, uint32_t col) {
  return in_global_memory(group) + block_of(grid.cols, col) * grid.col_bytes;
}

/* Calls `convert` with what gives the value of a scale's bits. */
template <class Convert>
DEVICE void with_conversion(covey_scale_type type, Convert convert) {
  /* Tests and not a switch, whose table would be a load to wait for. */
  if (type <= COVEY_SCALE_BF16) {
    const int shift = type == COVEY_SCALE_BF16 ? 16 : 0;
    convert([&](uint32_t bits) { return __uint_as_float(bits << shift); });
  } else if (type == COVEY_SCALE_E8M0) {
    convert([](uint32_t bits) { return covey_e8m0_value(bits); });
  } else if (type == COVEY_SCALE_E4M3) {
    convert([](uint32_t bits) { return decode_two<COVEY_E4M3>(bits, 0).x; });
  } else {
    convert([](uint32_t bits) { return __half2float(__ushort_as_half(bits)); });
  }
}

/* A column's global scale as two factors: one for its weights, and one for its finished sums. With
 * a power of two as the first, NVFP4's scales stay exact. */
struct GlobalScale {
  f32 of_weights = 1, of_sums = 1;

  DEVICE GlobalScale(const covey_quantized &b, uint32_t group, uint32_t col) {
    const covey_scale_grid &grid = b.global_scales;
    if (!grid.data) return;
    of_weights = *reinterpret_cast<const f32 *>(
        first_scale_of(grid, grid.data + group * grid.group_bytes, col));
    /* The weights are then at most twice too large, and far from overflowing. */
    if (b.element != COVEY_E2M1 || b.scales.type != COVEY_SCALE_E4M3 || !is_moderate()) return;
    const f32 power = __uint_as_float((__float_as_uint(of_weights) + 0x7FFFFF) & 0x7F800000);
    of_sums = of_weights * __uint_as_float(0x7F000000 - __float_as_uint(power));
    of_weights = power;
  }

  DEVICE bool is_moderate() const { return of_weights >= 0x1p-110F && of_weights <= 1; }
};

/* ---- Pairs of weights ---- */

template <class Element>
constexpr int MANTISSA_BITS = is_f16<Element> ? 10 : 7;
/* The least normal Element is 1 over this power of two. */
template <class Element>
constexpr int LEAST_NORMAL = is_f16<Element> ? 14 : 126;

/* Pair `at` of a word of 4-bit codes, with each code moved to the bottom of an Element's range.
 * Subnormal numbers make that an e2m1's value over 2^LEAST_NORMAL, or an int4's nibble over
 * eight times as much. */
template <class Element, covey_element ELEMENT>
struct TinyPair {
  static DEVICE uint32_t of(uint32_t word, int at) {
    if constexpr (ELEMENT == COVEY_INT4) {
      return moved(word, 4 * at, MANTISSA_BITS<Element> - 3, 15);
    } else if constexpr (is_f16<Element>) {
      return moved(word, 4 * at, MANTISSA_BITS<Element> - 1, 7) | moved(word, 4 * at + 3, 15, 1);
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
using Pair = cuda::std::conditional_t<is_f16<Element>, __half2, __nv_bfloat162>;

template <class To, class From>
DEVICE To with_bits_of(From from) {
  To to;
  memcpy(static_cast<void *>(&to), static_cast<const void *>(&from), sizeof to);
  return to;
}

/* Both Elements of `pair`, times Element `which` of `factors`, plus that of `addends`. */
template <class Element>
DEVICE uint32_t scale_pair(uint32_t pair, uint32_t factors, uint32_t addends, int which = 0) {
  const auto spread = [&](uint32_t bits) {
    const auto both = with_bits_of<Pair<Element>>(bits);
    return which ? Pair<Element>(both.y, both.y) : Pair<Element>(both.x, both.x);
  };
  return with_bits_of<uint32_t>(
      __hfma2(with_bits_of<Pair<Element>>(pair), spread(factors), spread(addends)));
}

/* ---- A lane's two lines ---- */

/* The tensor cores' A for four slices of 16 of K, to which a lane gives 16 weights of each line. */
using WeightFragments = uint32_t[4][4];

/* Each weight is rounded once, whichever way it takes. */
template <class Element, covey_line_format FORMAT>
class LineDecoder {
public:
  static constexpr covey_element ELEMENT =
      FORMAT == COVEY_LINES_FP8                                        ? COVEY_E4M3
      : FORMAT == COVEY_LINES_INT4 || FORMAT == COVEY_LINES_OTHER_INT4 ? COVEY_INT4
                                                                       : COVEY_E2M1;
  /* The words of 16 codes. */
  static constexpr int WORDS = covey_element_bits(ELEMENT) / 2;
  /* The 32 codes of each line. */
  using Codes = AlignedArray<uint32_t, 2 * WORDS>[2];

  DEVICE LineDecoder(const covey_quantized &b, uint32_t group, const char *scales,
                     const uint32_t (&cols)[2], int32_t end)
      : grid_(b.scales), scales_(scales), end_(end) {
#pragma unroll
    for (int line = 0; line < 2; ++line) {
      starts_[line] =
          opaque(block_of(grid_.cols, cols[line]) * static_cast<uint32_t>(grid_.col_bytes));
      if constexpr (FORMAT != COVEY_LINES_MXFP4 && FORMAT != COVEY_LINES_INT4) {
        const GlobalScale global(b, group, cols[line]);
        globals_[line] = global.of_weights;
        if (!global.is_moderate()) most_of_factors_ = -1;
      }
    }
  }

  /* Starts to load the scales of the 32 from `k` on, which may lie past the end. */
  DEVICE void load_scales(int32_t k) {
    const uint32_t first = min(k, end_ - 32);
    const char *from[2][LOADS];
    for_each<LOADS>([&](int line, int at) {
      const uint32_t offset =
          FORMAT == COVEY_LINES_MXFP4 ? first / 32
          : FORMAT == COVEY_LINES_NVFP4
              ? first / 16
              : block_of(grid_.rows, first + 16 * at) * static_cast<uint32_t>(grid_.row_bytes);
      from[line][at] = in_global_memory(scales_ + (starts_[line] + offset));
    });
    const auto load_as = [&](auto stored) {
      for_each<LOADS>([&](int line, int at) {
        /* Opaque, or it would be kept narrow, and masked. */
        loaded_[line][at] =
            opaque(uint32_t{*reinterpret_cast<const decltype(stored) *>(from[line][at])});
      });
    };
    if (scale_type() == COVEY_SCALE_F32) {
      load_as(uint32_t());
    } else if (covey_scale_size(scale_type()) == 2 || FORMAT == COVEY_LINES_NVFP4) {
      load_as(uint16_t());
    } else {
      load_as(uint8_t());
    }
  }

  /* Takes up the scales that were loaded for `k`. A whole warp calls this. */
  DEVICE void use_scales(int32_t k) {
    /* The zeros that pad K are an int4's -8, which must not become infinite. */
    const bool is_padding = ELEMENT == COVEY_INT4 && k >= end_;
    if constexpr (HAS_PAIRS) {
      goes_by_pairs_ = __all_sync(~0U, make_pair_factors());
      for_each<1>([&](int line, int at) {
        if (!goes_by_pairs_) factors_[line][at] = is_padding ? 0 : loaded_[line][at];
      });
    } else {
      with_conversion(scale_type(), [&](auto value_of) {
        for_each<LOADS>([&](int line, int at) {
          factors_[line][at] =
              is_padding ? 0 : __float_as_uint(value_of(loaded_[line][at]) * globals_[line]);
        });
      });
    }
  }

  /* For HALVES of the 32 codes, from half `first` on. */
  template <int HALVES>
  DEVICE void decode(const Codes &codes, int first, WeightFragments *weights) const {
    if constexpr (!HAS_PAIRS) {
      fill<HALVES>(first, weights, [&](int line, int half, int pair) {
        return through_floats(codes[line].values + WORDS * half, pair,
                              __uint_as_float(factors_[line][half % LOADS]));
      });
    } else if (__builtin_expect(goes_by_pairs_, true)) {
      fill<HALVES>(first, weights, [&](int line, int half, int pair) {
        const uint32_t word = codes[line].values[2 * half + pair / 4];
        return scale_pair<Element>(TinyPair<Element, ELEMENT>::of(word, pair % 4),
                                   factors_[line][0],
                                   ELEMENT == COVEY_INT4 ? addends_[line] : MINUS_ZEROS,
                                   FORMAT == COVEY_LINES_NVFP4 ? half : 0);
      });
    } else {
#pragma unroll
      for (int at = 0; at < HALVES; ++at) decode_in_loop(codes, first + at, weights[at]);
    }
  }

private:
  static constexpr bool HAS_PAIRS = FORMAT < COVEY_LINES_FP8;
  /* For a line's 32 codes. NVFP4's two scales come in one load. */
  static constexpr int LOADS = FORMAT > COVEY_LINES_FP8 ? 2 : 1;
  static constexpr uint32_t SIGN = 0x8000, MINUS_ZEROS = SIGN << 16 | SIGN;

  const covey_scale_grid &grid_;
  const char *const scales_;
  const int32_t end_;
  uint32_t starts_[2];
  f32 globals_[2] = {1, 1}, most_of_factors_ = is_f16<Element> ? 65504.0F : 0x1.FEp127F;
  uint32_t loaded_[2][LOADS];
  /* Pairs of Elements; what was loaded, for a step that cannot go by pairs; or the bits of f32s,
   * for a format that never does. */
  uint32_t factors_[2][LOADS], addends_[2];
  int goes_by_pairs_ = 0; /* A bool would be packed and unpacked. */

  DEVICE covey_scale_type scale_type() const {
    if (FORMAT == COVEY_LINES_MXFP4) return COVEY_SCALE_E8M0;
    if (FORMAT == COVEY_LINES_NVFP4) return COVEY_SCALE_E4M3;
    if (FORMAT == COVEY_LINES_INT4) return is_f16<Element> ? COVEY_SCALE_F16 : COVEY_SCALE_BF16;
    return grid_.type;
  }

  /* A factor is a scale times what a TinyPair lacks. Returns whether they are all finite and exact,
   * as they are for scales up to 2, or for an int4 under 0.5. */
  DEVICE bool make_pair_factors() {
    constexpr int MANTISSA = MANTISSA_BITS<Element>, RAISE = LEAST_NORMAL<Element>;
    if constexpr (FORMAT == COVEY_LINES_MXFP4) {
      for_each<1>([&](int line, int at) {
        const f32 factor = __uint_as_float((loaded_[line][at] + RAISE) << 23);
        factors_[line][at] = round_pair<Element>(factor, factor);
      });
      return max(loaded_[0][0], loaded_[1][0]) <= 128;
    } else if constexpr (FORMAT == COVEY_LINES_NVFP4) {
      f32 sum = 0;
      for_each<1>([&](int line, int at) {
        const f32 raised = globals_[line] * __uint_as_float((127 + RAISE) << 23);
        const float2 two = decode_two<COVEY_E4M3>(loaded_[line][at], 0);
        factors_[line][at] = round_pair<Element>(two.x * raised, two.y * raised);
        sum += fabsf(two.x * raised) + fabsf(two.y * raised);
      });
      return sum <= most_of_factors_;
    } else {
      constexpr uint32_t ONE = (RAISE + 1) << MANTISSA,
                         MINUS_EIGHT = SIGN | (ONE + (3 << MANTISSA));
      constexpr uint32_t MINUS_RAISING = SIGN | (ONE + (RAISE << MANTISSA));
      for_each<1>([&](int line, int at) {
        addends_[line] = scale_pair<Element>(loaded_[line][at], MINUS_EIGHT, MINUS_ZEROS);
        factors_[line][at] = scale_pair<Element>(addends_[line], MINUS_RAISING, MINUS_ZEROS);
      });
      return max(loaded_[0][0] & (SIGN - 1), loaded_[1][0] & (SIGN - 1)) < ONE - (1 << MANTISSA);
    }
  }

  static DEVICE uint32_t through_floats(const uint32_t *words, int pair, f32 scale) {
    const auto weight_at = [&](int at) {
      constexpr int IN_WORD = 16 / WORDS;
      const float2 two = decode_two<ELEMENT>(words[at / IN_WORD], at % IN_WORD & ~1);
      return (at % 2 ? two.y : two.x) * scale;
    };
    const int low = pair / 4 * 8 + pair % 4;
    return round_pair<Element>(weight_at(low), weight_at(low + 4));
  }

  /* In little code and few registers. Each turn's slice pushes the earlier ones along. */
  DEVICE void decode_in_loop(const Codes &codes, int half, WeightFragments &weights) const {
    f32 scales[2];
    with_conversion(scale_type(), [&](auto value_of) {
      for_each<1>([&](int line, int at) {
        scales[line] =
            value_of(factors_[line][at] >> (FORMAT == COVEY_LINES_NVFP4 ? 8 * half : 0)) *
            globals_[line];
      });
    });
    uint32_t all[16] = {};
#pragma unroll 1
    for (int turn = 0; turn < 4; ++turn) {
#pragma unroll
      for (int at = 4; at < 16; ++at) all[at - 4] = all[at];
#pragma unroll
      for (int at = 0; at < 4; ++at) {
        const uint32_t *words = codes[at % 2].values + 2 * half;
        const uint32_t word = (turn < 2 ? words[0] : words[1]) >> turn % 2 * 8;
        all[12 + at] = through_floats(&word, at / 2, scales[at % 2]);
      }
    }
    memcpy(weights, all, sizeof all);
  }

  template <int IN_LINE, class Work>
  static DEVICE void for_each(Work work) {
#pragma unroll
    for (int at = 0; at < 2 * IN_LINE; ++at) work(at / IN_LINE, at % IN_LINE);
  }

  template <int HALVES, class PairOf>
  static DEVICE void fill(int first, WeightFragments *weights, PairOf pair_of) {
#pragma unroll
    for (int at = 0; at < 16 * HALVES; ++at)
      weights[at / 16][at % 16 / 4][at % 4] = pair_of(at % 2, first + at / 16, at % 16 / 2);
  }
};
