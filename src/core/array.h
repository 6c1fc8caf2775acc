/* One operand of one problem as a strided array, the checks on it, and its faults in words. */
#ifndef COVEY_CORE_ARRAY_H
#define COVEY_CORE_ARRAY_H

#include <inttypes.h>

#include "core/error.h"
#include "core/fault.h"
#include "core/operand.h"

typedef enum covey_role { COVEY_UNUSED, COVEY_READ, COVEY_WRITTEN } covey_role;

typedef struct covey_array {
  const covey_names *names;
  const void *data;
  covey_dtype dtype; /* COVEY_DTYPE_DEFAULT for booleans, and for integers of one byte. */
  int rank;
  int64_t lengths[COVEY_MAX_RANK], strides[COVEY_MAX_RANK];
  bool holds_integers; /* Of the dtype's size. */
  covey_role role;
} covey_array;

static inline int covey_element_size(const covey_array *array) {
  return array->dtype == COVEY_DTYPE_DEFAULT ? 1 : covey_dtype_size(array->dtype);
}

static inline const char *covey_name_in(covey_language language, const covey_names *names) {
  return language == COVEY_LANGUAGE_C ? names->c : names->python;
}

/* ---- From a table's row ---------------------------------------------------------------------- */

static inline const void *covey_field_of(const covey_operand_row *row,
                                         const covey_problem_view *problem, size_t at) {
  return (const char *)problem->records[row->record] + at;
}

static inline const void *covey_address_of(const covey_operand_row *row,
                                           const covey_problem_view *problem) {
  return *(const void *const *)covey_field_of(row, problem, row->at);
}

static inline covey_index_type covey_index_type_of(const covey_operand_row *row,
                                                   const covey_problem_view *problem) {
  if (row->dtype == COVEY_INT32_INDEX) return COVEY_INT32;
  return *(const covey_index_type *)covey_field_of(row, problem, row->type_at);
}

static inline covey_dtype covey_dtype_of(const covey_operand_row *row,
                                         const covey_problem_view *problem) {
  if (!covey_holds_integers(row)) return problem->dtypes[row->dtype];
  return covey_index_type_of(row, problem) == COVEY_INT64 ? COVEY_F64 : COVEY_F32;
}

/* The record of an operand that the call has no use for may be missing. */
static inline covey_role covey_role_of(const covey_operand_row *row,
                                       const covey_problem_view *problem) {
  if (!((row->readers | row->writers) & problem->uses)) return COVEY_UNUSED;
  if ((row->optional_for & problem->uses) && !covey_address_of(row, problem)) return COVEY_UNUSED;
  return row->writers & problem->uses ? COVEY_WRITTEN : COVEY_READ;
}

static inline covey_array covey_array_of(const covey_operand_row *row,
                                         const covey_problem_view *problem) {
  covey_array array = {.names = &row->names,
                       .data = covey_address_of(row, problem),
                       .dtype = covey_dtype_of(row, problem),
                       .rank = row->rank,
                       .lengths = {1, 1, 1, 1},
                       .holds_integers = covey_holds_integers(row),
                       .role = covey_role_of(row, problem)};
  const int64_t *strides = covey_field_of(row, problem, row->at + sizeof array.data);
  COVEY_UNROLLED for (int side = 0; side < COVEY_MAX_RANK; ++side) {
    if (side >= row->rank) break;
    array.lengths[side] = problem->sides[row->sides[side]];
    array.strides[side] = row->is_dense ? 1 : strides[side];
  }
  if (row->is_dense && row->rank == 2) array.strides[0] = array.lengths[1];
  if (row->sums_first_side && array.strides[0] == 0)
    array.lengths[0] = covey_min(array.lengths[0], 1);
  return array;
}

