/* Which keys a warp's rows see, under the causal mask, the window and the key mask. */
#pragma once

#include "kernels/attention/skipping.cuh"
#include "kernels/attention/softmax.cuh"

/* Hides keys from a warp's rows. Few steps need it, so it holds little and works out the rest. */
struct RowMasks {
  const covey_attention_table &table;
  const covey_attention_record &record;
  const covey_attention_tile &tile;
  int band, top;          /* `top` is the warp's first row in the band. */
  bool has_extras = true; /* Whether the kernel has key masks and sinks. */
  bool rows_are_keys = false;
  bool hides_spare_rows = false; /* Those past the sequence's end, which most kernels just drop. */
  bool keeps_own = false;        /* For kernels that have the registers. */
  covey_key_range own[2] = {seen_by(lane_index() / 4), seen_by(lane_index() / 4 + 8)};
  /* The keys that need no hiding from any of the warp's rows. */
  covey_key_range common = {from_lane(own[1].first, 31), common_end()};

  DEVICE int common_end() const {
    int end = from_lane(own[0].end, 0);
    if (hides_spare_rows) end = min(end, from_lane(own[1].end, 31));
    return has_gaps_in_columns() ? 0 : end;
  }

  /* Narrows `common` to what the band's four warps share. Not with hides_spare_rows. */
  DEVICE void keep_common_to_band() {
    common = {warp_uniform(seen_by(63 - top).first),
              has_gaps_in_columns() ? 0 : warp_uniform(seen_by(-top).end)};
  }

  DEVICE Operands operands() const { return {table, record, tile.sequence.number}; }
  DEVICE bool has_gaps_in_columns() const { return has_extras && !rows_are_keys && tile.has_gaps; }

  /* One of the lane's two. */
  DEVICE Row own_row(int half) const {
    return row_of(record, tile, band, top + lane_index() / 4 + 8 * half);
  }

  DEVICE covey_key_range seen_by_own(int half) const {
    return keeps_own ? own[half] : seen_by(lane_index() / 4 + 8 * half);
  }

  DEVICE covey_key_range seen_by(int row) const {
    const int token = row_of(record, tile, band, top + row).token;
    const covey_key_range seen =
        covey_keys_seen(table.mask, tile.sequence.queries, tile.sequence.keys, token);
    return {seen.first,
            hides_spare_rows && token >= tile.sequence.queries ? 0 : min(seen.end, tile.keys.end)};
  }

  /* Where rows are keys, no sum mixes them. So those that the key mask hides are only cleared. */
  DEVICE bool sees_any(int half) const {
    const covey_key_range seen = seen_by_own(half);
    if (seen.end <= (has_extras ? max(seen.first, tile.keys.first) : seen.first)) return false;
    if (__builtin_expect(!has_extras || !rows_are_keys || !tile.has_gaps, true)) return true;
    const Row key = own_row(half);
    return key.exists && KeyMask{table, tile}.shows(key.token);
  }

  /* Multiplies accumulators; but a row that sees nothing becomes 0, even if it held NaN. */
  template <int COUNT, class Accum>
  DEVICE void scale_or_clear(Accum *accum, Accum factor) const {
    const bool sees[2] = {sees_any(0), sees_any(1)};
#pragma unroll
    for (int at = 0; at < COUNT; ++at) accum[at] = sees[half_of(at)] ? factor * accum[at] : 0;
  }

  DEVICE bool all_see(int key, int count) const {
    return key >= common.first && key + count <= common.end;
  }

  /* The scores are those of COUNT * 2 keys from `key` on. For weights, `hidden` is 0. */
  template <int COUNT, class Accum>
  DEVICE void hide(Accum *scores, int key, Accum hidden = MINUS_INFINITY<Accum>) const {
    if (all_see(key, 2 * COUNT)) return;
    if (__builtin_expect(has_gaps_in_columns(), false)) hide_gaps<COUNT>(scores, key, hidden);
    const int own_key = key + lane_index() % 4 * 2;
    const covey_key_range seen[2] = {seen_by_own(0), seen_by_own(1)};
#pragma unroll
    for (int at = 0; at < COUNT; ++at) {
      if (column_of(at) >= seen[half_of(at)].end - own_key) scores[at] = hidden;
    }
    if (key >= common.first) return;
#pragma unroll
    for (int at = 0; at < COUNT; ++at) {
      if (column_of(at) < seen[half_of(at)].first - own_key) scores[at] = hidden;
    }
  }

  template <int COUNT, class Accum>
  DEVICE void hide_gaps(Accum *scores, int key, Accum hidden) const {
#pragma unroll
    for (int first = 0; first < COUNT; first += 16) {
      const int column = key + 2 * first + lane_index();
      const bool shows = column < tile.keys.end && KeyMask{table, tile}.shows(column);
      const uint32_t shown = __ballot_sync(ALL_LANES, shows) >> (lane_index() % 4 * 2);
#pragma unroll
      for (int at = 0; at < min(16, COUNT - first); ++at) {
        if (!(shown >> column_of(at) & 1)) scores[first + at] = hidden;
      }
    }
  }
};

/* In a pass whose rows are keys, the end of those that any query sees. */
DEVICE int end_of_seen_rows(const covey_attention_table &table, const covey_sequence &sequence) {
  int end = sequence.queries;
  if (table.mask.top_left) end = min(end, sequence.keys + table.mask.left);
  return end;
}
