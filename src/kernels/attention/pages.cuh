/* How a kernel finds the row of a paged key. */
#pragma once

#include "kernels/attention/tile.cuh"
#include "kernels/common/faults.cuh"

/* A key's place in the cache. */
struct PageSlot {
  int32_t page, token;
};

/* The keys that a tile sees. No other entry of the table is read. */
struct PagedKeys {
  const covey_attention_table &table;
  int32_t sequence, first_slot, end;

  DEVICE PagedKeys(const covey_attention_table &of, const covey_attention_tile &tile)
      : table(of), sequence(tile.sequence.number), first_slot(tile.sequence.first_key),
        end(tile.keys.end) {}

  DEVICE const covey_paging &paging() const { return *covey_paging_of(&table); }
  DEVICE int64_t page_stride(int which) const {
    return which ? paging().v_stride : paging().k_stride;
  }

  /* A key past the end gets a token of -1. Nothing waits here for the table's entry. */
  DEVICE PageSlot look_up(int key) const {
    const auto slot = static_cast<uint32_t>(first_slot + key);
    const auto entry = static_cast<int32_t>(covey_quotient(slot, paging().page_size));
    if (key >= end) return {0, -1};
    in_global_memory(paging().table);
    return {covey_page_at(&paging(), sequence, entry),
            static_cast<int32_t>(slot) - entry * paging().page_size};
  }

  DEVICE bool is_bad(PageSlot slot) const {
    return slot.token >= 0 && covey_is_bad_page(&paging(), slot.page);
  }

  DEVICE bool has_row(PageSlot slot) const {
    return slot.token >= 0 && !covey_is_bad_page(&paging(), slot.page);
  }

  /* In elements, from the first row of K, or with `which` 1 of V. Without a row it is any number.
   */
  DEVICE uint64_t offset_of(PageSlot slot, int which) const {
    const covey_attention_record &record = *covey_attention_record_at(&table, 0);
    return static_cast<uint32_t>(slot.page) * static_cast<uint64_t>(page_stride(which)) +
           static_cast<uint32_t>(slot.token) *
               static_cast<uint64_t>((which ? record.v : record.k).token_stride);
  }

  DEVICE void report_bad_page() const {
    report_fault(table.error_flag, covey_fault_report(sequence, COVEY_FAULT_PAGE));
  }
};
