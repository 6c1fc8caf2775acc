/* The producer of the sm90 forward kernels for paged keys. TMA brings a step in short boxes where
 * covey_box_keys_of allows. Otherwise the producer's warps copy it row by row. */
#pragma once

#include "kernels/attention/sm90_shared.cuh"

struct alignas(16) RowOfNans {
  uint32_t pairs[covey_attention_shape_of(COVEY_FORWARD, COVEY_SM90_256).dim / 2];

  constexpr RowOfNans() noexcept : pairs() {
    for (uint32_t &pair : pairs) pair = UINT32_MAX;
  }
};

/* It stands in for each key and value of a bad page. */
__device__ const RowOfNans row_of_nans;

/* A loading warp's share of a tile: the same ROWS rows of each step. Turns count the steps in the
 * order of use. Both kinds of loader look pages up ahead, and run as few instructions as they can,
 * since each one slows the consumers. */
template <class Shared>
struct LoaderShare {
  static constexpr int ROWS = Shared::KEYS / Shared::PAGE_LOADERS;
  const PagedKeys pages;
  const int first_key, steps, kv_head, top;

  DEVICE LoaderShare(const covey_attention_table &table, const covey_attention_tile &tile,
                     int loader)
      : pages(table, tile), first_key(tile.keys.first), steps(Shared::steps_of(tile)),
        kv_head(tile.kv_head), top(ROWS * loader) {}

  /* A turn past the last has no keys. */
  DEVICE int key_of(int turn, int row) const {
    const int step = Shared::HAS_MOD ? turn : steps - 1 - turn;
    return turn < steps ? first_key + step * Shared::KEYS + top + row : pages.end;
  }

  DEVICE Operands operands() const {
    return {pages.table, *covey_attention_record_at(&pages.table, 0), 0};
  }

  /* Of a key's row of K, or with `which` 1 of V. */
  DEVICE uintptr_t address_of(PageSlot slot, int which) const {
    if (__builtin_expect(pages.is_bad(slot), false)) {
      pages.report_bad_page();
      return reinterpret_cast<uintptr_t>(&row_of_nans);
    }
    const covey_heads_input &from = operands().columns(which).heads;
    return reinterpret_cast<uintptr_t>(from.data) +
           2 * (pages.offset_of(slot, which) + kv_head * from.head_stride);
  }
};

/* Each lane works out one box, so a batch of them lasts for several turns. */
template <class Shared>
class BoxLoader {
  using Share = LoaderShare<Shared>;
  const Share &share;
  const int box_keys, box_shift; /* A turn has 2^box_shift boxes. */
  PageSlot slot = {}, next;
  MappedTokens boxes[2] = {}; /* The lane's, of K and of V. */

  DEVICE int key_of(int first_turn) const {
    const int lane = lane_index();
    return share.key_of(first_turn + (lane >> box_shift),
                        (lane & ((1 << box_shift) - 1)) * box_keys);
  }

  /* A map ends at the tile's last key. A bad page's box has one row, which whoever sees any of its
   * keys sees too. */
  DEVICE void place_boxes(int first_turn, int which) {
    const Operands operands = share.operands();
    const int left = min(max(share.pages.end - key_of(first_turn), 0), box_keys);
    boxes[which] = {operands.table, operands.record.maps[which ? COVEY_MAP_V : COVEY_MAP_K],
                    share.address_of(slot, which), operands.columns(which).heads.token_stride,
                    share.pages.is_bad(slot) ? 1 : left};
  }

public:
  DEVICE BoxLoader(const Share &of, int keys)
      : share(of), box_keys(keys), box_shift(__ffs(Share::ROWS) - __ffs(keys)),
        next(of.pages.look_up(key_of(0))) {}

  DEVICE void load(int turn, int which, typename Shared::Step &to, uint64_t *landed) {
    const int first_lane = turn << box_shift & 31;
    if (first_lane == 0) {
      if (which == 0) {
        slot = next;
        next = share.pages.look_up(key_of(turn + (32 >> box_shift)));
      }
      place_boxes(turn, which);
    }
    if (elect_one_lane()) {
      expect_bytes(landed, sizeof to / Shared::PAGE_LOADERS);
      ptx::mbarrier_arrive(landed, 31);
    }
    const auto row = static_cast<uint32_t>((lane_index() - first_lane) * box_keys);
    if (row >= Share::ROWS) return;
#pragma unroll
    for (int panel = 0; panel < Shared::PANELS; ++panel)
      boxes[which].load_tokens(to[panel] + (share.top + row) * LINE_BYTES, PANEL_DIM * panel, 0,
                               landed);
  }
};

/* Each lane finds some rows, and eight lanes copy one. */
template <class Shared>
class RowLoader {
  static constexpr int EACH = LoaderShare<Shared>::ROWS / 32;
  const LoaderShare<Shared> &share;
  PageSlot before[EACH] = {}, slots[EACH] = {}, next[EACH];

  DEVICE void look_up(int turn) {
#pragma unroll
    for (int at = 0; at < EACH; ++at)
      next[at] = share.pages.look_up(share.key_of(turn, 32 * at + lane_index()));
  }

public:
  DEVICE explicit RowLoader(const LoaderShare<Shared> &of) : share(of) { look_up(0); }

  /* What lies past the keys or the dim becomes zeros. */
  DEVICE void load(int turn, int which, typename Shared::Step &to, uint64_t *landed) {
    const covey_attention_record &record = share.operands().record;
    const int lane = lane_index(), left = (which ? record.v_dim : record.dim) - lane % 8 * 8;
    if (which == 0) {
#pragma unroll
      for (int at = 0; at < EACH; ++at) before[at] = slots[at], slots[at] = next[at];
      look_up(turn + 1);
    }
    /* Overlapped steps load each V after the next K. */
    const bool lags = Shared::OVERLAPS && which && turn + 1 < share.steps;
#pragma unroll
    for (int at = 0; at < EACH; ++at) {
      const PageSlot slot = lags ? before[at] : slots[at];
      const uintptr_t own = share.address_of(slot, which);
      const uint32_t existing = __ballot_sync(ALL_LANES, slot.token >= 0) >> lane / 8;
      uint32_t copied[Shared::PANELS];
#pragma unroll
      for (int panel = 0; panel < Shared::PANELS; ++panel)
        copied[panel] = opaque(PANEL_DIM * panel < left ? existing : 0);
      const uint32_t first = shared_address(to) + (share.top + 32 * at + lane / 8) * LINE_BYTES +
                             (lane % 8 ^ lane / 8) * 16;
#pragma unroll
      for (int four = 0; four < 32; four += 4) {
        const char *start =
            reinterpret_cast<const char *>(from_lane(own, four + lane / 8)) + lane % 8 * 16;
#pragma unroll
        for (int panel = 0; panel < Shared::PANELS; ++panel)
          copy_async_if<16>(copied[panel] & 1U << four,
                            (first ^ four % 8 * 16) + (four + panel * Shared::KEYS) * LINE_BYTES,
                            start + panel * LINE_BYTES);
      }
    }
    ptx::cp_async_mbarrier_arrive_noinc(landed);
  }
};
