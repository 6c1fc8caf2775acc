/* Clears a call whose outputs each have an address range to themselves, in whatever order. */
#include <string.h>

#include "core/overlap/overlap.h"
#include "core/workspace.h"

/* Up to this length, moving ranges one by one costs less than counting digits. */
enum { SHORT_LIST = 48, DIGIT_BITS = 8, DIGITS = 1 << DIGIT_BITS };

typedef struct range_list {
  covey_range *ranges;
  size_t count;
} range_list;

static void sort_by_insertion(range_list list) {
  for (size_t next = 1; next < list.count; ++next) {
    const covey_range range = list.ranges[next];
    size_t at = next;
    for (; at > 0 && list.ranges[at - 1].first > range.first; --at)
      list.ranges[at] = list.ranges[at - 1];
    list.ranges[at] = range;
  }
}

static void sort_by_digit(range_list from, int shift, covey_range *to) {
  size_t places[DIGITS] = {0};
  for (size_t at = 0; at < from.count; ++at) ++places[(from.ranges[at].first >> shift) % DIGITS];
  for (size_t digit = 0, place = 0; digit < DIGITS; ++digit) {
    const size_t count = places[digit];
    places[digit] = place;
    place += count;
  }
  for (size_t at = 0; at < from.count; ++at)
    to[places[(from.ranges[at].first >> shift) % DIGITS]++] = from.ranges[at];
}

/* By first byte. The result lies where the list did, or in `spare`. */
static range_list sorted(range_list list, covey_range *spare) {
  uint64_t differing_bits = 0;
  bool rises = true;
  for (size_t at = 1; at < list.count; ++at) {
    differing_bits |= list.ranges[at].first ^ list.ranges[0].first;
    rises &= list.ranges[at].first >= list.ranges[at - 1].first;
  }
  if (rises || list.count <= SHORT_LIST) {
    sort_by_insertion(list);
    return list;
  }
  while (differing_bits) {
    const int shift = __builtin_ctzll(differing_bits);
    differing_bits &= ~((uint64_t)(DIGITS - 1) << shift);
    sort_by_digit(list, shift, spare);
    covey_range *const emptied = list.ranges;
    list.ranges = spare;
    spare = emptied;
  }
  return list;
}

/* The outputs are sorted and apart, so only the last that starts by the input's end can meet it. */
static bool meets_an_output(covey_range input, range_list outputs) {
  const covey_range *found = outputs.ranges;
  if (!covey_ranges_meet(input, (covey_range){found->first, found[outputs.count - 1].last}))
    return false;
  for (size_t left = outputs.count; left > 1; left -= left / 2)
    found += found[left / 2].first <= input.last ? left / 2 : 0;
  return found->last >= input.first;
}

/* `room` is for the outputs twice over, and then for the inputs. */
static bool ranges_are_apart(const covey_call_arrays *operands, covey_range *room) {
  const size_t most_outputs = (size_t)operands->problems * (size_t)operands->most_outputs;
  range_list outputs = {room, 0}, inputs = {room + 2 * most_outputs, 0};
  for (int64_t problem = 0; problem < operands->problems; ++problem) {
    covey_array arrays[COVEY_MOST_OPERANDS];
    operands->describe(operands->call, problem, arrays);
    for (const covey_array *array = arrays; array < arrays + operands->per_problem; ++array) {
      if (!covey_array_is_used(array)) continue;
      if (array->role == COVEY_WRITTEN && !covey_sides_nest(array)) return false;
      range_list *list = array->role == COVEY_WRITTEN ? &outputs : &inputs;
      list->ranges[list->count++] = covey_range_of(array);
    }
  }
  if (outputs.count == 0) return true;
  outputs = sorted(outputs, room + most_outputs);
  for (size_t at = 1; at < outputs.count; ++at)
    if (outputs.ranges[at].first <= outputs.ranges[at - 1].last) return false;
  for (size_t at = 0; at < inputs.count; ++at)
    if (meets_an_output(inputs.ranges[at], outputs)) return false;
  return true;
}

covey_status covey_check_overlaps(const covey_call_arrays *operands) {
  const size_t ranges_each = (size_t)operands->per_problem + 2 * (size_t)operands->most_outputs;
  covey_workspace workspace;
  COVEY_TRY(covey_workspace_acquire(&workspace, (size_t)operands->problems,
                                    ranges_each * sizeof(covey_range)));
  const bool apart = ranges_are_apart(operands, workspace.data);
  covey_workspace_release(&workspace);
  return apart ? COVEY_OK : covey_search_overlaps(operands);
}

typedef struct array_list {
  const covey_array *arrays;
  int count;
} array_list;

static void copy_arrays(const void *call, int64_t problem, covey_array *arrays) {
  (void)problem;
  const array_list *list = call;
  memcpy(arrays, list->arrays, (size_t)list->count * sizeof *arrays);
}

/* With one problem, the survey's blocks are the arrays' own ranges. */
covey_status covey_check_overlaps_among(const covey_array *arrays, int count) {
  covey_survey survey;
  covey_survey_start(&survey, count);
  covey_survey_add(&survey, arrays, count);
  if (covey_survey_is_clear(&survey, count)) return COVEY_OK;
  const array_list list = {arrays, count};
  return covey_search_overlaps(&(covey_call_arrays){&list, 1, count, count, copy_arrays, false});
}
