/* Loads and stores through the maps of covey_encode_heads_map. */
#pragma once

#include "kernels/attention/tile.cuh"
#include "kernels/common/barrier.cuh"

constexpr int PANEL_DIM = 64, LINE_BYTES = 128; /* A box holds this much of each row. */

DEVICE const void *map_of(const covey_attention_table &table, int place) {
  return reinterpret_cast<const char *>(&table) + table.maps_at + place * COVEY_TENSOR_MAP_BYTES;
}

/* Tokens of one head, or of a pack of heads, of which TMA takes no more than there are. */
struct MappedTokens {
  const void *map;
  int first, place[2];

  MappedTokens() = default;

  /* For `count` tokens, of which the first is at that address. */
  DEVICE MappedTokens(const covey_attention_table &table, int map_place, uintptr_t address,
                      int64_t token_stride, int count)
      : map(map_of(table, map_place)), first(COVEY_CLIP - count) {
    set_place(address - reinterpret_cast<uintptr_t>(table.map_base) -
              2 * static_cast<uint64_t>(token_stride) * static_cast<uint32_t>(first));
  }

  template <class Heads>
  DEVICE MappedTokens(const covey_attention_table &table, int map_place, MemberHeads<Heads> of,
                      int head, int token, int count)
      : map(map_of(table, map_place)), first(COVEY_CLIP - count) {
    const uint64_t elements = static_cast<uint64_t>(of.offset(0, head)) +
                              static_cast<uint64_t>(int64_t{token} - first) *
                                  static_cast<uint64_t>(of.heads.token_stride);
    set_place(reinterpret_cast<uintptr_t>(of.heads.data) -
              reinterpret_cast<uintptr_t>(table.map_base) + 2 * elements);
  }

  DEVICE void set_place(uint64_t bytes) {
    place[0] = static_cast<int>(bytes / 16 % COVEY_CLIP);
    place[1] = static_cast<int>(bytes / 16 / COVEY_CLIP);
  }

  DEVICE void load_tokens(void *box, int element, int token, uint64_t *landed) const {
    const int32_t corner[] = {element, first + token, place[0], place[1]};
    ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, box, map, corner, landed);
  }

  DEVICE void load_band(void *box, int element, int token, uint64_t *landed) const {
    const int32_t corner[] = {element, 0, first + token, place[0], place[1]};
    ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, box, map, corner, landed);
  }

  DEVICE void store_band(const void *box, int panel, int token) const {
    const int32_t corner[] = {PANEL_DIM * panel, 0, first + token, place[0], place[1]};
    ptx::cp_async_bulk_tensor(ptx::space_global, ptx::space_shared, map, corner, box);
  }
};
