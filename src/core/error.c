#include "core/error.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

#include "core/operand.h"

static _Thread_local char last_errors[COVEY_LANGUAGES][512];

covey_phrase covey_problem_prefix(covey_language language, int64_t index) {
  covey_phrase prefix = {""};
  const bool is_alone = index == COVEY_NOT_IN_A_LIST;
  if (!is_alone || language == COVEY_LANGUAGE_C)
    (void)snprintf(prefix.text, sizeof prefix.text, "problem %" PRId64 ": ", is_alone ? 0 : index);
  return prefix;
}

__attribute__((format(printf, 3, 0))) static void
set_message(covey_language language, const char *prefix, const char *format, va_list arguments) {
  char *message = last_errors[language];
  const size_t length = (size_t)snprintf(message, sizeof last_errors[0], "%s", prefix);
  va_list copy;
  va_copy(copy, arguments);
  (void)vsnprintf(message + length, sizeof last_errors[0] - length, format, copy);
  va_end(copy);
}

void covey_set_error(const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  for (covey_language in = COVEY_LANGUAGE_C; (int)in < COVEY_LANGUAGES; ++in)
    set_message(in, "", format, arguments);
  va_end(arguments);
}

void covey_set_error_in(covey_language language, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  set_message(language, "", format, arguments);
  va_end(arguments);
}

void covey_set_problem_error(int64_t index, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  for (covey_language in = COVEY_LANGUAGE_C; (int)in < COVEY_LANGUAGES; ++in)
    set_message(in, covey_problem_prefix(in, index).text, format, arguments);
  va_end(arguments);
}

void covey_set_option_error(const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  for (covey_language in = COVEY_LANGUAGE_C; (int)in < COVEY_LANGUAGES; ++in)
    set_message(in, in == COVEY_LANGUAGE_C ? "options." : "", format, arguments);
  va_end(arguments);
}

const char *covey_last_error(void) { return last_errors[COVEY_LANGUAGE_C]; }

const char *covey_last_error_in(covey_language language) {
  return last_errors[(unsigned)language < COVEY_LANGUAGES ? language : COVEY_LANGUAGE_C];
}

const char *covey_status_name(covey_status status) {
  switch (status) {
  case COVEY_OK: return "COVEY_OK";
  case COVEY_INVALID_ARGUMENT: return "COVEY_INVALID_ARGUMENT";
  case COVEY_UNSUPPORTED: return "COVEY_UNSUPPORTED";
  case COVEY_OUT_OF_MEMORY: return "COVEY_OUT_OF_MEMORY";
  case COVEY_NO_DEVICE: return "COVEY_NO_DEVICE";
  case COVEY_DRIVER_ERROR: return "COVEY_DRIVER_ERROR";
  }
  return "unknown status";
}
