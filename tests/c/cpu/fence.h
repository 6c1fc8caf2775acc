/* Memory that ends at an unreadable page. */
#ifndef TESTS_CPU_FENCE_H
#define TESTS_CPU_FENCE_H

#include <sys/mman.h>
#include <unistd.h>

#include "support/check.h"

enum { FENCED_BYTES = 1 << 18 };

/* The end of some memory, after which any access faults. */
static inline char *new_fence(void) {
  const size_t page = (size_t)sysconf(_SC_PAGESIZE);
  char *memory =
      mmap(NULL, FENCED_BYTES + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED || mprotect(memory + FENCED_BYTES, page, PROT_NONE) != 0)
    give_up("no memory to fence");
  return memory + FENCED_BYTES;
}

#endif
