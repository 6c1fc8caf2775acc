/* Random pages for a packed batch. */
#include "support/attention/drawing.h"
#include "support/attention/pages.h"
#include "support/check.h"
#include "support/gemm/draw.h"

/* Each sequence may take one page more than its keys fill, so many sequences get small pages. */
static int64_t draw_page_size(const drawing *d) {
  static const int64_t sizes[] = {1,  1,  2,  3,   7,   8,   16,  16, 16,
                                  32, 48, 64, 100, 128, 256, 256, 512};
  const attention *a = &d->call->whole;
  int64_t size = rng_percent(d->r, 15) ? a->keys + 1 : RNG_PICK(d->r, sizes);
  const int64_t per_token = (d->call->count + 1) * a->kv_heads * (a->dim + a->v_dim + 16);
  while (size > 1 && size * per_token > 4 * d->shape->elements) size /= 2;
  return size;
}

static void draw_first_slots(const drawing *d) {
  index_array *slots = &d->call->pages.first_slots;
  slots->values = must_allocate((size_t)d->call->count, sizeof *slots->values);
  slots->type = rng_percent(d->r, 60) ? COVEY_INT32 : COVEY_INT64;
  for (int64_t s = 0; s < d->call->count; s++)
    slots->values[s] = s > 0 && rng_percent(d->r, 30) ? slots->values[s - 1] : rng_extent(d->r, 70);
}

/* Only with values that are surely bad: another good one would put junk entries to use. */
static void spoil_indices(const drawing *d) {
  attention_call *call = d->call;
  const int64_t s = rng_between(d->r, 0, call->count - 1);
  const int64_t slots = call->pages.size * call->pages.table.cols;
  index_array *first = &call->pages.first_slots, *x = &call->used_keys;
  int64_t most = slots - (first->values ? first->values[s] : 0);
  if (rng_percent(d->r, 25)) {
    x = &call->q_offsets;
    most = call->whole.queries;
  } else if (first->values && rng_percent(d->r, 50)) {
    x = first;
    most = slots - call->used_keys.values[s];
  }
  const bool is_long = x->type == COVEY_INT64;
  const int64_t bad[] = {-1, most + 1, most + 1, is_long ? INT64_MAX : INT32_MAX,
                         is_long ? (INT64_C(1) << 32) + x->values[s] : INT32_MIN};
  x->values[s] = RNG_PICK(d->r, bad);
}

/* Of the NaN member, whose results may be anything. */
static void spoil_entry(const drawing *d) {
  const attention_call *call = d->call;
  const entry_range used = pages_used_by(call, call->nan_member);
  const int32_t bad[] = {-1, (int32_t)call->pages.count, INT32_MAX, INT32_MIN};
  if (used.first == used.end) return;
  const int64_t entry = rng_between(d->r, used.first, used.end - 1);
  *pages_entry(call, call->nan_member, entry) = RNG_PICK(d->r, bad);
}

void draw_pages(const drawing *d) {
  attention_call *call = d->call;
  rng *r = d->r;
  if (rng_percent(r, 20)) draw_first_slots(d);
  paging_plan plan = {.size = draw_page_size(d), .is_dense = d->is_dense, .shared_percent = 40};
  plan.spare_pages = rng_between(r, 0, 2);
  if (rng_percent(r, 50)) plan.spare_entries = rng_between(r, 1, call->count > 20 ? 3 : 300);
  plan.style = d->is_tidy ? LAYOUT_ALIGNED : draw_style(r);
  pages_lay_out(call, r, &plan);

  const bool is_read = call->count > 0 && call->whole.queries > 0 && call->whole.v_dim > 0;
  if (call->memory->device->backend != COVEY_BACKEND_CUDA || !is_read) return;
  if (rng_percent(r, 12))
    spoil_indices(d);
  else if (call->nan_member >= 0 && rng_percent(r, 50))
    spoil_entry(d);
}
