/* Assertions that count failures and carry on. */
#ifndef TESTS_CHECK_H
#define TESTS_CHECK_H

#include <stdbool.h>
#include <stddef.h>

#include "covey.h"

/* Evaluates to the condition, so that a caller can skip what depends on it. */
#define CHECK(condition) CHECK_THAT(condition, "%s", #condition)
#define CHECK_THAT(condition, ...)                                                                 \
  ((condition) ? true : (check_failed(__FILE__, __LINE__, __VA_ARGS__), false))

__attribute__((format(printf, 3, 4))) void check_failed(const char *file, int line,
                                                        const char *format, ...);

int check_failure_count(void);

/* Prints the verdict and returns main's exit code. */
int check_summary(void);

/* For a test that cannot go on. */
__attribute__((format(printf, 1, 2))) _Noreturn void give_up(const char *format, ...);

#define REQUIRE_OK(call) require_ok(call, __FILE__, __LINE__)

static inline void require_ok(covey_status status, const char *file, int line) {
  if (status != COVEY_OK)
    give_up("%s:%d: %s: %s", file, line, covey_status_name(status), covey_last_error());
}

/* Exits with CTest's code for a skip; with a failure if COVEY_REQUIRE_GPU=1. */
_Noreturn void skip_test(const char *reason);
enum { EXIT_SKIPPED = 77 };

/* calloc and realloc that never return null. */
void *must_allocate(size_t count, size_t size);
void *must_resize(void *memory, size_t bytes);

#endif
