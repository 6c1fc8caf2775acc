/* Where a paged sequence's keys live, and what is bad there. Shared by host and device.
 *
 * A sequence's row of the table strings pages together into slots. Its key j is in slot
 * first + j, where `first` is 0 unless the call has first_slots. */
#ifndef COVEY_ATTENTION_PAGES_H
#define COVEY_ATTENTION_PAGES_H

#include "attention/scores.h"
#include "core/fault.h"

/* A checked covey_pages. */
typedef struct covey_paging {
  const int32_t *table;
  int64_t sequence_stride, entry_stride; /* The table's. */
  int64_t k_stride, v_stride;            /* From page to page, in elements. */
  covey_indices first_slots;             /* Or null. */
  int32_t page_size;                     /* From 1. */
  int32_t pages;                         /* With none, k and v may be null. */
  int32_t slots;                         /* Of a row of the table, up to COVEY_MAX_TOKENS. */
} covey_paging;

COVEY_INLINE int64_t covey_first_slot_of(const covey_paging *paging, int64_t sequence) {
  const covey_indices first = paging->first_slots;
  return first.data ? covey_index_at(first.data, first.type, sequence) : 0;
}

/* The report on a sequence that has `keys` keys from slot `first` on, or 0 if its row holds them.
 */
COVEY_INLINE uint64_t covey_slots_report(const covey_paging *paging, int64_t sequence,
                                         int64_t first, int64_t keys) {
  if ((uint64_t)first > (uint64_t)paging->slots)
    return covey_fault_report(sequence, COVEY_FAULT_FIRST_SLOT);
  const bool fits = (uint64_t)keys <= (uint64_t)(paging->slots - first);
  return fits ? 0 : covey_fault_report(sequence, COVEY_FAULT_PAGED_KEYS);
}

/* The keys that any of a sequence's queries sees. Only the entries that hold these are used: no
 * other entry or slot may change a result or be reported. */
COVEY_INLINE covey_key_range covey_keys_in_use(covey_mask mask, int32_t queries, int32_t keys) {
  covey_key_range range = {covey_keys_seen(mask, queries, keys, 0).first,
                           covey_keys_seen(mask, queries, keys, queries - 1).end};
  if (queries == 0 || range.end < range.first) range.end = range.first;
  return range;
}

/* Entry slot / page_size holds a slot, as its token slot % page_size. It may be any number. */
COVEY_INLINE int32_t covey_page_at(const covey_paging *paging, int64_t sequence, int32_t entry) {
  return paging->table[sequence * paging->sequence_stride + entry * paging->entry_stride];
}

/* Nothing may be read or written through such an entry. If it is used, its sequence is reported
 * with COVEY_FAULT_PAGE, and each row that sees one of its keys becomes NaN. */
COVEY_INLINE bool covey_is_bad_page(const covey_paging *paging, int32_t page) {
  return (uint32_t)page >= (uint32_t)paging->pages;
}

#endif
