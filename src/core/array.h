/* One strided argument of a problem, and its faults in words. */
#ifndef COVEY_CORE_ARRAY_H
#define COVEY_CORE_ARRAY_H

#include <inttypes.h>

#include "core/error.h"
#include "core/fault.h"

/* How a message about one problem begins. It takes the problem's index. */
#define COVEY_PROBLEM "problem %" PRId64 ": "

/* For a loop over operands or sides: inlined and unrolled, their descriptions cost nothing. */
#define COVEY_UNROLLED _Pragma("GCC unroll 10")

enum { COVEY_MOST_SIDES = 3 };

typedef enum covey_role { COVEY_UNUSED, COVEY_READ, COVEY_WRITTEN } covey_role;

typedef struct covey_array {
  const char *name;
  const void *data;
  covey_dtype dtype;
  int sides;
  int64_t lengths[COVEY_MOST_SIDES], strides[COVEY_MOST_SIDES];
  bool holds_integers; /* Of the dtype's size. */
  covey_role role;
} covey_array;

static inline covey_array covey_matrix(const char *name, covey_role role, covey_input given,
                                       covey_dtype dtype, int64_t rows, int64_t cols) {
  return (covey_array){
      name,  given.data, dtype, 2, {rows, cols, 1}, {given.row_stride, given.col_stride, 0},
      false, role};
}

static inline covey_array covey_index_array(const char *name, covey_role role, const void *data,
                                            covey_index_type type, int64_t length) {
  const covey_dtype as_wide = type == COVEY_INT64 ? COVEY_F64 : COVEY_F32;
  return (covey_array){name, data, as_wide, 1, {length, 1, 1}, {1, 0, 0}, true, role};
}

typedef struct covey_layout_words {
  char text[208];
} covey_layout_words;

/* Such as "5 by 6 (f16) at 0x7f00 with strides (6, 1)". */
covey_layout_words covey_layout_of(const covey_array *array);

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
  COVEY_UNROLLED for (int side = 0; side < array->sides; ++side) {
    if (array->lengths[side] == 0) return true;
  }
  return false;
}

static inline bool covey_array_is_used(const covey_array *array) {
  return array->role != COVEY_UNUSED && !covey_array_is_empty(array);
}

static inline covey_status covey_check_array(int64_t index, covey_array array) {
  if (!covey_array_is_used(&array)) return COVEY_OK;
  int fault = 0;
  for (int side = 0; side < array.sides; ++side) {
    const int64_t length = array.lengths[side], stride = array.strides[side];
    if (array.role == COVEY_WRITTEN && length > 1 && stride == 0) fault = COVEY_FAULT_ZERO_STRIDE;
    if (!covey_reach_fits(length, stride)) fault = COVEY_FAULT_OVERFLOW;
  }
  if ((uintptr_t)array.data & (covey_dtype_size(array.dtype) - 1)) fault = COVEY_FAULT_MISALIGNED;
  if (!array.data) fault = COVEY_FAULT_NULL;
  return fault ? covey_refuse_array(index, fault, &array) : COVEY_OK;
}

#endif
