/* How the decode kernel shares its work out, and what it leaves for the kernel that merges. Shared
 * by host and device.
 *
 * All tiles are laid end to end, each as long as its keys, and that line is cut into equal shares.
 * So a tile is split by its own length, and a block holds parts of at most two split tiles. A share
 * belongs to a team, whose blocks take the same keys of neighbouring heads at the same time: those
 * usually lie side by side in memory. */
#ifndef COVEY_ATTENTION_DECODE_SCHEDULE_H
#define COVEY_ATTENTION_DECODE_SCHEDULE_H

#include "attention/schedule.h"

enum {
  COVEY_DECODE_PIECE = 128,           /* The elements of a row that one warp accumulates. */
  COVEY_DECODE_STEP_BYTES = 16 << 10, /* Of K, and again of V. */
  COVEY_UNITS_OF_STEP = 4,            /* The line's unit of length. */
  COVEY_UNITS_TO_START = 4,           /* What a tile costs besides its keys. */
  COVEY_LEAST_SHARE = 4,              /* A shorter one would not pay for merging it. */
  COVEY_MERGE_THREADS = 128,
  COVEY_DECODE_STAGES = 2,
  /* Where no tile is split and queries take little room, this many blocks fit a multiprocessor. */
  COVEY_CROWDED_BLOCKS = 3,
  COVEY_CROWDED_QUERY_BYTES = 4 << 10,
  COVEY_CROWDED_SHARED_BYTES =
      2 * COVEY_DECODE_STAGES * COVEY_DECODE_STEP_BYTES + COVEY_CROWDED_QUERY_BYTES
};

/* The power of two that `value` rounds up to, as an exponent. */
COVEY_INLINE int covey_shift_for(int32_t value) {
#ifdef __CUDA_ARCH__
  return value > 1 ? 32 - __clz(value - 1) : 0;
#else
  return value > 1 ? 32 - __builtin_clz((uint32_t)value - 1) : 0;
#endif
}

/* Rows of Q, K and V all take 2^pitch_shift bytes of shared memory. Those of V have 2^piece_shift
 * pieces, which leaves fewer warps for a tile's rows. */
typedef struct covey_decode_shape {
  int pitch_shift, piece_shift;
  int rows, step_keys;
} covey_decode_shape;

COVEY_INLINE covey_decode_shape covey_decode_shape_of(int width_shift, int size) {
  static_assert(COVEY_DECODE_PIECE == 1 << 7,
                "it is as many elements as the least pitch has bytes");
  const int pitch_shift = width_shift + size / 2 > 7 ? width_shift + size / 2 : 7;
  const int piece_shift = width_shift > 7 ? width_shift - 7 : 0;
  /* NOLINTNEXTLINE(*BitwiseShift): a dim is at most 2^9 */
  const int rows = COVEY_BAND_ROWS >> piece_shift;
  const covey_decode_shape shape = {pitch_shift, piece_shift, rows,
                                    COVEY_DECODE_STEP_BYTES >> pitch_shift};
  return shape;
}

/* It lies where a table's maps would. */
typedef struct covey_decode_plan {
  struct covey_block_scratch *scratch; /* For each block; or null if no tile is split. */
  int64_t share;                       /* In units; or 0, and then the device works it out. */
  uint32_t team, teams;                /* A team's blocks divide every record's head_sets. */
  bool is_crowded; /* Then blocks get less shared memory, so that more share a multiprocessor. */
  /* Whether the stream's next kernel may start before the merging does. That hides its start, but
   * its loads and its uneven placing cost a longer call more. */
  bool is_brief;
} covey_decode_plan;

COVEY_INLINE const covey_decode_plan *covey_decode_plan_of(const covey_attention_table *table) {
  return (const covey_decode_plan *)((const char *)table + table->maps_at);
}

/* A sequence's stretch of the line. */
typedef struct covey_decode_stretch {
  covey_key_range keys; /* What its tiles see together. */
  int32_t unit_keys;
  uint32_t tiles, length; /* A team has that many tiles, each that many units long. */
} covey_decode_stretch;

COVEY_INLINE covey_decode_stretch covey_decode_stretch_of(const covey_attention_record *record,
                                                          covey_mask mask, covey_sequence s,
                                                          int size, uint32_t team) {
  const covey_key_range keys = covey_keys_in_use(mask, s.queries, s.keys);
  const int32_t unit_keys =
      covey_decode_shape_of(record->width_shift, size).step_keys / COVEY_UNITS_OF_STEP;
  const bool is_taken = record->decoded_queries == 0 || covey_is_left_to_decode(record, s);
  const covey_decode_stretch stretch = {
      keys, unit_keys,
      is_taken ? (s.queries <= record->band_tokens ? s.queries > 0
                                                   : covey_query_tiles(record, 1, s.queries)) *
                     covey_quotient((uint32_t)record->head_sets, team)
               : 0,
      covey_quotient((uint32_t)(keys.end - keys.first + unit_keys - 1), (uint32_t)unit_keys) +
          COVEY_UNITS_TO_START};
  return stretch;
}

/* Where a tile's rows go. Each pointer is to its first row, and lse and remainder may be null. */
typedef struct covey_decoded_rows {
  covey_heads_output out;
  covey_output lse;
  float *remainder;
  int32_t remainder_stride; /* From head to head. */
  int32_t rows, pack, v_dim;
} covey_decoded_rows;

/* A block's part of a tile. */
typedef struct __attribute__((aligned(16))) covey_decoded_part {
  covey_decoded_rows to;
  uint32_t number, parts;
} covey_decoded_part;

/* A part's sums have a line for each row: its largest score, its total, two gaps, and v_dim sums,
 * which come in fours, and one four at least. */
enum { COVEY_SUMS_HEAD = 4 };

COVEY_INLINE int32_t covey_sums_pitch(int32_t v_dim) {
  return COVEY_SUMS_HEAD + (v_dim > 4 ? (v_dim + 3) / 4 * 4 : 4);
}

typedef struct covey_block_scratch {
  /* The part that the block's share begins with. Unless its number is 0, the block of the merging
   * kernel that has the same index helps to merge that tile. */
  covey_decoded_part first;
  /* For a later part of a tile, and for a first one. */
  float sums[2][COVEY_BAND_ROWS * (COVEY_SUMS_HEAD + COVEY_DECODE_PIECE)];
} covey_block_scratch;

#endif
