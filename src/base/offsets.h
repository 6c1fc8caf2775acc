/* The offsets that cut one side into groups. Shared by host and device. */
#ifndef COVEY_BASE_OFFSETS_H
#define COVEY_BASE_OFFSETS_H

#include "base/inline.h"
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

#endif
