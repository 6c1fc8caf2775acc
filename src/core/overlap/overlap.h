/* Refuses a call in which an output shares a byte with itself, another output or an input.
 *
 * Three stages do that, each slower than the last and reached only if that one is in doubt: a
 * survey that a list takes in passing, a sort of the arrays' address ranges (ranges.c), and an
 * exact search for arrays whose ranges interleave (search.c). */
#ifndef COVEY_CORE_OVERLAP_OVERLAP_H
#define COVEY_CORE_OVERLAP_OVERLAP_H

#include <stdlib.h>

#include "core/array.h"

/* The arrays of a call, all of them sound. */
typedef struct covey_call_arrays {
  const void *call;
  int64_t problems;
  int per_problem, most_outputs; /* Of one problem. */
  /* Sets `per_problem` arrays. An input that is rightly its problem's output counts as unused. */
  void (*describe)(const void *call, int64_t problem, covey_array *arrays);
  bool is_list; /* Whether the caller gave a list, even of one. */
} covey_call_arrays;

/* The last two stages. */
covey_status covey_check_overlaps(const covey_call_arrays *operands);

/* The same for a call that is one problem. */
covey_status covey_check_overlaps_among(const covey_array *arrays, int count);

/* The last stage alone. */
covey_status covey_search_overlaps(const covey_call_arrays *operands);

/* All checks on the arrays of a call that is one problem, whose sides are sound. */
static inline covey_status covey_check_operands(const covey_operand_table *table,
                                                const covey_problem_view *problem,
                                                bool fresh_outputs) {
  covey_array used[COVEY_MOST_OPERANDS];
  int count = 0;
  COVEY_UNROLLED for (int at = 0; at < table->operand_count; ++at) {
    if (covey_role_of(&table->operands[at], problem) == COVEY_UNUSED) continue;
    const covey_array array = covey_array_of(&table->operands[at], problem);
    COVEY_TRY(covey_check_array(COVEY_NOT_IN_A_LIST, array));
    if (!fresh_outputs) used[count++] = array;
  }
  return count ? covey_check_overlaps_among(used, count) : COVEY_OK;
}

/* From one byte to another, both included. */
typedef struct covey_range {
  uint64_t first, last;
} covey_range;

static inline bool covey_ranges_meet(covey_range a, covey_range b) {
  return a.first <= b.last && b.first <= a.last;
}

static inline covey_range covey_range_around(covey_range a, covey_range b) {
  return (covey_range){a.first < b.first ? a.first : b.first, a.last > b.last ? a.last : b.last};
}

/* What wraps round the end of the address space gets all of it. */
static inline covey_range covey_range_from(uint64_t first, int64_t bytes) {
  const uint64_t last = first + (uint64_t)(bytes - 1);
  return first <= last ? (covey_range){first, last} : (covey_range){0, UINT64_MAX};
}

static inline covey_range covey_range_of(const covey_array *array) {
  const int64_t size = covey_element_size(array);
  int64_t back = 0, across = 0;
  COVEY_UNROLLED for (int side = 0; side < array->rank; ++side) {
    const int64_t reach = (array->lengths[side] - 1) * array->strides[side];
    back += covey_min(reach, 0);
    across += llabs(reach);
  }
  return covey_range_from((uintptr_t)array->data + (uint64_t)(back * size), (across + 1) * size);
}

/* Whether each stride steps over all the finer sides, which keeps the array's elements apart. */
static inline bool covey_sides_nest(const covey_array *array) {
  bool nest = true;
  COVEY_UNROLLED for (int side = 0; side < array->rank; ++side) {
    const int64_t stride = llabs(array->strides[side]);
    int64_t finer = 0;
    COVEY_UNROLLED for (int other = 0; other < array->rank; ++other) {
      const int64_t other_stride = llabs(array->strides[other]);
      if (other != side && other_stride <= stride)
        finer += (array->lengths[other] - 1) * other_stride;
    }
    nest &= array->lengths[side] == 1 || stride > finer;
  }
  return nest;
}

/* The first stage. Lists are often cut from blocks, one for each operand, with outputs in order. */
typedef struct covey_survey {
  covey_range blocks[COVEY_MOST_OPERANDS];
  uint32_t written; /* A bit for each operand. */
  bool in_doubt;
} covey_survey;

static inline void covey_survey_start(covey_survey *survey, int per_problem) {
  for (int at = 0; at < per_problem; ++at) survey->blocks[at] = (covey_range){UINT64_MAX, 0};
  survey->written = 0;
  survey->in_doubt = false;
}

static inline void covey_survey_input(covey_survey *survey, int operand, covey_range range) {
  survey->blocks[operand] = covey_range_around(survey->blocks[operand], range);
}

static inline void covey_survey_output(covey_survey *survey, int operand, covey_range range,
                                       bool sides_nest) {
  survey->written |= UINT32_C(1) << operand;
  survey->in_doubt |= range.first <= survey->blocks[operand].last || !sides_nest;
  survey->blocks[operand] = covey_range_around(survey->blocks[operand], range);
}

static inline void covey_survey_add(covey_survey *survey, const covey_array *arrays,
                                    int per_problem) {
  COVEY_UNROLLED for (int at = 0; at < per_problem; ++at) {
    const covey_array *array = &arrays[at];
    if (!covey_array_is_used(array)) continue;
    if (array->role == COVEY_WRITTEN) {
      covey_survey_output(survey, at, covey_range_of(array), covey_sides_nest(array));
    } else {
      covey_survey_input(survey, at, covey_range_of(array));
    }
  }
}

static inline bool covey_survey_is_clear(const covey_survey *survey, int per_problem) {
  COVEY_UNROLLED for (int output = 0; output < per_problem; ++output) {
    if (!(survey->written >> output & 1)) continue;
    COVEY_UNROLLED for (int other = 0; other < per_problem; ++other) {
      if (other != output && covey_ranges_meet(survey->blocks[output], survey->blocks[other]))
        return false;
    }
  }
  return !survey->in_doubt;
}

#endif
