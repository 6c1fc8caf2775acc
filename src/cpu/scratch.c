#define _GNU_SOURCE /* madvise */
#include "cpu/scratch.h"

#include <stdlib.h>
#include <sys/mman.h>

/* In huge pages, scratch lies evenly over the L2 cache and takes few TLB entries. */
enum {
  HUGE_PAGE = 2 << 20,
  BYTES = (sizeof(covey_cpu_scratch) + HUGE_PAGE - 1) / HUGE_PAGE * HUGE_PAGE
};
static_assert(BYTES < 8000000, "the manual promises under 8 MB for each thread");

/* Each thread looks in a place of its own first, for the memory that its caches still hold. */
static unsigned own_place(void) {
  static atomic_uint threads;
  static _Thread_local unsigned own;
  if (!own) own = ++threads;
  return own;
}

covey_cpu_scratch *covey_cpu_take_scratch(covey_cpu_shelf *shelf) {
  const unsigned own = own_place();
  covey_cpu_scratch *scratch = NULL;
  for (unsigned at = 0; at < COVEY_CPU_MOST_THREADS; ++at) {
    _Atomic(covey_cpu_scratch *) *place = &shelf->places[(own + at) % COVEY_CPU_MOST_THREADS];
    if (*place) scratch = atomic_exchange(place, NULL);
    if (scratch) return scratch;
  }
  scratch = aligned_alloc(HUGE_PAGE, BYTES);
  if (scratch) madvise(scratch, BYTES, MADV_HUGEPAGE);
  return scratch;
}

void covey_cpu_return_scratch(covey_cpu_shelf *shelf, covey_cpu_scratch *scratch) {
  const unsigned own = own_place();
  for (unsigned at = 0; at < COVEY_CPU_MOST_THREADS; ++at) {
    covey_cpu_scratch *empty = NULL;
    if (atomic_compare_exchange_strong(&shelf->places[(own + at) % COVEY_CPU_MOST_THREADS], &empty,
                                       scratch))
      return;
  }
  free(scratch);
}

void covey_cpu_clear_shelf(covey_cpu_shelf *shelf) {
  for (int at = 0; at < COVEY_CPU_MOST_THREADS; ++at) free(shelf->places[at]);
}
