/* The offsets that cut one side into groups. Shared by host and device. */
#ifndef COVEY_CORE_OFFSETS_H
#define COVEY_CORE_OFFSETS_H

#include "core/inline.h"
#include "covey.h"

typedef struct covey_offsets {
  const void *ends; /* In the device's memory. */
  int64_t count;
  int64_t limit; /* The side's length. */
  covey_index_type type;
} covey_offsets;

/* Group `index` covers `start` up to `end`. The one after the last is what no group covers. */
typedef struct covey_group {
  int64_t index, start, end;
} covey_group;

COVEY_INLINE int covey_index_size(covey_index_type type) { return type == COVEY_INT64 ? 8 : 4; }

COVEY_INLINE int64_t covey_index_at(const void *array, covey_index_type type, int64_t at) {
  return type == COVEY_INT64 ? ((const int64_t *)array)[at] : ((const int32_t *)array)[at];
}

/* Whether an end is negative, falls or passes the limit, given that those before it are good. No
 * branch comes between the two loads, so that a GPU overlaps them. */
COVEY_INLINE bool covey_is_bad_offset(const covey_offsets *offsets, int64_t at) {
  const int64_t end = covey_index_at(offsets->ends, offsets->type, at);
  const int64_t before = covey_index_at(offsets->ends, offsets->type, at - (at > 0));
  return (end < before) | ((uint64_t)end > (uint64_t)offsets->limit);
}

#endif
