/* Checks of a failed call's status and message. */
#ifndef TESTS_REFUSAL_H
#define TESTS_REFUSAL_H

#include <string.h>

#include "support/check.h"

static inline void expect_message(int line, covey_status got, covey_status status,
                                  const char *const *words) {
  CHECK_THAT(got == status, "line %d: %s, not %s", line, covey_status_name(got),
             covey_status_name(status));
  for (; got != COVEY_OK && *words; words++)
    CHECK_THAT(strstr(covey_last_error(), *words), "line %d: no \"%s\" in: %s", line, *words,
               covey_last_error());
}

#define WORDS(...) ((const char *const[]){__VA_ARGS__, NULL})
#define FAILS(expression, status, ...)                                                             \
  expect_message(__LINE__, expression, status, WORDS(__VA_ARGS__))

/* `change` edits `c`, a copy of *valid. The test defines `call` and expect_refusal. */
#define REFUSED(change, status, ...)                                                               \
  do {                                                                                             \
    call c = *valid;                                                                               \
    (change);                                                                                      \
    expect_refusal(__LINE__, &c, status, WORDS(__VA_ARGS__));                                      \
  } while (0)
#define INVALID(change, ...) REFUSED(change, COVEY_INVALID_ARGUMENT, __VA_ARGS__)
#define UNSUPPORTED(change, ...) REFUSED(change, COVEY_UNSUPPORTED, __VA_ARGS__)

#endif
