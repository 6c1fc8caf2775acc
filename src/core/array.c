#include "core/array.h"

#include <stdio.h>

typedef struct numbers {
  char text[80];
} numbers;

static numbers joined(const int64_t *values, int count, const char *separator) {
  numbers all = {""};
  for (int at = 0, length = 0; at < count; ++at) {
    length += snprintf(all.text + length, sizeof all.text - (size_t)length, "%s%" PRId64,
                       at ? separator : "", values[at]);
  }
  return all;
}

static const char *element_name(const covey_array *array) {
  return array->holds_integers ? "integer" : covey_dtype_name(array->dtype);
}

covey_layout_words covey_layout_of(const covey_array *array) {
  covey_layout_words words;
  snprintf(words.text, sizeof words.text, "%s (%s) at %p with strides (%s)",
           joined(array->lengths, array->sides, " by ").text, element_name(array), array->data,
           joined(array->strides, array->sides, ", ").text);
  return words;
}

covey_status covey_refuse_array(int64_t index, int kind, const covey_array *array) {
  const numbers shape = joined(array->lengths, array->sides, " by ");
  const numbers strides = joined(array->strides, array->sides, ", ");
  switch (kind) {
  case COVEY_FAULT_NULL:
    return COVEY_FAIL(COVEY_INVALID_ARGUMENT, COVEY_PROBLEM "%s is null but is %s", index,
                      array->name, shape.text);
  case COVEY_FAULT_MISALIGNED:
    return COVEY_FAIL(COVEY_INVALID_ARGUMENT,
                      COVEY_PROBLEM "%s's address %p is not aligned to its %d-byte %s elements",
                      index, array->name, array->data, covey_dtype_size(array->dtype),
                      element_name(array));
  case COVEY_FAULT_OVERFLOW:
    return COVEY_FAIL(COVEY_INVALID_ARGUMENT,
                      COVEY_PROBLEM "%s is %s with strides (%s), which overflows the address space",
                      index, array->name, shape.text, strides.text);
  default:
    return COVEY_FAIL(COVEY_INVALID_ARGUMENT,
                      COVEY_PROBLEM "the output %s is %s with strides (%s); a zero stride would "
                                    "write many results to one element",
                      index, array->name, shape.text, strides.text);
  }
}
