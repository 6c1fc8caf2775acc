/* A call of any form, as sequences: the tokens of a problem that attend to each other. */
#ifndef COVEY_CPU_ATTENTION_SEQUENCE_H
#define COVEY_CPU_ATTENTION_SEQUENCE_H

#include "cpu/kernels.h"

/* Here and in the passes, tokens count from the sequence's start. */
typedef struct covey_cpu_sequence {
  const covey_attention_call *call;
  const covey_attention_problem *problem;
  const covey_attention_gradients *gradients; /* Null in the forward pass. */
  int64_t number;                             /* In its list or batch. */
  int32_t first_query, queries, first_key, keys;
  covey_cpu_span unpadded; /* No query sees a key outside these. */
  const uint8_t *key_mask; /* Its own row, or null. */
  const covey_cpu_kernels *kernels;
  const covey_cpu_pair_kernel *pairs; /* Null if the dtype has none. */
  covey_cpu_scratch *scratch;         /* Of the worker that is looking at it. */
} covey_cpu_sequence;

/* Room for the records of a batch's member, to which its sequence then points. */
typedef struct covey_cpu_member {
  covey_attention_problem problem;
  covey_attention_gradients gradients;
} covey_cpu_member;

covey_status covey_cpu_check_packing(const covey_packing *packing);

/* These set all but a sequence's call, kernels and scratch. */
typedef void covey_cpu_find_sequence(covey_cpu_sequence *sequence, int64_t index,
                                     covey_cpu_member *room);

/* Each problem of a list, each member of a batch, or the whole of a packed batch. */
static inline int64_t covey_cpu_count_problems(const covey_attention_call *call) {
  return call->batch ? call->batch->members : call->count;
}
covey_cpu_find_sequence covey_cpu_find_problem;

/* The sequences of a packed batch, and the gaps between them. */
int64_t covey_cpu_count_packed(const covey_packing *packing);
covey_cpu_find_sequence covey_cpu_find_packed;

static inline covey_cpu_span covey_cpu_within(covey_cpu_span span, covey_cpu_span bounds) {
  const int32_t length = bounds.end - bounds.first;
  return (covey_cpu_span){bounds.first + covey_clamped(span.first - bounds.first, length),
                          bounds.first + covey_clamped(span.end - bounds.first, length)};
}

/* A mask may hide some of these. Neither bound falls as `query` rises. */
static inline covey_cpu_span covey_cpu_keys_of_query(const covey_cpu_sequence *s, int32_t query) {
  return covey_cpu_within(covey_keys_seen(s->call->scores.mask, s->queries, s->keys, query),
                          s->unpadded);
}

static inline bool covey_cpu_key_mask_shows(const covey_cpu_sequence *s, int32_t key) {
  return !s->key_mask || s->key_mask[key * s->call->batch->key_mask.col_stride];
}

#endif
