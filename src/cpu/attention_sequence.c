#include "cpu/attention_sequence.h"

#include "attention/operands.h"
#include "core/fault.h"
#include "cpu/calls.h"

/* ---- Lists and batches ----------------------------------------------------------------------- */

/* In integers, since nothing has checked the address or the stride of an array with no elements. */
static void *moved(const void *data, int64_t steps, int64_t stride, covey_dtype dtype) {
  const uintptr_t size = dtype == COVEY_DTYPE_DEFAULT ? 1 : (uintptr_t)covey_dtype_size(dtype);
  return data ? (void *)((uintptr_t)data + (uintptr_t)steps * (uintptr_t)stride * size) : NULL;
}

static void move_to_member(covey_cpu_sequence *s, covey_cpu_member *room) {
  const covey_member_strides *strides = &s->call->batch->strides;
  const covey_scores *scores = &s->call->scores;
  const covey_dtype dtype = s->call->dtype, accumulator = covey_accumulator_dtype(dtype);
#define MOVE(address, array, dtype) ((address) = moved(address, s->number, strides->array, dtype))
  covey_attention_problem *p = &room->problem;
  *p = *s->problem;
  s->problem = p;
  MOVE(p->q.data, q, dtype);
  MOVE(p->k.data, k, dtype);
  MOVE(p->v.data, v, dtype);
  MOVE(p->out.data, out, dtype);
  MOVE(p->lse.data, lse, accumulator);
  MOVE(p->bias.data, bias, scores->bias_dtype);
  MOVE(p->sinks, sinks, scores->sinks_dtype);
  MOVE(p->alibi_slopes, alibi_slopes, scores->slopes_dtype);
  MOVE(p->lse_remainder, lse_remainder, accumulator);
  if (!s->gradients) return;
  covey_attention_gradients *g = &room->gradients;
  *g = *s->gradients;
  s->gradients = g;
  MOVE(g->d_out.data, d_out, dtype);
  MOVE(g->d_lse.data, d_lse, accumulator);
  MOVE(g->d_q.data, d_q, dtype);
  MOVE(g->d_k.data, d_k, dtype);
  MOVE(g->d_v.data, d_v, dtype);
  MOVE(g->d_bias.data, d_bias, scores->bias_dtype);
  MOVE(g->d_sinks, d_sinks, accumulator);
#undef MOVE
}

static void trim_padding(covey_cpu_sequence *s) {
  const covey_input *mask = &s->call->batch->key_mask;
  s->key_mask = moved(mask->data, s->number, mask->row_stride, COVEY_DTYPE_DEFAULT);
  covey_cpu_span *keys = &s->unpadded;
  while (keys->first < keys->end && !covey_cpu_key_mask_shows(s, keys->end - 1)) --keys->end;
  while (keys->first < keys->end && !covey_cpu_key_mask_shows(s, keys->first)) ++keys->first;
}

static void set_tokens(covey_cpu_sequence *s, covey_cpu_span queries, covey_cpu_span keys) {
  s->first_query = queries.first;
  s->queries = queries.end - queries.first;
  s->first_key = keys.first;
  s->keys = keys.end - keys.first;
  s->unpadded = (covey_cpu_span){0, s->keys};
  s->key_mask = NULL;
}

void covey_cpu_find_problem(covey_cpu_sequence *s, int64_t index, covey_cpu_member *room) {
  const covey_attention_call *call = s->call;
  const int64_t record = call->batch ? 0 : index;
  const covey_attention_problem *p = &call->problems[record];
  const bool writes = covey_pass_writes(call, p);
  s->problem = p;
  s->gradients = call->gradients ? &call->gradients[record] : NULL;
  s->number = index;
  set_tokens(s, (covey_cpu_span){0, writes ? (int32_t)p->queries : 0},
             (covey_cpu_span){0, writes ? (int32_t)p->keys : 0});
  if (!call->batch) return;
  move_to_member(s, room);
  trim_padding(s);
}

/* ---- Packed batches -------------------------------------------------------------------------- */

/* For offsets that have been checked. */
static int32_t offset_at(const covey_offsets *offsets, int64_t at) {
  return (int32_t)covey_index_at(offsets->ends, offsets->type, at);
}

