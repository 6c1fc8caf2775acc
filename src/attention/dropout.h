/* Which weights dropout keeps. Shared by host and device, so all passes and back ends agree.
 *
 * Each query of each head, and each key, gets a random odd word from a counter. A weight is kept if
 * the product of its two words, modulo 2^32, reaches a threshold. An odd factor permutes the odd
 * words, so the products in a row or a column are independent and uniform. Each weight costs one
 * multiplication, whichever of its sides a kernel holds. */
#ifndef COVEY_ATTENTION_DROPOUT_H
#define COVEY_ATTENTION_DROPOUT_H

#include "core/inline.h"

typedef struct covey_dropout {
  uint64_t seed;
  const uint64_t *seed_addend; /* In the device's memory, or null. */
  double gain;                 /* What a kept weight is multiplied by. */
  uint32_t threshold;          /* 0 without dropout. */
} covey_dropout;

/* Term `counter` of the SplitMix64 sequence that starts from `state`. */
COVEY_INLINE uint64_t covey_random_bits(uint64_t state, uint64_t counter) {
  uint64_t bits = state + (counter + 1) * UINT64_C(0x9E3779B97F4A7C15);
  bits = (bits ^ bits >> 30) * UINT64_C(0xBF58476D1CE4E5B9);
  bits = (bits ^ bits >> 27) * UINT64_C(0x94D049BB133111EB);
  return bits ^ bits >> 31;
}

/* `sequence` is a problem's number in its list, or a sequence's or a member's in its batch. */
COVEY_INLINE uint64_t covey_dropout_state(const covey_dropout *dropout, int64_t sequence) {
  const uint64_t seed = dropout->seed + (dropout->seed_addend ? *dropout->seed_addend : 0);
  return covey_random_bits(covey_random_bits(seed, 0), (uint64_t)sequence);
}

/* Keys count as the tokens of a head of their own. */
enum { COVEY_HEAD_OF_KEYS = -1 };

/* `token` counts from the sequence's first. */
COVEY_INLINE uint32_t covey_dropout_word(uint64_t state, int32_t head, int32_t token) {
  const uint64_t counter = (uint64_t)(uint32_t)head << 32 | (uint32_t)token;
  return (uint32_t)(covey_random_bits(state, counter) >> 32) | 1;
}

COVEY_INLINE bool covey_dropout_keeps(uint32_t threshold, uint32_t query_word, uint32_t key_word) {
  return query_word * key_word >= threshold;
}

#endif