/* `count` such arrays, as one with another side in front. */
static inline covey_array covey_stack_of(covey_array array, int64_t count, int64_t stride) {
  for (int side = array.rank++; side > 0; --side) {
    array.lengths[side] = array.lengths[side - 1];
    array.strides[side] = array.strides[side - 1];
  }
  array.lengths[0] = count;
  array.strides[0] = stride;
  return array;
}

/* Of a table's first `count` rows. */
static inline void covey_arrays_of(const covey_operand_table *table, int count,
                                   const covey_problem_view *problem, covey_array *arrays) {
  COVEY_UNROLLED for (int at = 0; at < count; ++at) {
    arrays[at] = covey_array_of(&table->operands[at], problem);
  }
}

/* ---- Words ----------------------------------------------------------------------------------- */

/* Here and below, `index` is the problem's, or COVEY_NOT_IN_A_LIST. */

/* How a message about an array begins: "problem 3: the output D" in C, and "out[3]" in Python.
 * `c_words` is "the output " there, or empty. */
covey_phrase covey_subject(covey_language language, int64_t index, const char *c_words,
                           const covey_array *array);

/* How it names another: "A of problem 1", or "A[1]". */
covey_phrase covey_object(covey_language language, int64_t index, const covey_array *array);

typedef struct covey_layout_words {
  char text[256];
} covey_layout_words;

/* Such as "5 by 6 (f16) at 0x7f00 with strides (6, 1)". */
covey_layout_words covey_layout_of(const covey_array *array);

/* `kind` is COVEY_FAULT_NULL, _MISALIGNED, _OVERFLOW or _ZERO_STRIDE. */
__attribute__((cold)) covey_status covey_refuse_array(int64_t index, int kind,
                                                      const covey_array *array);

/* ---- Checks ---------------------------------------------------------------------------------- */

static inline covey_status covey_check_size(int64_t index, const char *name, int64_t size,
                                            int64_t limit) {
  if (size < 0)
    return COVEY_FAIL_PROBLEM(index, COVEY_INVALID_ARGUMENT, "%s is negative: %" PRId64, name,
                              size);
  if (size <= limit) return COVEY_OK;
  return COVEY_FAIL_PROBLEM(index, COVEY_UNSUPPORTED, "%s is %" PRId64 "; the limit is %" PRId64,
                            name, size, limit);
}

static inline covey_status covey_check_sides(int64_t index, const covey_operand_table *table,
                                             const covey_problem_view *problem) {
  COVEY_UNROLLED for (int at = 0; at < table->side_count; ++at) {
    const covey_side_row *side = &table->sides[at];
    if (side->c_name)
      COVEY_TRY(covey_check_size(index, side->c_name, problem->sides[at], side->limit));
  }
  return COVEY_OK;
}

static inline bool covey_array_is_empty(const covey_array *array) {
  COVEY_UNROLLED for (int side = 0; side < COVEY_MAX_RANK; ++side) {
    if (side < array->rank && array->lengths[side] == 0) return true;
  }
  return false;
}

static inline bool covey_array_is_used(const covey_array *array) {
  return array->role != COVEY_UNUSED && !covey_array_is_empty(array);
}

static inline covey_status covey_check_array(int64_t index, covey_array array) {
  if (!covey_array_is_used(&array)) return COVEY_OK;
  int fault = 0;
  for (int side = 0; side < array.rank; ++side) {
    const int64_t length = array.lengths[side], stride = array.strides[side];
    if (array.role == COVEY_WRITTEN && length > 1 && stride == 0) fault = COVEY_FAULT_ZERO_STRIDE;
    if (!covey_reach_fits(length, stride)) fault = COVEY_FAULT_OVERFLOW;
  }
  if ((uintptr_t)array.data & (covey_element_size(&array) - 1)) fault = COVEY_FAULT_MISALIGNED;
  if (!array.data) fault = COVEY_FAULT_NULL;
  if (!fault) return COVEY_OK;
  const covey_array faulty = array; /* A copy, so that the sound one can stay in registers. */
  return covey_refuse_array(index, fault, &faulty);
}

#endif
