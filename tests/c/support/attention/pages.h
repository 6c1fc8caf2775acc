/* A packed batch whose keys the library gets in pages. The batch keeps its own k and v, which are
 * filled and judged as ever, and the pages get copies of the keys that some query sees. */
#ifndef TESTS_ATTENTION_PAGES_H
#define TESTS_ATTENTION_PAGES_H

#include "support/attention/call.h"

typedef struct paging_plan {
  int64_t size;
  int64_t spare_pages, spare_entries;
  layout_style style;
  bool is_dense;
  int shared_percent; /* Of the sequences start with pages of the one before. */
} paging_plan;

/* Before attention_commit, once the offsets, used_keys, first_slots and options are set. The pages
 * are shuffled, and the unused entries get junk. */
void pages_lay_out(attention_call *call, rng *r, const paging_plan *plan);

/* The entries of a sequence's row that are used. */
typedef struct entry_range {
  int64_t first, end;
} entry_range;

entry_range pages_used_by(const attention_call *call, int64_t sequence);

static inline int32_t *pages_entry(const attention_call *call, int64_t sequence, int64_t entry) {
  return &call->pages.entries[sequence * call->pages.table.cols + entry];
}

/* attention_cut's part: writes the table, and turns the call's record into a paged one. */
void pages_describe(attention_call *call, covey_indices first_slots);

/* Copies the keys into the pages, as attention_fill does at its end. */
void pages_fill(const attention_call *call);

#endif
