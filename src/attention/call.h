/* Checked attentions, as the API hands them down, and which keys a query sees. Shared by host and
 * device. */
#ifndef COVEY_ATTENTION_CALL_H
#define COVEY_ATTENTION_CALL_H

#include <math.h>

#include "core/offsets.h"

static_assert(sizeof(covey_attention_problem) == 256, "the public record's size is fixed");

static_assert(sizeof(covey_attention_gradients) == 192, "and so is that of its gradients");

/* Beyond any key, yet small enough that sums with token numbers fit 32 bits. */
enum { COVEY_ALL_KEYS = 1 << 30 };

typedef struct covey_mask {
  int32_t left,
      right; /* Keys that a query sees before and after its place, up to COVEY_ALL_KEYS. */
  bool top_left;
} covey_mask;

/* Empty if `end` is not above `first`. */
typedef struct covey_key_range {
  int32_t first, end;
} covey_key_range;

COVEY_INLINE int32_t covey_clamped(int32_t key, int32_t keys) {
  return key < 0 ? 0 : (key > keys ? keys : key);
}

/* Neither bound falls as `query` rises. */
COVEY_INLINE covey_key_range covey_keys_seen(covey_mask mask, int32_t queries, int32_t keys,
                                             int32_t query) {
  const int32_t place = mask.top_left ? query : query + keys - queries;
  const covey_key_range range = {covey_clamped(place - mask.left, keys),
                                 covey_clamped(place + mask.right + 1, keys)};
  return range;
}

/* How a packed problem is cut. Offsets count sequences + 1: so their group 0 is what comes before
 * the first sequence, and group s + 1 is sequence s. */
typedef struct covey_packing {
  covey_offsets queries, keys;
  covey_indices used_keys;
} covey_packing;

typedef struct covey_attention_call {
  covey_dtype dtype;
  covey_mask mask;
  bool has_scale, deterministic, fresh_outputs;
  double scale, softcap;
  const char *kernel; /* One of the context's own static names, or null. */
  const covey_attention_problem *problems;
  const covey_attention_gradients *gradients; /* One for each problem; null for the forward pass. */
  int64_t count;
  const covey_packing *packing; /* Null for a list. Otherwise there is one problem, the whole. */
} covey_attention_call;

COVEY_INLINE bool covey_attention_has_output(const covey_attention_problem *p) {
  return p->queries > 0 && p->heads > 0 && (p->v_dim > 0 || p->lse.data);
}

COVEY_INLINE bool covey_has_query_gradient(const covey_attention_problem *p) {
  return p->queries > 0 && p->heads > 0 && p->dim > 0;
}

COVEY_INLINE bool covey_has_key_gradients(const covey_attention_problem *p) {
  return p->keys > 0 && p->kv_heads > 0 && p->dim + p->v_dim > 0;
}

/* Whether the call's pass has anything to write for this problem. */
static inline bool covey_pass_writes(const covey_attention_call *call,
                                     const covey_attention_problem *p) {
  if (!call->gradients) return covey_attention_has_output(p);
  return covey_has_query_gradient(p) || covey_has_key_gradients(p);
}

static inline covey_heads_input covey_heads_as_input(covey_heads_output heads) {
  const covey_heads_input input = {heads.data, heads.token_stride, heads.head_stride,
                                   heads.dim_stride};
  return input;
}

static inline double covey_scale_of(const covey_attention_call *call, int64_t dim) {
  if (call->has_scale) return call->scale;
  return dim > 0 ? 1 / sqrt((double)dim) : 1;
}

#endif
