/* Checked attentions, as the API hands them down. Shared by host and device. */
#ifndef COVEY_ATTENTION_CALL_H
#define COVEY_ATTENTION_CALL_H

#include "attention/pages.h"
#include "attention/scores.h"
#include "core/fault.h"
#include "core/offsets.h"

static_assert(sizeof(covey_attention_problem) == 256, "the public record's size is fixed");

static_assert(sizeof(covey_attention_gradients) == 192, "and so is that of its gradients");

/* How a packed problem is cut. Offsets count sequences + 1: so their group 0 is what comes before
 * the first sequence, and group s + 1 is sequence s. */
typedef struct covey_packing {
  covey_offsets queries, keys;
  covey_indices used_keys;
} covey_packing;

typedef struct covey_attention_call {
  covey_dtype dtype;
  bool deterministic, fresh_outputs;
  covey_scores scores;
  const char *kernel; /* One of the context's own static names, or null. */
  const covey_attention_problem *problems;
  const covey_attention_gradients *gradients; /* One for each problem; null for the forward pass. */
  int64_t count;
  /* Both are null for a list. Otherwise there is one problem: the whole, or the first member. */
  const covey_packing *packing;
  const covey_batched_problem *batch;
  int64_t slopes_stride; /* Between a packed batch's sequences. */
  /* Or null. It comes with a packing that has used_keys but no keys.ends, in a forward pass without
   * dropout. The problem's k and v are page 0's, and its `keys` is paging->slots. */
  const covey_paging *paging;
} covey_attention_call;

/* How many attentions each of the call's problems stands for, if they are not packed. */
static inline int32_t covey_members_of(const covey_attention_call *call) {
  return call->batch ? (int32_t)call->batch->members : 1;
}

static inline bool covey_has_key_mask(const covey_attention_call *call) {
  return call->batch && call->batch->key_mask.data;
}

/* Zeros, unless there is a second member to step to. */
static inline const covey_member_strides *
covey_member_strides_of(const covey_attention_call *call) {
  static const covey_member_strides none = {0};
  return covey_members_of(call) > 1 ? &call->batch->strides : &none;
}

COVEY_INLINE bool covey_attention_has_output(const covey_attention_problem *p) {
  return p->queries > 0 && p->heads > 0 && (p->v_dim > 0 || p->lse.data || p->lse_remainder);
}

COVEY_INLINE bool covey_has_query_gradient(const covey_attention_problem *p) {
  return p->queries > 0 && p->heads > 0 && p->dim > 0;
}

COVEY_INLINE bool covey_has_key_gradients(const covey_attention_problem *p) {
  return p->keys > 0 && p->kv_heads > 0 && p->dim + p->v_dim > 0;
}

static inline bool covey_has_bias_gradient(const covey_attention_problem *p,
                                           const covey_attention_gradients *g) {
  return g->d_bias.data && p->heads > 0 && p->queries > 0 && p->keys > 0;
}

static inline bool covey_has_sinks_gradient(const covey_attention_problem *p,
                                            const covey_attention_gradients *g) {
  return g->d_sinks && p->heads > 0;
}

/* Whether the call's pass has anything to write for one of its problems. */
static inline bool covey_pass_writes(const covey_attention_call *call,
                                     const covey_attention_problem *p) {
  if (!call->gradients) return covey_attention_has_output(p);
  const covey_attention_gradients *g = &call->gradients[p - call->problems];
  return covey_has_query_gradient(p) || covey_has_key_gradients(p) ||
         covey_has_bias_gradient(p, g) || covey_has_sinks_gradient(p, g);
}

static inline covey_heads_input covey_heads_as_input(covey_heads_output heads) {
  const covey_heads_input input = {heads.data, heads.token_stride, heads.head_stride,
                                   heads.dim_stride};
  return input;
}

static inline covey_heads_output covey_heads_as_output(covey_heads_input heads) {
  const covey_heads_output output = {(void *)heads.data, heads.token_stride, heads.head_stride,
                                     heads.dim_stride};
  return output;
}

/* The report on entry `at` of a packed batch's offsets, and on the sequence that ends there; or 0.
 * It holds if all earlier entries are good. */
COVEY_INLINE uint64_t covey_packing_report(const covey_packing *packing, int64_t at) {
  const covey_offsets *keys = &packing->keys;
  const bool has_used = packing->used_keys.data && at > 0;
  const uint64_t used =
      has_used ? (uint64_t)covey_index_at(packing->used_keys.data, packing->used_keys.type, at - 1)
               : 0;
  const uint64_t length = (uint64_t)covey_index_at(keys->ends, keys->type, at) -
                          (uint64_t)covey_index_at(keys->ends, keys->type, at - (at > 0));
  const bool in_queries = covey_is_bad_offset(&packing->queries, at),
             in_keys = covey_is_bad_offset(keys, at);
  if (in_queries) return covey_fault_report(at, COVEY_FAULT_Q_OFFSET);
  if (in_keys) return covey_fault_report(at, COVEY_FAULT_K_OFFSET);
  return used > length ? covey_fault_report(at - 1, COVEY_FAULT_USED_KEYS) : 0;
}

/* The same with pages. It says nothing of the table's entries. */
COVEY_INLINE uint64_t covey_paged_report(const covey_packing *packing, const covey_paging *paging,
                                         int64_t at) {
  const covey_indices used = packing->used_keys;
  const int64_t first = at > 0 ? covey_first_slot_of(paging, at - 1) : 0;
  const int64_t keys = at > 0 ? covey_index_at(used.data, used.type, at - 1) : 0;
  if (covey_is_bad_offset(&packing->queries, at))
    return covey_fault_report(at, COVEY_FAULT_Q_OFFSET);
  return covey_slots_report(paging, at - 1, first, keys);
}

#endif
