#include "support/attention/pages.h"

#include <stdlib.h>

#include "support/attention/reference.h"
#include "support/check.h"

static int64_t first_slot(const attention_call *call, int64_t sequence) {
  const int64_t *slots = call->pages.first_slots.values;
  return slots ? slots[sequence] : 0;
}

static key_range keys_in_use(const attention_call *call, int64_t sequence) {
  const int64_t *offsets = call->q_offsets.values + sequence;
  const attention a = {.queries = offsets[1] - offsets[0],
                       .keys = call->used_keys.values[sequence]};
  const key_range seen = {keys_seen(&call->options, &a, 0).first,
                          keys_seen(&call->options, &a, a.queries - 1).end};
  return a.queries > 0 && seen.first < seen.end ? seen : (key_range){0, 0};
}

entry_range pages_used_by(const attention_call *call, int64_t sequence) {
  const key_range keys = keys_in_use(call, sequence);
  const int64_t first = first_slot(call, sequence), size = call->pages.size;
  if (keys.first == keys.end) return (entry_range){0, 0};
  return (entry_range){(first + keys.first) / size, (first + keys.end - 1) / size + 1};
}

static int64_t end_slot(const attention_call *call, int64_t sequence) {
  return first_slot(call, sequence) + call->used_keys.values[sequence];
}

/* How many entries at the start of a sequence's row may be those of the row before. */
static int64_t most_shared(const attention_call *call, int64_t s) {
  if (s == 0 || s == call->nan_member || s - 1 == call->nan_member ||
      first_slot(call, s) != first_slot(call, s - 1))
    return 0;
  const int64_t own = end_slot(call, s), other = end_slot(call, s - 1);
  return (own < other ? own : other) / call->pages.size;
}

/* Numbers the used entries from 0, leaves -1 in the others, and returns the number of pages. */
static int32_t number_entries(attention_call *call, rng *r, int shared_percent) {
  paged_keys *pages = &call->pages;
  int32_t count = 0;
  for (int64_t s = 0; s < call->count; s++) {
    const entry_range used = pages_used_by(call, s);
    if (rng_percent(r, shared_percent)) pages->shared[s] = rng_between(r, 0, most_shared(call, s));
    for (int64_t entry = 0; entry < pages->table.cols; entry++) {
      int32_t page = entry < pages->shared[s] ? *pages_entry(call, s - 1, entry) : -1;
      if (page < 0 && used.first <= entry && entry < used.end) page = count++;
      *pages_entry(call, s, entry) = page;
    }
  }
  return count;
}

static void shuffle_entries(attention_call *call, rng *r) {
  paged_keys *pages = &call->pages;
  const int32_t count = (int32_t)pages->count;
  int32_t *places = must_allocate((size_t)count, sizeof *places);
  for (int32_t page = 0; page < count; page++) {
    const int64_t other = rng_between(r, 0, page);
    places[page] = places[other];
    places[other] = page;
  }
  const int32_t junk[] = {-1, 0, count - 1, count, INT32_MAX, INT32_MIN};
  for (int32_t *entry = pages->entries; entry < pages_entry(call, call->count, 0); entry++)
    *entry = *entry < 0 ? RNG_PICK(r, junk) : places[*entry];
  free(places);
}

static void reserve_cache(attention_call *call, rng *r, const paging_plan *plan, heads_array *x,
                          int64_t dim, const char *role) {
  *x = heads_shaped(call->options.dtype, plan->size, call->whole.kv_heads, dim);
  heads_stack(x, call->pages.count);
  const int64_t skew = plan->is_dense ? 0 : heads_draw_strides(x, r, plan->style, true);
  heads_reserve(x, call->memory, skew, role, 0);
}

