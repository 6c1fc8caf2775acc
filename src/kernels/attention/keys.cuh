/* Where a sequence's keys live: in a list member's own arrays, or in a part of a batch's, packed
 * or not; or in pages, and then its first_key is a slot.
 *
 * The tile scheduler gets sequences from read_sequences. Kernels then count keys from a sequence's
 * first, and reach K and V only through TileKeys and MappedKeys, or PagedKeys. Where the backward
 * pass makes keys the rows, the first two serve the queries instead. */
#pragma once

#include "kernels/attention/heads_map.cuh"
#include "kernels/attention/pages.cuh"

/* ---- Finding sequences ---- */

DEVICE void prefetch_packing(const covey_packing &packing) {
  prefetch_offsets(packing.queries, 16 * lane_index());
  prefetch_offsets(packing.keys, 16 * lane_index());
  prefetch_offsets({packing.used_keys.data, packing.keys.count - 1, 0, packing.used_keys.type},
                   16 * lane_index());
}

/* Where a window of sequences starts. */
struct SequenceCursor {
  int32_t sequence, query, key;
};

/* What a packed batch's arrays hold for one sequence. With pages, `keys` is its first slot. */
struct GivenEnds {
  int64_t queries, keys, used;
};

DEVICE bool has_used_keys(const covey_packing &packing, int32_t index) {
  return packing.used_keys.data && index > 0 && index < packing.queries.count;
}

/* All three loads start before any is waited for. */
template <bool IS_PAGED>
DEVICE GivenEnds given_ends(const covey_attention_table &table, int32_t index) {
  const covey_packing &packing = table.packing;
  const covey_indices &used = packing.used_keys;
  const auto first_slot = [&] {
    return has_used_keys(packing, index) ? covey_first_slot_of(covey_paging_of(&table), index - 1)
                                         : 0;
  };
  return {given_end(packing.queries, index),
          IS_PAGED ? first_slot() : given_end(packing.keys, index),
          has_used_keys(packing, index)
              ? covey_index_at(in_global_memory(used.data), used.type, index - 1)
              : 0};
}

/* A value past 32 bits is bad, and needs only to stay in range. */
DEVICE int32_t within(int64_t value, int32_t least, int32_t most) {
  return min(max(static_cast<int32_t>(value), least), most);
}

/* An index as it lies in memory. Nothing waits for the load until it is used. */
struct GivenIndex {
  uint32_t low = 0, high = 0;

  DEVICE void read(bool exists, const void *array, covey_index_type type, int32_t at) {
    /* NOLINTNEXTLINE(*NullPointerArithm): what does not exist is not read */
    const auto *words = static_cast<const uint32_t *>(array) + (type == COVEY_INT64 ? 2 * at : at);
    if (exists) low = in_global_memory(words)[0];
    if (exists && type == COVEY_INT64) high = in_global_memory(words)[1];
  }

  DEVICE uint32_t operator^(GivenIndex other) const {
    return (low ^ other.low) | (high ^ other.high);
  }
};

/* What a packed batch's arrays hold for one sequence, for a thread that reads it alone. */
struct GivenSequence {
  GivenIndex query_start, query_end, key_start, key_end, used;

  GivenSequence() = default;

  /* With pages, keys may reach to the end of the table's row. */
  DEVICE GivenSequence(const covey_attention_table &table, int32_t index) {
    const covey_packing &packing = table.packing;
    const covey_offsets &q = packing.queries, &k = packing.keys;
    if (!q.ends || index >= table.sequences) return;
    const covey_indices starts =
        k.ends ? covey_indices{k.ends, k.type} : covey_paging_of(&table)->first_slots;
    const bool has_end = index < table.sequences - 1, is_sequence = index > 0 && has_end;
    query_end.low = static_cast<uint32_t>(q.limit), key_end.low = static_cast<uint32_t>(k.limit);
    query_start.read(index > 0, q.ends, q.type, index - 1);
    query_end.read(has_end, q.ends, q.type, index);
    key_start.read(is_sequence && starts.data, starts.data, starts.type, index - 1);
    key_end.read(has_end && k.ends, k.ends, k.type, index);
    used.read(is_sequence && packing.used_keys.data, packing.used_keys.data, packing.used_keys.type,
              index - 1);
  }

