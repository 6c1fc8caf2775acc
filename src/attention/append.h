/* A checked append, as rows to be copied, and what is bad in it. Shared by host and device. */
#ifndef COVEY_ATTENTION_APPEND_H
#define COVEY_ATTENTION_APPEND_H

#include "attention/pages.h"

enum { COVEY_APPEND_THREADS = 128 };

typedef struct covey_append {
  covey_append_problem problem; /* Without q_out it has no heads. Its rotary's dtype is set. */
  covey_paging paging;
  covey_dtype dtype;
  uint64_t *error_flag; /* For a GPU. */
} covey_append;

/* Of each sequence: those of k, of v and of q. There is one at least, to write its numbers. */
COVEY_INLINE int64_t covey_append_rows(const covey_append_problem *p) {
  const int64_t rows = 2 * p->tokens * p->kv_heads + p->queries * p->heads;
  return rows > 0 ? rows : 1;
}

typedef struct covey_append_slots {
  int64_t first, end; /* Before the append. */
  uint64_t report;    /* 0 if both are good. */
} covey_append_slots;

/* How many positions a sequence's rotation reads, from its `end` on. */
COVEY_INLINE int64_t covey_rotated_positions(const covey_append_problem *p) {
  const int64_t queries =
      p->heads == 0 ? 0 : (p->rotary.queries_advance ? p->queries : p->queries > 0);
  return p->rotary.dim == 0 ? 0 : (queries > p->tokens ? queries : p->tokens);
}

COVEY_INLINE covey_append_slots covey_append_slots_of(const covey_append *a, int64_t sequence) {
  const covey_append_problem *p = &a->problem;
  const int64_t first = covey_first_slot_of(&a->paging, sequence);
  const int64_t end = p->ends.data ? covey_index_at(p->ends.data, p->ends.type, sequence) : p->end;
  const int64_t positions = covey_rotated_positions(p);
  int fault = 0;
  if (positions > 0 && end > p->rotary.positions - positions) fault = COVEY_FAULT_APPEND_POSITION;
  if (first < 0 || first > end) fault = COVEY_FAULT_APPEND_FIRST;
  if (end < 0 || end > a->paging.slots - p->tokens) fault = COVEY_FAULT_APPEND_END;
  const covey_append_slots slots = {first, end, fault ? covey_fault_report(sequence, fault) : 0};
  return slots;
}

/* What attention needs to know of a sequence. The caller writes q_offsets[0]. */
COVEY_INLINE void covey_write_append_numbers(const covey_append_problem *p, int64_t sequence,
                                             covey_append_slots slots) {
  if (p->q_offsets) p->q_offsets[sequence + 1] = (int32_t)((sequence + 1) * p->queries);
  if (p->own_pages) p->own_pages[sequence] = (int32_t)sequence;
  if (p->used_keys)
    p->used_keys[sequence] = slots.report ? -1 : (int32_t)(slots.end + p->tokens - slots.first);
}

/* One head of one token. Offsets and strides count elements. */
typedef struct covey_append_row {
  const void *from;
  void *to;
  int64_t from_at, from_stride, to_at, to_stride;
  int64_t position;
  int32_t dim; /* 0 if nothing is to be written. */
  int32_t rotary_dim;
  bool is_nan;
  uint64_t report; /* On its page. */
} covey_append_row;

COVEY_INLINE void covey_set_row_source(covey_append_row *row, covey_sequences_input x,
                                       int64_t sequence, int64_t token, int64_t head) {
  row->from = x.data;
  row->from_at = sequence * x.sequence_stride + token * x.token_stride + head * x.head_stride;
  row->from_stride = x.dim_stride;
}

COVEY_INLINE covey_append_row covey_append_row_at(const covey_append *a, int64_t sequence,
                                                  covey_append_slots slots, int64_t index) {
  const covey_append_problem *p = &a->problem;
  const int64_t key_rows = p->tokens * p->kv_heads;
  covey_append_row row = {NULL, NULL, 0, 0, 0, 1, 0, 0, 0, false, 0};
  if (index >= 2 * key_rows) {
    index -= 2 * key_rows;
    if (index >= p->queries * p->heads || p->dim == 0) return row;
    const int64_t query = index / p->heads;
    covey_set_row_source(&row, p->q, sequence, query, index - query * p->heads);
    row.to = p->q_out;
    row.to_at = (sequence * p->queries * p->heads + index) * p->dim;
    row.dim = (int32_t)p->dim;
    row.is_nan = slots.report != 0;
    if (row.is_nan) return row;
    row.rotary_dim = (int32_t)p->rotary.dim;
    row.position = slots.end + (p->rotary.queries_advance ? query : 0);
    return row;
  }
  const bool is_v = index >= key_rows;
  if (slots.report || (is_v ? p->v_dim : p->dim) == 0) return row;
  index -= is_v ? key_rows : 0;
  const int64_t token = index / p->kv_heads, head = index - token * p->kv_heads;
  const int32_t slot = (int32_t)(slots.end + token), entry = slot / a->paging.page_size;
  const int32_t page =
      p->own_pages ? (int32_t)sequence : covey_page_at(&a->paging, sequence, entry);
  if (covey_is_bad_page(&a->paging, page)) {
    row.report = covey_fault_report(sequence, COVEY_FAULT_APPEND_PAGE);
    return row;
  }
  const covey_heads_output pages = is_v ? p->v_pages : p->k_pages;
  covey_set_row_source(&row, is_v ? p->v : p->k, sequence, token, head);
  row.to = pages.data;
  row.to_at = page * (is_v ? a->paging.v_stride : a->paging.k_stride) +
              (slot - entry * a->paging.page_size) * pages.token_stride + head * pages.head_stride;
  row.to_stride = pages.dim_stride;
  row.dim = (int32_t)(is_v ? p->v_dim : p->dim);
  row.rotary_dim = is_v ? 0 : (int32_t)p->rotary.dim;
  row.position = slot;
  return row;
}

/* Element d, below the rotary dim, becomes x[d] * cos[angle] + sign * x[partner] * sin[angle]. */
typedef struct covey_rotation {
  int32_t partner, angle, sign;
} covey_rotation;

COVEY_INLINE covey_rotation covey_rotation_of(const covey_rotary *rotary, int32_t d) {
  const int32_t half = (int32_t)rotary->dim / 2;
  const covey_rotation of_neighbours = {d ^ 1, d / 2, d % 2 ? 1 : -1};
  const covey_rotation in_first_half = {d + half, d, -1}, in_second_half = {d - half, d - half, 1};
  return rotary->interleaved ? of_neighbours : (d < half ? in_first_half : in_second_half);
}

#endif
