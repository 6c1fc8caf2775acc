/* How a tile leaves out keys that masks hide. A key mask narrows its range of keys, and a bias's
 * summary takes steps out of that range. A whole warp works out both, on a tile in shared memory.
 */
#pragma once

#include "kernels/attention/tile.cuh"

/* ---- The key mask ---- */

/* A member's row of it. */
struct KeyMask {
  const covey_attention_table &table;
  const covey_attention_tile &tile;

  /* A batch has one record. */
  DEVICE const covey_input &array() const {
    return covey_arrays_after(&table, covey_attention_record_at(&table, 0))->key_mask;
  }

  DEVICE const uint8_t *byte_of(int key) const {
    const covey_input &mask = array();
    return in_global_memory(static_cast<const uint8_t *>(mask.data) +
                            tile.sequence.number * mask.row_stride + key * mask.col_stride);
  }

  DEVICE bool shows(int key) const { return *byte_of(key) != 0; }

  struct Shown {
    int first = COVEY_ALL_KEYS, end = 0, count = 0;

    /* For the four keys from `key` on. */
    DEVICE void add(uint32_t bytes, int key) {
      const auto flags = static_cast<int>(__vsetne4(bytes, 0));
      if (!flags) return;
      first = min(first, key + (__ffs(flags) - 1) / 8);
      end = max(end, key + 4 - __clz(flags) / 8);
      count += __popc(flags);
    }
  };

  /* Bytes go 16 at a time, but for those at the ends that no aligned 16 within the range hold. */
  DEVICE Shown shown_among(covey_key_range keys) const {
    const int count = keys.end - keys.first;
    const auto to_aligned =
        static_cast<int>(-reinterpret_cast<uintptr_t>(byte_of(keys.first)) % 16);
    const int head = array().col_stride == 1 ? min(to_aligned, count) : count;
    const int body = (count - head) / 16 * 16;
    Shown own;
    const auto *chunks = reinterpret_cast<const uint4 *>(byte_of(keys.first + head));
#pragma unroll 1
    for (int at = 16 * lane_index(); at < body; at += 16 * 32) {
      const uint4 chunk = chunks[at / 16];
      const uint32_t words[] = {chunk.x, chunk.y, chunk.z, chunk.w};
#pragma unroll
      for (int word = 0; word < 4; ++word) own.add(words[word], keys.first + head + at + 4 * word);
    }
#pragma unroll 1
    for (int at = lane_index(); at < count - body; at += 32) {
      const int key = keys.first + (at < head ? at : at + body);
      own.add(*byte_of(key), key);
    }
    return {static_cast<int>(__reduce_min_sync(ALL_LANES, own.first)),
            static_cast<int>(__reduce_max_sync(ALL_LANES, own.end)),
            static_cast<int>(__reduce_add_sync(ALL_LANES, own.count))};
  }
};

/* The tokens of a tile of `bands`. */
DEVICE covey_key_range tokens_of(const covey_attention_record &record,
                                 const covey_attention_tile &tile, int bands) {
  return {tile.token, min(tile.token + bands * record.band_tokens, tile.sequence.queries)};
}

/* All lanes have read what it changes, and will then see the change. */
template <class Change>
DEVICE void change_in_first_lane(Change change) {
  __syncwarp();
  if (lane_index() == 0) change();
  __syncwarp();
}

DEVICE void apply_key_mask(const covey_attention_table &table, covey_attention_tile &tile,
                           int bands, bool rows_are_keys) {
  const covey_key_range keys =
      rows_are_keys ? tokens_of(record_of(table, tile.sequence), tile, bands) : tile.keys;
  const KeyMask::Shown shown = KeyMask{table, tile}.shown_among(keys);
  change_in_first_lane([&] {
    if (shown.count == 0) {
      tile.keys.end = tile.keys.first;
    } else if (rows_are_keys) {
      /* Queries that see only padding may be padding too, and hold NaN. */
      tile.keys =
          covey_keys_of_tokens(table.mask, tile.sequence, shown.first, shown.end - shown.first);
      tile.has_gaps = shown.count < keys.end - keys.first;
    } else {
      tile.keys = {shown.first, shown.end};
      tile.has_gaps = shown.count < shown.end - shown.first;
    }
  });
}

