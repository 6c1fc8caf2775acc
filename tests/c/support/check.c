#include "support/check.h"

#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_FAILURES_SHOWN = 50 };

static atomic_int failures;

void check_failed(const char *file, int line, const char *format, ...) {
  if (atomic_fetch_add(&failures, 1) >= MOST_FAILURES_SHOWN) return;
  va_list values;
  va_start(values, format);
  printf("FAIL %s:%d: ", file, line);
  vprintf(format, values);
  va_end(values);
  printf("\n");
  fflush(stdout);
}

int check_failure_count(void) { return failures; }

int check_summary(void) {
  printf("%d failed checks\n", failures);
  return failures ? EXIT_FAILURE : EXIT_SUCCESS;
}

void give_up(const char *format, ...) {
  va_list values;
  va_start(values, format);
  printf("FAIL ");
  vprintf(format, values);
  va_end(values);
  printf("\n");
  fflush(stdout);
  _Exit(EXIT_FAILURE); /* CUDA's exit handlers would wait for a hung kernel. */
}

void skip_test(const char *reason) {
  const char *required = getenv("COVEY_REQUIRE_GPU");
  if (required && strcmp(required, "1") == 0) give_up("COVEY_REQUIRE_GPU=1, but: %s", reason);
  printf("skipped: %s\n", reason);
  exit(EXIT_SKIPPED);
}

void *must_allocate(size_t count, size_t size) {
  void *memory = calloc(count ? count : 1, size);
  if (!memory) give_up("no host memory for %zu items of %zu bytes", count, size);
  return memory;
}

void *must_resize(void *memory, size_t bytes) {
  void *resized = realloc(memory, bytes ? bytes : 1);
  if (!resized) give_up("no host memory for %zu bytes", bytes);
  return resized;
}
