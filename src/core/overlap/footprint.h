/* The bytes that a strided array covers, and exact tests of whether any is covered twice. */
#ifndef COVEY_CORE_OVERLAP_FOOTPRINT_H
#define COVEY_CORE_OVERLAP_FOOTPRINT_H

#include "core/array.h"

/* Any of 0, stride, 2 * stride and so on, up to steps * stride. */
typedef struct covey_term {
  uint64_t stride, steps;
} covey_term;

/* The bytes at `first` plus one value of each term. Strides rise, from 1 for the bytes that lie
 * side by side. Sums wrap round as addresses do. */
typedef struct covey_footprint {
  uint64_t first;
  int count;
  covey_term terms[COVEY_MAX_RANK + 1];
} covey_footprint;

/* The question is hard in general, so a search gives up after two million steps. */
typedef enum covey_sharing { COVEY_APART, COVEY_SHARED, COVEY_UNDECIDED } covey_sharing;

/* Here and below, an array is sound and not empty. */
covey_footprint covey_footprint_of(const covey_array *array);

covey_sharing covey_sharing_between(const covey_footprint *a, const covey_footprint *b);

/* Whether two of the array's elements lie at one address. No side over 1 has a stride of 0. */
covey_sharing covey_sharing_within(const covey_array *array);

/* The greatest sum of `count` terms. */
static inline uint64_t covey_reach_of(const covey_term *terms, int count) {
  uint64_t reach = 0;
  for (int at = 0; at < count; ++at) reach += terms[at].stride * terms[at].steps;
  return reach;
}

static inline uint64_t covey_gcd(uint64_t a, uint64_t b) {
  while (b != 0 && b != a) {
    const uint64_t rest = a % b;
    a = b;
    b = rest;
  }
  return a;
}

#endif
