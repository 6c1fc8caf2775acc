#include "core/array.h"

#include <stdio.h>
#include <string.h>

typedef struct numbers {
  char text[96];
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
  if (array->dtype == COVEY_DTYPE_DEFAULT) return array->holds_integers ? "byte" : "boolean";
  return array->holds_integers ? "integer" : covey_dtype_name(array->dtype);
}

covey_layout_words covey_layout_of(const covey_array *array) {
  covey_layout_words words;
  snprintf(words.text, sizeof words.text, "%s (%s) at %p with strides (%s)",
           joined(array->lengths, array->rank, " by ").text, element_name(array), array->data,
           joined(array->strides, array->rank, ", ").text);
  return words;
}

static covey_phrase in_python(int64_t index, const covey_array *array) {
  const char *name = covey_python_name(array->names, index);
  covey_phrase phrase;
  if (index == COVEY_NOT_IN_A_LIST)
    snprintf(phrase.text, sizeof phrase.text, "%s", name);
  else
    snprintf(phrase.text, sizeof phrase.text, "%s[%" PRId64 "]", name, index);
  return phrase;
}

covey_phrase covey_subject(covey_language language, int64_t index, const char *c_words,
                           const covey_array *array) {
  if (language == COVEY_LANGUAGE_PYTHON) return in_python(index, array);
  covey_phrase phrase = covey_problem_prefix(language, index);
  const size_t length = strlen(phrase.text);
  snprintf(phrase.text + length, sizeof phrase.text - length, "%s%s", c_words, array->names->c);
  return phrase;
}

covey_phrase covey_object(covey_language language, int64_t index, const covey_array *array) {
  if (language == COVEY_LANGUAGE_PYTHON) return in_python(index, array);
  covey_phrase phrase;
  snprintf(phrase.text, sizeof phrase.text, "%s of problem %" PRId64, array->names->c,
           index == COVEY_NOT_IN_A_LIST ? 0 : index);
  return phrase;
}

covey_status covey_refuse_array(int64_t index, int kind, const covey_array *array) {
  const numbers shape = joined(array->lengths, array->rank, " by ");
  const numbers strides = joined(array->strides, array->rank, ", ");
  switch (kind) {
  case COVEY_FAULT_NULL:
    return COVEY_FAIL_IN(language, COVEY_INVALID_ARGUMENT, "%s is null but is %s",
                         covey_subject(language, index, "", array).text, shape.text);
  case COVEY_FAULT_MISALIGNED:
    return COVEY_FAIL_IN(language, COVEY_INVALID_ARGUMENT,
                         "%s's address %p is not aligned to its %d-byte %s elements",
                         covey_subject(language, index, "", array).text, array->data,
                         covey_dtype_size(array->dtype), element_name(array));
  case COVEY_FAULT_OVERFLOW:
    return COVEY_FAIL_IN(language, COVEY_INVALID_ARGUMENT,
                         "%s is %s with strides (%s), which overflows the address space",
                         covey_subject(language, index, "", array).text, shape.text, strides.text);
  default:
    return COVEY_FAIL_IN(
        language, COVEY_INVALID_ARGUMENT,
        "%s is %s with strides (%s); a zero stride would write many results to one element",
        covey_subject(language, index, "the output ", array).text, shape.text, strides.text);
  }
}
