/* The fast way to a bias or a mask on sm90: TMA loads each step's part into a slot of shared
 * memory. A line of a box belongs to one query, and has 64 keys of a bias or 128 of a mask. */
#pragma once

#include "kernels/attention/heads_map.cuh"
#include "kernels/attention/score_mod.cuh"

template <int KEYS, bool ROWS_ARE_KEYS>
struct BiasSlot {
  static constexpr int LINES = ROWS_ARE_KEYS ? KEYS : int{COVEY_BAND_ROWS},
                       BOX_BYTES = LINES * LINE_BYTES;
  static constexpr int BOXES =
      ROWS_ARE_KEYS ? 1 : (KEYS + PANEL_DIM - 1) / PANEL_DIM; /* Of a band. */
  static constexpr int BAND_BYTES = BOXES * BOX_BYTES, BYTES = 2 * BAND_BYTES;

  /* One head's bias for a tile, for the producer. */
  class Source {
  public:
    DEVICE Source(Operands of, const covey_attention_tile &tile, int head)
        : halving(of.arrays().bias_dtype == COVEY_DTYPE_DEFAULT),
          first_key(ROWS_ARE_KEYS ? tile.token : tile.keys.first),
          queries(of.table, of.arrays().bias_map,
                  MemberInput{of.arrays().mapped_bias, of.arrays().mapped_member_stride, of.member},
                  head, ROWS_ARE_KEYS ? tile.keys.first : tile.token,
                  ROWS_ARE_KEYS ? tile.keys.end - tile.keys.first
                                : tile.sequence.queries - tile.token) {}

    DEVICE void load(char *slot, int step, uint64_t *landed) const {
      const int boxes = halving ? 1 : BOXES;
      expect_bytes(landed, 2 * boxes * BOX_BYTES);
#pragma unroll
      for (int band = 0; band < 2; ++band) {
        const int row = band * COVEY_BAND_ROWS, column = step * KEYS;
        const int element = (first_key + (ROWS_ARE_KEYS ? row : column)) >> halving;
#pragma unroll
        for (int box = 0; box < BOXES; ++box) {
          if (box < boxes)
            queries.load_tokens(slot + band * BAND_BYTES + box * BOX_BYTES,
                                element + box * PANEL_DIM, ROWS_ARE_KEYS ? column : row, landed);
        }
      }
    }

  private:
    int halving, first_key;
    MappedTokens queries;
  };

  /* A box must start at an aligned 16 bytes. */
  static constexpr int KEYS_ALIGNMENT = 16;

  /* Starts a tile's keys early enough for that. */
  static DEVICE void align(Operands of, covey_attention_tile &tile) {
    if (!ROWS_ARE_KEYS && of.arrays().mapped_bias.data && tile.keys.end > tile.keys.first)
      tile.keys.first -= tile.keys.first % KEYS_ALIGNMENT;
  }

  /* Only a key mask can undo the alignment. */
  static DEVICE bool serves(Operands of, const covey_attention_tile &tile) {
    return of.arrays().mapped_bias.data && (ROWS_ARE_KEYS || tile.keys.first % KEYS_ALIGNMENT == 0);
  }

  /* For a consumer warp, whose rows start at `top` in the band that has the boxes at `address`.
   * `Value` is a 16-bit float, or uint8_t for a mask. */
  template <class Value>
  static DEVICE void scale_and_bias(f32 *scores, f32 factor, uint32_t address, int top) {
    const int lane = lane_index();
    const auto place = [&](int line, int chunk) {
      return address + line * LINE_BYTES + (chunk ^ line % 8) * 16;
    };
#pragma unroll
    for (int sixteen = 0; sixteen < KEYS / 16; ++sixteen) {
      const int along = ROWS_ARE_KEYS ? 16 * sixteen * LINE_BYTES : 0;
      cuda::std::conditional_t<sizeof(Value) == 2, f32, Value> values[8];
      if constexpr (sizeof(Value) == 2) {
        uint32_t pairs[4];
        load_matrices<ROWS_ARE_KEYS>(
            pairs, ROWS_ARE_KEYS ? place(lane / 16 * 8 + lane % 8, top / 8 + lane / 8 % 2) + along
                                 : place(lane % 16, sixteen % 4 * 2 + lane / 16) +
                                       top * LINE_BYTES + sixteen / 4 * BOX_BYTES);
#pragma unroll
        for (int at = 0; at < 4; ++at) widen_pair<Value>(pairs[at], values + 2 * at);
      } else if constexpr (ROWS_ARE_KEYS) {
#pragma unroll
        for (int at = 0; at < 8; ++at) {
          values[at] = load_shared<Value>(place(lane % 4 * 2 + at % 2, top / 16) + lane / 4 +
                                          along + at / 4 * 8 * LINE_BYTES + 8 * half_of(at));
        }
      } else {
#pragma unroll
        for (int at = 0; at < 8; at += 2) {
          const auto pair =
              load_shared<uchar2>(place(lane / 4, sixteen) + lane % 4 * 2 +
                                  (top + 8 * half_of(at)) * LINE_BYTES + column_of(at));
          values[at] = pair.x, values[at + 1] = pair.y;
        }
      }
#pragma unroll
      for (int at = 0; at < 8; ++at)
        scores[8 * sixteen + at] = biased(scores[8 * sixteen + at], factor, values[at]);
    }
  }
};
