/* The fast way to a bias or a mask whose keys come in aligned 16 bytes. Each warp copies its own
 * part of the next step into shared memory while it works on this one. */
#pragma once

#include "kernels/attention/score_mod.cuh"

/* `Value` is a 16-bit float, or uint8_t for a mask. A warp's part is 16 rows by KEYS columns, in
 * chunks of 16 bytes. Those swap places, so that neither copies nor reads meet in a bank. */
template <class Value, int KEYS, bool ROWS_ARE_KEYS>
struct StagedBias {
  static constexpr int SIZE = sizeof(Value), CHUNK = 16 / SIZE;
  uint32_t address;

  /* Where rows are queries, for a chunk of a row; and otherwise for a chunk of a column. */
  DEVICE uint32_t place(int line, int chunk) const {
    if constexpr (!ROWS_ARE_KEYS) return address + 256 * chunk + 16 * (line ^ chunk % 4 * 2);
    return address + 16 * SIZE * line + (SIZE == 2 ? 16 * (chunk ^ line / 4 % 2) : 0);
  }

  static DEVICE int bytes_within(int keys_left) { return SIZE * min(max(keys_left, 0), CHUNK); }

  /* For the step from column `key` on. */
  DEVICE void start_copying(const ScoreMod<f32> &mod, int key) const {
    const RowMasks &rows = mod.rows;
    const covey_score_array &bias = rows.operands().arrays().bias;
    const auto *data = static_cast<const Value *>(bias.data);
    const int lane = lane_index();
    if constexpr (ROWS_ARE_KEYS) {
      constexpr int LINES = 32 / SIZE;
      const int line = lane / SIZE, chunk = lane % SIZE;
      const Row first = row_of(rows.record, rows.tile, rows.band, rows.top + chunk * CHUNK);
      const int bytes = bytes_within(rows.tile.sequence.queries - first.token);
      const int left = rows.tile.keys.end - key - line;
      const Value *from = data + mod.bias_offset({bytes ? first.token : 0}, key + line);
#pragma unroll
      for (int at = 0; at < KEYS; at += LINES, from += LINES * bias.column_stride)
        copy_async(place(line, chunk) + 16 * SIZE * at, from, at < left ? bytes : 0);
    } else {
      const int chunk = lane % 4, left = rows.tile.keys.end - key - chunk * CHUNK;
      if (chunk * CHUNK >= KEYS) return;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Value *from = data + mod.bias_offset(rows.own_row(half), 0) + key + chunk * CHUNK;
#pragma unroll
        for (int at = 0; at < KEYS; at += 4 * CHUNK) {
          copy_async(place(lane / 4, chunk) + 128 * half + 16 * SIZE * at, from + at,
                     bytes_within(left - at));
        }
      }
    }
  }

  /* Once the copies have landed. */
  DEVICE void scale_and_bias(f32 *scores, f32 factor) const {
    const int lane = lane_index();
#pragma unroll
    for (int first = 0; first < KEYS / 2; first += 8) {
      Value values[8];
      if constexpr (SIZE == 2) {
        uint32_t pairs[4];
        load_matrices<ROWS_ARE_KEYS>(
            pairs, ROWS_ARE_KEYS
                       ? place(lane / 16 * 8 + lane % 8, lane / 8 % 2) + 64 * first
                       : place(lane % 16, first / 4 % 4 + lane / 16) + 1024 * (first / 16));
        memcpy(values, pairs, sizeof values);
      } else {
#pragma unroll
        for (int at = 0; at < 8; ++at) {
          const int row = lane / 4 + 8 * half_of(at), column = lane % 4 * 2 + column_of(at);
          values[at] = load_shared<Value>(ROWS_ARE_KEYS ? place(2 * first + column, 0) + row
                                                        : place(row, first / 8) + column);
        }
      }
#pragma unroll
      for (int at = 0; at < 8; ++at)
        scores[first + at] = biased(scores[first + at], factor, values[at]);
    }
  }
};