static int32_t length_at(const covey_offsets *offsets, int64_t at) {
  return offset_at(offsets, at + 1) - offset_at(offsets, at);
}

static int64_t used_keys_at(const covey_packing *packing, int64_t at) {
  const covey_indices used = packing->used_keys;
  return used.data ? covey_index_at(used.data, used.type, at) : length_at(&packing->keys, at);
}

covey_status covey_cpu_check_packing(const covey_packing *packing) {
  COVEY_TRY(
      covey_cpu_check_offsets(&covey_attention_rows[COVEY_ATTENTION_Q_OFFSETS], &packing->queries));
  COVEY_TRY(
      covey_cpu_check_offsets(&covey_attention_rows[COVEY_ATTENTION_K_OFFSETS], &packing->keys));
  for (int64_t at = 0; at < packing->keys.count - 1; ++at) {
    if (!covey_packing_report(packing, at + 1)) continue;
    const int64_t used = used_keys_at(packing, at), keys = length_at(&packing->keys, at);
    return COVEY_FAIL_IN(
        language, COVEY_INVALID_ARGUMENT,
        "%s[%" PRId64 "] is %" PRId64 ", which %s; it must be from 0 to %" PRId64,
        covey_name_in(language, &covey_attention_rows[COVEY_ATTENTION_USED_KEYS].names), at, used,
        used < 0 ? "is negative" : "passes its sequence's keys", keys);
  }
  return COVEY_OK;
}

/* Each packed sequence stands between two gaps. A gap has the queries that lie in no sequence, and
 * the keys that lie in none or are unused. Those keys are all padding. With pages, a
 * sequence's keys are its slots, and a gap has none. */
enum { GAP, SEQUENCE, ITEMS_FOR_A_SEQUENCE };

static void find_tokens(const covey_attention_call *call, int64_t index, covey_cpu_span *queries,
                        covey_cpu_span *keys) {
  const covey_offsets *q_offsets = &call->packing->queries, *k_offsets = &call->packing->keys;
  const int64_t at = index / ITEMS_FOR_A_SEQUENCE;
  const bool is_first = at == 0, is_last = at == q_offsets->count - 1;
  const int32_t query = offset_at(q_offsets, at);
  if (index % ITEMS_FOR_A_SEQUENCE == GAP) {
    *queries =
        (covey_cpu_span){is_first ? 0 : query, is_last ? (int32_t)call->problems->queries : query};
    if (call->paging) return;
    if (!is_first)
      keys->first = offset_at(k_offsets, at - 1) + (int32_t)used_keys_at(call->packing, at - 1);
    keys->end = is_last ? (int32_t)call->problems->keys : offset_at(k_offsets, at);
  } else {
    const int32_t key =
        call->paging ? (int32_t)covey_first_slot_of(call->paging, at) : offset_at(k_offsets, at);
    *queries = (covey_cpu_span){query, offset_at(q_offsets, at + 1)};
    *keys = (covey_cpu_span){key, key + (int32_t)used_keys_at(call->packing, at)};
  }
}

int64_t covey_cpu_count_packed(const covey_packing *packing) {
  return packing->queries.count * ITEMS_FOR_A_SEQUENCE - 1;
}

void covey_cpu_find_packed(covey_cpu_sequence *s, int64_t index, covey_cpu_member *room) {
  const covey_attention_call *call = s->call;
  covey_cpu_span queries = {0, 0}, keys = {0, 0};
  find_tokens(call, index, &queries, &keys);
  set_tokens(s, queries, keys);
  if (index % ITEMS_FOR_A_SEQUENCE == GAP) s->unpadded.end = 0;
  s->problem = call->problems;
  s->gradients = call->gradients;
  s->number = index / ITEMS_FOR_A_SEQUENCE;
  if (!s->problem->alibi_slopes) return;
  room->problem = *s->problem;
  room->problem.alibi_slopes =
      moved(s->problem->alibi_slopes, s->number, call->slopes_stride, call->scores.slopes_dtype);
  s->problem = &room->problem;
}
