/* The bias, ALiBi and dropout, on a lane's values of one step. The generic kernels and the sm90
 * score_mod ones share this, so any two passes round a score alike. */
#pragma once

#include "kernels/attention/row_masks.cuh"

/* Never fused with a sum that follows. */
DEVICE f32 rounded_product(f32 a, f32 b) { return __fmul_rn(a, b); }
DEVICE f64 rounded_product(f64 a, f64 b) { return __dmul_rn(a, b); }

/* Calls work(Value()) for the type of a bias's elements, which for a mask is uint8_t. */
template <bool MAY_BE_F64 = true, class Work>
DEVICE void with_bias_value(covey_dtype dtype, Work work) {
  if (dtype == COVEY_DTYPE_DEFAULT) {
    work(uint8_t());
  } else if constexpr (MAY_BE_F64) {
    with_element(dtype, work);
  } else {
    with_element_of<f32>(dtype, work);
  }
}

/* factor * product, with a bias's or a mask's value applied. */
template <class Accum, class Value>
DEVICE Accum biased(Accum product, Accum factor, Value value) {
  if constexpr (sizeof(Value) == 1) {
    return value ? product * factor : MINUS_INFINITY<Accum>;
  } else {
    auto bias = static_cast<Accumulator<Value>>(value);
    if constexpr (sizeof(Value) > sizeof(Accum)) { /* A finite bias stays finite. */
      if (isfinite(bias)) bias = fmin(fmax(bias, f64{-FLT_MAX}), f64{FLT_MAX});
    }
    return fma(product, factor, static_cast<Accum>(bias));
  }
}

template <int COUNT, class Accum>
DEVICE void scale_products(Accum *scores, Accum factor) {
#pragma unroll
  for (int at = 0; at < COUNT; ++at) scores[at] = rounded_product(scores[at], factor);
}

DEVICE uint64_t dropout_state_of(Operands operands) {
  const covey_score_arrays &arrays = operands.arrays();
  return covey_dropout_state(&arrays.dropout,
                             operands.table.record_bytes ? arrays.index : operands.member);
}

/* It holds nothing of its own, since the kernels have few registers to spare. */
template <class Accum>
struct ScoreMod {
  const RowMasks &rows;
  int column_head; /* Where the rows are keys. */

  DEVICE const covey_score_arrays &arrays() const { return rows.operands().arrays(); }
  DEVICE int head_of(Row row) const { return rows.rows_are_keys ? column_head : row.head; }

  /* In elements. Spare rows get the last one's. */
  DEVICE int64_t bias_offset(Row row, int column) const {
    const covey_score_array &bias = arrays().bias;
    return rows.tile.sequence.number * bias.member_stride + head_of(row) * bias.head_stride +
           min(row.token, rows.tile.sequence.queries - 1) * bias.row_stride +
           column * bias.column_stride;
  }

  /* Reads each value where it lies, whatever the dtype and strides. */
  template <int COUNT, bool MAY_BE_F64 = true>
  DEVICE void add_bias(Accum *scores, int key) const {
    const covey_score_array &bias = arrays().bias;
    const int column = key + lane_index() % 4 * 2, left = rows.tile.keys.end - column;
    with_bias_value<MAY_BE_F64>(arrays().bias_dtype, [&](auto none) {
      using Value = decltype(none);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Value *from =
            static_cast<const Value *>(bias.data) + bias_offset(rows.own_row(half), column);
#pragma unroll
        for (int at = 0; at < COUNT; ++at) {
          if (half_of(at) != half) continue;
          scores[at] =
              biased(scores[at], Accum(1), column_of(at) < left ? *in_global_memory(from) : none);
          from += (at % 2 ? 7 : 1) * bias.column_stride;
          asm volatile("" : "+l"(from)); /* Or each multiple of the stride takes a register. */
        }
      }
    });
  }

  template <int COUNT>
  DEVICE void add_alibi(Accum *scores, int key) const {
    const covey_sequence &sequence = rows.tile.sequence;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Row row = rows.own_row(half);
      const Accum slope = rows.operands().of_head(&covey_score_arrays::slopes,
                                                  arrays().slopes_dtype, head_of(row), Accum(0));
      const auto distance = static_cast<Accum>(
          covey_place_of(rows.table.mask, sequence.queries, sequence.keys, row.token) - key -
          lane_index() % 4 * 2);
#pragma unroll
      for (int at = 0; at < COUNT; ++at) {
        if (half_of(at) == half)
          scores[at] = fma(-slope, fabs(distance - Accum(column_of(at))), scores[at]);
      }
    }
  }

  DEVICE bool drops() const { return arrays().dropout.threshold != 0; }
  DEVICE Accum gain() const { return static_cast<Accum>(arrays().dropout.gain); }

  /* What dropout needs of the lane's rows, which holds for a whole tile. */
  struct alignas(16) RowWords {
    uint64_t state;
    uint32_t words[2];
  };

  DEVICE RowWords row_words(uint64_t state) const {
    const auto word = [&](Row row) {
      return covey_dropout_word(state, rows.rows_are_keys ? COVEY_HEAD_OF_KEYS : row.head,
                                row.token);
    };
    return {state, {word(rows.own_row(0)), word(rows.own_row(1))}};
  }

  /* Calls use(at, whether its weight is kept) for each of COUNT values. */
  template <int COUNT, class Use>
  DEVICE void draw(int key, const RowWords &own, Use use) const {
    const uint32_t threshold = arrays().dropout.threshold;
    const int lane = lane_index();
#pragma unroll
    for (int first = 0; first < COUNT; first += 16) {
      const uint32_t word = covey_dropout_word(
          own.state, rows.rows_are_keys ? column_head : COVEY_HEAD_OF_KEYS, key + 2 * first + lane);
#pragma unroll
      for (int at = 0; at < min(16, COUNT); ++at) {
        if (half_of(at)) continue;
        const uint32_t column_word = __shfl_sync(ALL_LANES, word, lane % 4 * 2 + column_of(at));
#pragma unroll
        for (int half = 0; half < 2; ++half)
          use(first + at + 2 * half, covey_dropout_keeps(threshold, own.words[half], column_word));
      }
    }
  }

  /* Clears the values whose weights are dropped. */
  template <int COUNT>
  DEVICE void drop(Accum *values, int key, const RowWords &own) const {
    draw<COUNT>(key, own, [&](int at, bool keeps) { values[at] = keeps ? values[at] : 0; });
  }
};
