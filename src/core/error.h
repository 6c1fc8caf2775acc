/* The thread's last error message. */
#ifndef COVEY_CORE_ERROR_H
#define COVEY_CORE_ERROR_H

#include "covey.h"

/* Sets what covey_last_error returns. */
__attribute__((cold, format(printf, 1, 2))) void covey_set_error(const char *format, ...);

/* Sets the message and yields `status`. A macro, so that analysers see which status comes back. */
#define COVEY_FAIL(status, ...) (covey_set_error(__VA_ARGS__), (status))

/* Returns from the calling function if `call` fails. */
#define COVEY_TRY(call)                                                                            \
  do {                                                                                             \
    const covey_status try_status = (call);                                                        \
    if (try_status != COVEY_OK) return try_status;                                                 \
  } while (0)

#endif
