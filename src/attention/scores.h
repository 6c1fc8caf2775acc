/* All that changes attention's scores, and which keys a query sees. Shared by host and device.
 *
 * covey.h has the formula. options.c fills in a covey_scores, and each problem brings its own bias,
 * sinks and slopes. Only the hooks of kernels/attention/scores.cuh and cpu/kernels/scores.h apply
 * it; all other code hands it on. */
#ifndef COVEY_ATTENTION_SCORES_H
#define COVEY_ATTENTION_SCORES_H

#include <float.h>
#include <math.h>

#include "attention/dropout.h"
#include "covey.h"

#define COVEY_LOG2_E 1.4426950408889634

/* Beyond any key, yet small enough that sums with token numbers fit 32 bits. */
enum { COVEY_ALL_KEYS = 1 << 30 };

typedef struct covey_mask {
  /* The keys that a query sees before and after its place, up to COVEY_ALL_KEYS. */
  int32_t left, right;
  bool top_left;
} covey_mask;

typedef struct covey_scores {
  covey_mask mask;
  bool has_scale; /* Otherwise each problem's dim decides. */
  double scale;
  double softcap;         /* 0 for none. */
  covey_dtype bias_dtype; /* COVEY_DTYPE_DEFAULT for a mask. */
  covey_dtype sinks_dtype, slopes_dtype;
  covey_dropout dropout;
} covey_scores;

static inline double covey_scale_of(const covey_scores *scores, int64_t dim) {
  if (scores->has_scale) return scores->scale;
  return dim > 0 ? 1 / sqrt((double)dim) : 1;
}

/* Empty if `end` is not above `first`. */
typedef struct covey_key_range {
  int32_t first, end;
} covey_key_range;

COVEY_INLINE int32_t covey_clamped(int32_t key, int32_t keys) {
  return key < 0 ? 0 : (key > keys ? keys : key);
}

COVEY_INLINE int32_t covey_place_of(covey_mask mask, int32_t queries, int32_t keys, int32_t query) {
  return mask.top_left ? query : query + keys - queries;
}

/* Neither bound falls as `query` rises. */
COVEY_INLINE covey_key_range covey_keys_seen(covey_mask mask, int32_t queries, int32_t keys,
                                             int32_t query) {
  const int32_t place = covey_place_of(mask, queries, keys, query);
  const covey_key_range range = {covey_clamped(place - mask.left, keys),
                                 covey_clamped(place + mask.right + 1, keys)};
  return range;
}

/* Exactly the queries that see a key of `some`. */
static inline covey_key_range covey_queries_that_see(covey_mask mask, int32_t queries, int32_t keys,
                                                     covey_key_range some) {
  const int32_t shift = mask.top_left ? 0 : keys - queries;
  const covey_key_range range = {covey_clamped(some.first - shift - mask.right, queries),
                                 covey_clamped(some.end - shift + mask.left, queries)};
  return range;
}

/* The same mask, for a pass in which queries and keys change places. */
static inline covey_mask covey_transposed_mask(covey_mask mask) {
  const covey_mask transposed = {mask.right, mask.left, mask.top_left};
  return transposed;
}

/* The most keys that a query sees beside the one at its place. */
static inline int64_t covey_mask_reach(covey_mask mask) { return (int64_t)mask.left + mask.right; }

/* Whether what a query sees grows or shrinks with its place, as under a causal mask. */
static inline bool covey_mask_is_triangular(covey_mask mask) {
  return (mask.left < COVEY_ALL_KEYS) != (mask.right < COVEY_ALL_KEYS);
}

/* Whether a sequence's first key is seen, however many keys there are for each query. */
static inline bool covey_mask_shows_first_key(covey_mask mask) {
  return mask.top_left || mask.left == COVEY_ALL_KEYS;
}

/* A GPU kernel gets the mask and the softcap for a whole launch, and the rest in two parts. This
 * one is in each problem's record, in the form that its kernel wants. */
typedef union covey_record_scores {
  double scale; /* For the generic kernels. */
  /* A score is factor * s, where s is q . k; or, if cap_scale is not 0, tanh(cap_scale * q . k). It
   * is in bits, except in the score_mod kernels, where a bias of -FLT_MAX would then overflow. */
  struct {
    float factor, cap_scale;
  } sm90;
} covey_record_scores;

/* A value for each member, head, row and column of the scores. A stride of 0 broadcasts. */
typedef struct covey_score_array {
  const void *data;
  int64_t member_stride, head_stride, row_stride, column_stride;
} covey_score_array;

/* A dense array for each member, or for each packed sequence. */
typedef struct covey_member_array {
  void *data;
  int64_t member_stride;
} covey_member_array;

/* A bias's summary has a byte of these for each square block of its own elements. */
enum { COVEY_SUMMARY_SIDE = 64, COVEY_BLOCK_SHOWS = 1, COVEY_BLOCK_CHANGES = 2 };

/* This one follows each record of a call that has any of it. Null stands for none. */
typedef struct __attribute__((aligned(64))) covey_score_arrays {
  covey_score_array bias, summary;
  covey_member_array sinks, slopes, remainder;
  covey_input key_mask;
  covey_dropout dropout;
  /* The bias as TMA sees it, if it can: queries are tokens, and a mask's keys come in pairs. */
  covey_heads_input mapped_bias;
  int64_t mapped_member_stride;
  int64_t index; /* The problem's, in its list. */
  covey_dtype bias_dtype, sinks_dtype, slopes_dtype;
  uint8_t bias_map; /* Its place in the table. */
} covey_score_arrays;

static inline bool covey_factor_keeps_order(double factor) {
  return factor >= 2 * FLT_MIN && factor <= FLT_MAX / 2;
}

/* Turns a record's part from the generic form into the sm90 one, or returns false and leaves it.
 * The sm90 kernels find a row's largest score before they scale it. */
static inline bool covey_convert_scores_for_sm90(const covey_scores *scores, bool in_bits,
                                                 covey_record_scores *record) {
  const bool caps = scores->softcap > 0;
  const double outer = caps ? scores->softcap : record->scale;
  if (!covey_factor_keeps_order(outer)) return false;
  const double inner = record->scale / outer;
  if (!covey_factor_keeps_order(inner)) return false;
  record->sm90.factor = (float)(in_bits ? outer * COVEY_LOG2_E : outer);
  record->sm90.cap_scale = caps ? (float)inner : 0;
  return true;
}

#endif