/* ---- The summary of a bias ---- */

/* Which of a tile's steps show any key, and which the bias changes. A bit stands for 2^shift. */
struct StepMap {
  uint64_t shown, changed;
  int shift;

  /* One bit stands for all steps. */
  static DEVICE StepMap all(bool are_changed) { return {1, are_changed, 30}; }

  /* The first shown step from `step` on, or a number past the last. */
  DEVICE int next(int step) const {
    const int bit = step >> shift;
    const uint64_t rest = bit < 64 ? shown >> bit : 0;
    if (rest & 1) return step;
    return rest ? (bit + __ffsll(static_cast<int64_t>(rest)) - 1) << shift : COVEY_ALL_KEYS;
  }

  DEVICE bool changes(int step) const { return changed >> (step >> shift) & 1; }
};

/* In its place, for the kernels that take no bias. */
struct AllSteps {
  static DEVICE int next(int step) { return step; }
};

/* The flags of all blocks that meet these heads, rows and columns, none of which is empty. */
DEVICE int summary_of(Operands operands, covey_key_range heads, covey_key_range rows,
                      covey_key_range columns) {
  const covey_score_array &summary = operands.arrays().summary;
  const auto blocks = [](covey_key_range range, int64_t stride) {
    return stride ? covey_key_range{range.first / COVEY_SUMMARY_SIDE,
                                    (range.end - 1) / COVEY_SUMMARY_SIDE + 1}
                  : covey_key_range{0, 1};
  };
  if (!summary.head_stride) heads = {0, 1};
  rows = blocks(rows, summary.row_stride);
  columns = blocks(columns, summary.column_stride);
  int flags = 0;
#pragma unroll 1
  for (int head = heads.first; head < heads.end; ++head) {
#pragma unroll 1
    for (int row = rows.first; row < rows.end; ++row) {
      const uint8_t *line = in_global_memory(static_cast<const uint8_t *>(summary.data) +
                                             operands.member * summary.member_stride +
                                             head * summary.head_stride + row * summary.row_stride);
#pragma unroll 1
      for (int column = columns.first; column < columns.end; ++column)
        flags |= line[column * summary.column_stride];
    }
  }
  return flags;
}

/* For steps of KEYS. The first is taken if none shows anything. PIECES is covey_pieces_of the
 * kernel. */
template <int KEYS, int PIECES = 1>
DEVICE StepMap map_steps(const covey_attention_table &table, const covey_attention_tile &tile,
                         int bands, bool rows_are_keys) {
  const Operands operands = operands_of(table, tile.sequence);
  const int count = tile.keys.end - tile.keys.first;
  if (!table.arrays_at || !operands.arrays().bias.data || count == 0) return StepMap::all(false);
  if (!operands.arrays().summary.data) return StepMap::all(true);

  const int group = rows_are_keys ? operands.backward().column_heads : operands.record.pack;
  const int head = rows_are_keys ? tile.kv_head / PIECES * group : tile.head;
  StepMap map = {0, 0, 32 - __clz((count - 1) / KEYS / 64)};
#pragma unroll 1
  for (int bit = 0; bit < 64 && (bit * KEYS << map.shift) < count; bit += 32) {
    const int first = tile.keys.first + ((bit + lane_index()) * KEYS << map.shift);
    const int flags =
        first < tile.keys.end
            ? summary_of(operands, {head, head + group}, tokens_of(operands.record, tile, bands),
                         {first, min(first + (KEYS << map.shift), tile.keys.end)})
            : 0;
    map.shown |= uint64_t{__ballot_sync(ALL_LANES, flags & COVEY_BLOCK_SHOWS)} << bit;
    map.changed |= uint64_t{__ballot_sync(ALL_LANES, flags & COVEY_BLOCK_CHANGES)} << bit;
  }
  if (!map.shown) map.shown = 1;
  return map;
}