void pages_lay_out(attention_call *call, rng *r, const paging_plan *plan) {
  paged_keys *pages = &call->pages;
  pages->size = plan->size;
  int64_t width = 0;
  for (int64_t s = 0; s < call->count; s++) {
    const int64_t own = (end_slot(call, s) + plan->size - 1) / plan->size;
    if (own > width) width = own;
  }
  width += plan->spare_entries;
  pages->table = (matrix){COVEY_F32, call->count, width, .row_stride = width, .col_stride = 1};
  const layout_style style = rng_percent(r, 70) ? LAYOUT_ODD : LAYOUT_GENERAL;
  const int64_t skew = plan->is_dense ? 0 : matrix_draw_strides(&pages->table, r, style, true);
  matrix_reserve(&pages->table, call->memory, skew, "page table", 0);
  pages->entries = must_allocate((size_t)(call->count * width), sizeof *pages->entries);
  pages->shared = must_allocate((size_t)call->count, sizeof *pages->shared);
  pages->count = number_entries(call, r, plan->shared_percent) + plan->spare_pages;
  shuffle_entries(call, r);
  reserve_cache(call, r, plan, &pages->k, call->whole.dim, "pages of k");
  reserve_cache(call, r, plan, &pages->v, call->whole.v_dim, "pages of v");
}

static bool is_bad_page(const attention_call *call, int32_t page) {
  return page < 0 || page >= call->pages.count;
}

void pages_describe(attention_call *call, covey_indices first_slots) {
  paged_keys *pages = &call->pages;
  const arena *memory = call->memory;
  const int64_t width = pages->table.cols, slots = width * pages->size;
  for (int64_t s = 0; s < call->count; s++) {
    const int64_t first = first_slot(call, s), keys = call->used_keys.values[s];
    call->has_bad_indices |= first < 0 || first > slots || keys > slots - first;
    for (int64_t entry = 0; entry < width; entry++)
      memcpy(memory->before + matrix_offset(&pages->table, memory, s, entry),
             pages_entry(call, s, entry), sizeof(int32_t));
  }
  pages->has_bad_entry = false;
  for (int64_t s = 0; s < call->count && !call->has_bad_indices; s++) {
    const entry_range used = pages_used_by(call, s);
    for (int64_t entry = used.first; entry < used.end; entry++)
      pages->has_bad_entry |= is_bad_page(call, *pages_entry(call, s, entry));
  }
  covey_varlen_problem *p = &call->packed;
  p->whole.keys = 0;
  p->k_offsets = (covey_indices){0};
  p->whole.k = heads_input(&pages->k, memory);
  p->whole.v = heads_input(&pages->v, memory);
  p->pages = (covey_pages){.size = pages->size,
                           .count = pages->count,
                           .k_stride = pages->k.members.stride,
                           .v_stride = pages->v.members.stride,
                           .table = matrix_input(&pages->table, memory),
                           .width = width,
                           .first_slots = first_slots};
}

static void copy_token(const arena *memory, heads_array to, int64_t to_token,
                       const heads_array *from, int64_t token) {
  const int64_t size = facts_of(to.first.dtype)->size, dim = to.first.cols;
  const int64_t run = to.first.col_stride == 1 && from->first.col_stride == 1 ? dim : 1;
  for (int64_t head = 0; head < to.heads; head++) {
    const matrix x = heads_at(&to, head), y = heads_at(from, head);
    for (int64_t d = 0; d < dim; d += run)
      memmove(memory->before + matrix_offset(&x, memory, to_token, d),
              memory->before + matrix_offset(&y, memory, token, d), (size_t)(run * size));
  }
}

void pages_fill(const attention_call *call) {
  const paged_keys *pages = &call->pages;
  const arena *memory = call->memory;
  for (int64_t s = 0; s < call->count && !call->has_bad_indices; s++) {
    const attention *a = &call->members[s];
    const int64_t first = first_slot(call, s);
    for (int64_t key = 0; first + key < pages->shared[s] * pages->size; key++) {
      copy_token(memory, a->k, key, &a[-1].k, key);
      copy_token(memory, a->v, key, &a[-1].v, key);
    }
    const key_range keys = keys_in_use(call, s);
    for (int64_t key = keys.first; key < keys.end; key++) {
      const int32_t page = *pages_entry(call, s, (first + key) / pages->size);
      if (is_bad_page(call, page)) continue;
      const int64_t token = (first + key) % pages->size;
      copy_token(memory, heads_of_member(pages->k, page), token, &a->k, key);
      copy_token(memory, heads_of_member(pages->v, page), token, &a->v, key);
    }
  }
}
