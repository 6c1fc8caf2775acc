/* One strided argument of a problem, and its faults in words. */
#ifndef COVEY_API_ARRAY_H
#define COVEY_API_ARRAY_H

#include <inttypes.h>

#include "base/error.h"
#include "base/fault.h"

/* How a message about one problem begins. It takes the problem's index. */
#define COVEY_PROBLEM "problem %" PRId64 ": "

typedef struct covey_array {
  const char *name;
  const void *data;
  covey_dtype dtype;
  int sides; /* Up to 3. */
  int64_t lengths[3], strides[3];
  bool holds_integers; /* Of the dtype's size. */
} covey_array;

/* `kind` is COVEY_FAULT_NULL, _MISALIGNED, _OVERFLOW or _ZERO_STRIDE. */
covey_status covey_refuse_array(int64_t index, int kind, const covey_array *array);

static inline covey_status covey_check_size(int64_t index, const char *name, int64_t size,
                                            int64_t limit) {
  if (size < 0)
    return COVEY_FAIL(COVEY_INVALID_ARGUMENT, COVEY_PROBLEM "%s is negative: %" PRId64, index, name,
                      size);
  if (size <= limit) return COVEY_OK;
  return COVEY_FAIL(COVEY_UNSUPPORTED, COVEY_PROBLEM "%s is %" PRId64 "; the limit is %" PRId64,
                    index, name, size, limit);
}

static inline bool covey_array_is_empty(const covey_array *array) {
  for (int side = 0; side < array->sides; ++side)
    if (array->lengths[side] == 0) return true;
  return false;
}

static inline covey_status covey_check_array(int64_t index, covey_array array, bool is_output) {
  if (covey_array_is_empty(&array)) return COVEY_OK;
  int fault = 0;
  for (int side = 0; side < array.sides; ++side) {
    const int64_t length = array.lengths[side], stride = array.strides[side];
    if (is_output && length > 1 && stride == 0) fault = COVEY_FAULT_ZERO_STRIDE;
    if (!covey_reach_fits(length, stride)) fault = COVEY_FAULT_OVERFLOW;
  }
  if ((uintptr_t)array.data & (covey_dtype_size(array.dtype) - 1)) fault = COVEY_FAULT_MISALIGNED;
  if (!array.data) fault = COVEY_FAULT_NULL;
  return fault ? covey_refuse_array(index, fault, &array) : COVEY_OK;
}

#endif