  DEVICE bool differs_from(const GivenSequence &other) const {
    return (query_start ^ other.query_start) | (query_end ^ other.query_end) |
           (key_start ^ other.key_start) | (key_end ^ other.key_end) | (used ^ other.used);
  }

  /* For the forward pass. Bad values set `is_bad`, and are clamped so that none leaves an array. */
  DEVICE covey_sequence sequence(const covey_attention_table &table, int32_t index,
                                 bool &is_bad) const {
    const covey_packing &packing = table.packing;
    if (index >= table.sequences) return {0, 0, 0, 0, 0};
    if (!packing.queries.ends) {
      const covey_attention_record &record = *covey_attention_record_at(&table, index);
      return {index, 0, record.queries, 0, record.keys};
    }
    const auto clamped = [&](GivenIndex given, int32_t least, int64_t most) {
      const int32_t inside = within(given.low, least, static_cast<int32_t>(most));
      is_bad |= static_cast<uint32_t>(inside) != given.low || given.high != 0;
      return inside;
    };
    const int32_t first_query = clamped(query_start, 0, packing.queries.limit),
                  queries = clamped(query_end, first_query, packing.queries.limit) - first_query;
    const int32_t first_key = clamped(key_start, 0, packing.keys.limit),
                  keys = clamped(key_end, first_key, packing.keys.limit) - first_key;
    const int32_t used_keys = clamped(used, 0, keys);
    if (index == 0 || index == table.sequences - 1) return {0, first_query, queries, 0, 0};
    return {index - 1, first_query, queries, first_key, packing.used_keys.data ? used_keys : keys};
  }
};

/* Lane l's is sequence l of the window. `next` becomes the window after it. */
template <bool IS_PAGED>
DEVICE covey_sequence read_sequences(const covey_attention_table &table, SequenceCursor window,
                                     bool takes_unused, SequenceCursor &next, GivenEnds &given) {
  const int32_t index = window.sequence + lane_index();
  const covey_packing &packing = table.packing;
  next = {window.sequence + 32, 0, 0};
  if (!packing.queries.ends) {
    if (index >= table.sequences) return {0, 0, 0, 0, 0};
    const covey_attention_record &record = *covey_attention_record_at(&table, index);
    return {index, 0, record.queries, 0, record.keys};
  }
  const bool is_sequence = index > 0 && index < packing.queries.count;
  given = given_ends<IS_PAGED>(table, index);
  const covey_group q =
      clamp_groups(given.queries, packing.queries.limit, window.sequence, window.query);
  if constexpr (IS_PAGED) {
    next.query = from_lane(static_cast<int32_t>(q.end), 31);
    const int32_t slots = covey_paging_of(&table)->slots, first = within(given.keys, 0, slots);
    return {is_sequence ? index - 1 : 0, static_cast<int32_t>(q.start),
            static_cast<int32_t>(q.end - q.start), first, within(given.used, 0, slots - first)};
  }
  const covey_group k = clamp_groups(given.keys, packing.keys.limit, window.sequence, window.key);
  int64_t keys = is_sequence ? k.end - k.start : 0;
  if (has_used_keys(packing, index)) keys = min(max(given.used, int64_t{0}), keys);
  next.query = from_lane(static_cast<int32_t>(q.end), 31);
  next.key = from_lane(static_cast<int32_t>(k.end), 31);
  const auto first_query = static_cast<int32_t>(q.start),
             queries = static_cast<int32_t>(q.end - q.start);
  const auto first_key = static_cast<int32_t>(k.start),
             all_keys = static_cast<int32_t>(k.end - k.start), seen = static_cast<int32_t>(keys);
  const int32_t number = is_sequence ? index - 1 : 0;
  if (!table.rows_are_keys) return {number, first_query, queries, first_key, seen};
  if (takes_unused) return {number, first_key + seen, is_sequence ? all_keys - seen : 0, 0, 0};
  return {number, first_key, is_sequence ? seen : all_keys, first_query, is_sequence ? queries : 0};
}

