/* One strided argument of a problem, and its faults in words. */
#ifndef COVEY_API_ARRAY_H
#define COVEY_API_ARRAY_H

#include <inttypes.h>

#include "base/dtype.h"

/* How a message about one problem begins. It takes the problem's index. */
#define COVEY_PROBLEM "problem %" PRId64 ": "

typedef struct covey_array {
  const char *name;
  const void *data;
  covey_dtype dtype;
  int sides; /* 2 or 3. */
  int64_t lengths[3], strides[3];
} covey_array;

/* `kind` is COVEY_FAULT_NULL, _MISALIGNED, _OVERFLOW or _ZERO_STRIDE. */
covey_status covey_refuse_array(int64_t index, int kind, const covey_array *array);

#endif
