#include "core/error.h"

#include <stdarg.h>
#include <stdio.h>

static _Thread_local char last_error[512];

void covey_set_error(const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  (void)vsnprintf(last_error, sizeof last_error, format, arguments);
  va_end(arguments);
}

const char *covey_last_error(void) { return last_error; }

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
