/* Seeded random numbers that are the same on every machine (SplitMix64). */
#ifndef TESTS_RNG_H
#define TESTS_RNG_H

#include <stdbool.h>
#include <stdint.h>

#define COUNT_OF(array) ((int64_t)(sizeof(array) / sizeof((array)[0])))
#define RNG_PICK(r, array) ((array)[rng_between((r), 0, COUNT_OF(array) - 1)])

typedef struct rng {
  uint64_t state;
} rng;

/* The index-th number of the sequence that `seed` starts. */
static inline uint64_t rng_at(uint64_t seed, uint64_t index) {
  uint64_t x = seed + (index + 1) * UINT64_C(0x9e3779b97f4a7c15);
  x = (x ^ (x >> 30)) * UINT64_C(0xbf58476d1ce4e5b9);
  x = (x ^ (x >> 27)) * UINT64_C(0x94d049bb133111eb);
  return x ^ (x >> 31);
}

static inline uint64_t rng_next(rng *r) { return r->state = rng_at(r->state, 0); }

/* Both ends are included. */
static inline int64_t rng_between(rng *r, int64_t low, int64_t high) {
  return low + (int64_t)(rng_next(r) % (uint64_t)(high - low + 1));
}

static inline bool rng_percent(rng *r, int percent) { return rng_between(r, 0, 99) < percent; }

/* A size from 0 to `limit`, often on or beside a multiple of a tile's side. */
static inline int64_t rng_extent(rng *r, int64_t limit) {
  int64_t kind = rng_between(r, 0, 99);
  if (kind < 3) return 0;
  if (kind < 8) return 1;
  if (kind < 45) return rng_between(r, 1, limit);
  int64_t step = INT64_C(8) << rng_between(r, 0, 5);
  while (step > limit) step /= 2;
  int64_t multiple = step * rng_between(r, 1, limit / step);
  return kind < 72 ? multiple : multiple + rng_between(r, -1, multiple < limit);
}

/* An offset that is likely to be out of order, or outside 0 to `length`. */
static inline int64_t rng_wild_index(rng *r, int64_t length, bool is_long) {
  /* Some 64-bit ones have a low half that would do. */
  const int64_t spoiled[] = {-1,
                             rng_between(r, 0, length) / 4,
                             rng_between(r, 0, length),
                             length + 1,
                             length + rng_between(r, 1, 1000),
                             is_long ? INT64_MAX : INT32_MAX,
                             is_long ? INT64_MIN : INT32_MIN,
                             is_long ? (INT64_C(1) << 32) + length / 2 : -length,
                             is_long ? length - (INT64_C(1) << 32) : 0};
  return RNG_PICK(r, spoiled);
}

#endif