/* The check of a packed batch's offsets and used keys, as faults.cuh takes it. Each pass spoils
 * what it would have written. PIECES is covey_pieces_of the kernel. */
template <class Element, bool IS_FORWARD, int PIECES = 1, bool HAS_REMAINDER = true,
          bool IS_PAGED = false>
struct PackingCheck {
  const covey_attention_table &table;

  DEVICE int64_t count() const { return table.packing.queries.count; }

  /* The call's first pass reports for all. */
  DEVICE uint64_t *error_flag() const { return table.follows ? nullptr : table.error_flag; }

  DEVICE uint64_t report_at(int64_t index) const {
    return IS_PAGED ? covey_paged_report(&table.packing, covey_paging_of(&table), index)
                    : covey_packing_report(&table.packing, index);
  }

  DEVICE void spoil_outputs(NanFiller filler) const {
    const covey_attention_record &record = *covey_attention_record_at(&table, 0);
    const int64_t heads = record.head_sets * record.pack / PIECES;
    const auto fill = [&](const covey_heads_output &to, int dim) {
      constexpr int SIZE = sizeof(Element);
      filler.fill(to.data, SIZE, {heads, SIZE * to.head_stride},
                  {record.queries, SIZE * to.token_stride}, {dim, SIZE * to.dim_stride});
    };
    constexpr int SUM = sizeof(Accumulator<Element>);
    fill(record.out, IS_FORWARD ? record.v_dim : record.dim);
    if constexpr (IS_FORWARD) {
      filler.fill(record.lse.data, SUM, {1, 0}, {heads, SUM * record.lse.row_stride},
                  {record.queries, SUM * record.lse.col_stride});
      if constexpr (HAS_REMAINDER)
        filler.fill(Operands{table, record, 0}.own<char>(&covey_score_arrays::remainder), SUM,
                    {1, 0}, {heads, SUM * int64_t{record.queries}}, {record.queries, SUM});
    } else if (table.rows_are_keys) {
      const covey_backward_record &backward = *covey_backward_of(&record);
      const int64_t pitch = covey_q_sums_pitch(record.dim);
      fill(backward.second_gradient, record.v_dim);
      filler.fill(backward.q_sums, SUM, {1, 0},
                  {heads * backward.column_heads * record.keys, SUM * pitch}, {pitch, SUM});
    }
  }
};

/* ---- Reaching a tile's keys ---- */

/* The keys that a tile sees. */
struct TileKeys {
  const covey_attention_tile &tile;

  /* Key `key` + `at` as a token of the record's arrays. It exists if the tile sees it. */
  DEVICE Row row(int head, int key, int at) const {
    return {tile.sequence.first_key + key + at, head, key + at < tile.keys.end};
  }

  /* The rows of K or V from some key on. */
  template <class Element>
  struct Run {
    const Element *first;
    int64_t stride;
    int count; /* Of those that the tile sees. */
  };

  template <class Element>
  DEVICE Run<Element> run(MemberInput from, int head, int key) const {
    return {from.row_start<const Element>(tile.sequence.first_key + key, head),
            from.heads.token_stride, tile.keys.end - key};
  }

  /* The same keys, for a producer that takes them all in turn. */
  struct Span {
    int first, count;
  };

  DEVICE Span span() const {
    return {tile.sequence.first_key + tile.keys.first, tile.keys.end - tile.keys.first};
  }
};

/* One head's K or V of a tile's keys, for TMA. The map ends at the tile's last key, so the zeros
 * after it keep other rows' NaN out. */
class MappedKeys {
public:
  /* `operand` is COVEY_MAP_K or COVEY_MAP_V. */
  DEVICE MappedKeys(Operands of, int operand, int head, TileKeys::Span keys)
      : tokens(of.table, of.record.maps[operand], of.columns(operand == COVEY_MAP_V), head,
               keys.first, keys.count) {}

  /* Starts loading one panel of a step's keys, from the tile's key number `at` on. */
  DEVICE void load(void *box, int panel, int at, uint64_t *landed) const {
    tokens.load_tokens(box, PANEL_DIM * panel, at, landed);
  }

private:
  MappedTokens tokens;
};
