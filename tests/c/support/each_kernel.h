/* Runs a test for each dtype: unforced, with a null kernel, and then with each kernel forced. */
#ifndef TESTS_EACH_KERNEL_H
#define TESTS_EACH_KERNEL_H

#include <stdio.h>

#include "support/check.h"
#include "support/matrix.h"

static inline void for_each_kernel(arena *memory,
                                   const char *(*name)(const covey_context *, covey_dtype, int32_t),
                                   void (*test)(arena *, covey_dtype, const char *)) {
  for (int64_t d = 0; d < COUNT_OF(all_dtypes); d++) {
    const char *kernel = NULL;
    int32_t next = 0;
    do {
      int failures = check_failure_count();
      test(memory, all_dtypes[d], kernel);
      if (check_failure_count() > failures)
        printf("FAIL the above: %s, kernel %s\n", facts_of(all_dtypes[d])->name,
               kernel ? kernel : "auto");
      kernel = name(memory->device->context, all_dtypes[d], next++);
    } while (kernel);
  }
}

#endif
