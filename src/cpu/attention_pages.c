#include "cpu/attention_pages.h"

#include "attention/operands.h"
#include "cpu/calls.h"

/* ---- Checks ---------------------------------------------------------------------------------- */

static const char *name_of(covey_language language, int operand) {
  return covey_name_in(language, &covey_attention_rows[operand].names);
}

covey_status covey_cpu_check_entries(const covey_names *table, const covey_paging *paging,
                                     int64_t sequence, covey_cpu_span slots) {
  if (slots.first == slots.end) return COVEY_OK;
  const int32_t last = (slots.end - 1) / paging->page_size;
  for (int32_t entry = slots.first / paging->page_size; entry <= last; ++entry) {
    const int32_t page = covey_page_at(paging, sequence, entry);
    if (!covey_is_bad_page(paging, page)) continue;
    return COVEY_FAIL_IN(language, COVEY_INVALID_ARGUMENT,
                         "%s[%" PRId64 ", %d] is %d, a page outside the %d that the cache has",
                         covey_name_in(language, table), sequence, entry, page, paging->pages);
  }
  return COVEY_OK;
}

static covey_status check_slots(const covey_paging *paging, int64_t sequence, int64_t first,
                                int64_t keys) {
  const uint64_t report = covey_slots_report(paging, sequence, first, keys);
  if (!report) return COVEY_OK;
  const bool in_first = report == covey_fault_report(sequence, COVEY_FAULT_FIRST_SLOT);
  const int64_t value = in_first ? first : keys;
  return COVEY_FAIL_IN(
      language, COVEY_INVALID_ARGUMENT,
      "%s[%" PRId64 "] is %" PRId64 ", which %s; it must be from 0 to %" PRId64,
      name_of(language, in_first ? COVEY_ATTENTION_FIRST_SLOTS : COVEY_ATTENTION_USED_KEYS),
      sequence, value,
      value < 0                ? "is negative"
      : !in_first && first > 0 ? "from its first slot on passes its row of the page table"
                               : "passes its row of the page table",
      paging->slots - (in_first ? 0 : first));
}

covey_status covey_cpu_check_pages(const covey_attention_call *call) {
  const covey_paging *paging = call->paging;
  const covey_offsets *offsets = &call->packing->queries;
  const covey_indices used = call->packing->used_keys;
  COVEY_TRY(covey_cpu_check_offsets(&covey_attention_rows[COVEY_ATTENTION_Q_OFFSETS], offsets));
  for (int64_t at = 0; at < offsets->count - 1; ++at) {
    const int64_t first = covey_first_slot_of(paging, at),
                  keys = covey_index_at(used.data, used.type, at);
    COVEY_TRY(check_slots(paging, at, first, keys));
    const int64_t queries = covey_index_at(offsets->ends, offsets->type, at + 1) -
                            covey_index_at(offsets->ends, offsets->type, at);
    const covey_key_range seen =
        covey_keys_in_use(call->scores.mask, (int32_t)queries, (int32_t)keys);
    COVEY_TRY(covey_cpu_check_entries(
        &covey_attention_rows[COVEY_ATTENTION_PAGE_TABLE].names, paging, at,
        (covey_cpu_span){(int32_t)first + seen.first, (int32_t)first + seen.end}));
  }
  return COVEY_OK;
}

/* ---- Reading --------------------------------------------------------------------------------- */

static_assert(COVEY_CPU_PADDED(COVEY_CPU_BLOCK_KEYS, COVEY_MAX_HEAD_DIM) <= COVEY_CPU_SPAN_ROOM,
              "a block of K or V fits the scratch of its gradient");

/* One KV head of K or V. */
typedef struct paged_head {
  const covey_cpu_sequence *sequence;
  covey_heads_input array;
  int64_t page_stride, dim;
  int32_t kv_head;
} paged_head;

/* The rest of a slot's page. */
static covey_cpu_matrix from_slot(const paged_head *head, int32_t slot) {
  const covey_attention_call *call = head->sequence->call;
  const int32_t size = call->paging->page_size;
  const covey_heads_input array = head->array;
  const covey_cpu_matrix pages = {(char *)array.data, head->page_stride, array.head_stride,
                                  call->dtype};
  const int32_t page = covey_page_at(call->paging, head->sequence->number, slot / size);
  const covey_cpu_matrix tokens = {covey_cpu_from(pages, page, head->kv_head).data,
                                   array.token_stride, array.dim_stride, call->dtype};
  return covey_cpu_from(tokens, slot % size, 0);
}

static void copy_row(covey_cpu_matrix to, covey_cpu_matrix from, int64_t count) {
  const int64_t size = covey_dtype_size(from.dtype);
  if (count == 0 || !to.data || !from.data) return; /* It has no elements. */
  if (from.col_stride == 1) {
    memcpy(to.data, from.data, (size_t)(count * size));
    return;
  }
  for (int64_t at = 0; at < count; ++at)
    memcpy(to.data + at * size, from.data + at * from.col_stride * size, (size_t)size);
}

static covey_cpu_matrix read_head(const paged_head *head, covey_cpu_span keys, void *room) {
  const covey_cpu_sequence *s = head->sequence;
  const int32_t size = s->call->paging->page_size;
  const int32_t first = s->first_key + keys.first, end = s->first_key + keys.end;
  if (first / size == (end - 1) / size) return from_slot(head, first);
  const covey_cpu_matrix copy = covey_cpu_padded(room, s->call->dtype, (int)head->dim);
  for (int32_t slot = first; slot < end;) {
    const covey_cpu_matrix page = from_slot(head, slot);
    const int32_t count = (int32_t)covey_min(size - slot % size, end - slot);
    for (int32_t at = 0; at < count; ++at, ++slot)
      copy_row(covey_cpu_from(copy, slot - first, 0), covey_cpu_from(page, at, 0), head->dim);
  }
  return copy;
}

void covey_cpu_read_pages(const covey_cpu_rows *rows, covey_cpu_span keys, covey_cpu_matrix *k,
                          covey_cpu_matrix *v) {
  const covey_cpu_sequence *s = rows->sequence;
  const covey_attention_problem *p = s->problem;
  const covey_paging *paging = s->call->paging;
  *k = read_head(&(paged_head){s, p->k, paging->k_stride, p->dim, rows->kv_head}, keys,
                 s->scratch->d_k);
  *v = read_head(&(paged_head){s, p->v, paging->v_stride, p->v_dim, rows->kv_head}, keys,
                 s->scratch->d_v);
}
