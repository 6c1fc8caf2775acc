/* Tables that lie in device memory: a plan's, which the host packed, or those that the preparing
 * kernel makes of the caller's records. Shared by host and device.
 *
 * Each block of that kernel turns one segment of the records into a table for each family, so the
 * blocks need not wait for each other. Workers number the turns through all segments. */
#ifndef COVEY_GEMM_RESIDENT_H
#define COVEY_GEMM_RESIDENT_H

#include "gemm/table.h"

enum { COVEY_FINISHED_SLOTS = 8 };

/* The parameter of a kernel that reads resident tables. */
typedef struct covey_resident {
  const char *tables; /* Segment s has its table `stride` * s bytes on. */
  /* Each table's, side by side so that empty ones are passed quickly. Prepared generic tables have
   * `segments` more entries, which are nonzero where a table has a long product. */
  const uint32_t *turns;
  char *parts; /* The scratch of split products. */
  uint32_t segments, stride;
  uint32_t follows;  /* Nonzero if the other family's launch came first. */
  uint32_t prepared; /* Nonzero if the previous kernel writes the tables; they have no chain. */
  /* If not null: blocks count themselves in *readers when done with the table. The last adds one to
   * *launches and stores that number, n, in finished[n % COVEY_FINISHED_SLOTS], in host memory. So
   * the host learns without any event that a table is free. Host memory takes no atomics; the slots
   * keep an earlier number that arrives late from hiding the last. */
  uint32_t *readers;
  uint64_t *launches, *finished;
} covey_resident;

/* A worker's way through the segments. Start with all zero. */
typedef struct covey_cursor {
  uint32_t segment, turn; /* The turn is counted from the segment's first. */
  uint32_t round;
} covey_cursor;

/* Moves on to the worker's next turn, or returns false. Turns come longest first, so rounds
 * alternate in direction to even out the workers' shares. */
COVEY_INLINE bool covey_next_turn(const covey_resident *resident, covey_cursor *cursor,
                                  uint32_t worker, uint32_t workers) {
  const uint32_t round = cursor->round++;
  cursor->turn += round == 0 ? worker : 2 * (round % 2 ? workers - 1 - worker : worker) + 1;
  for (; cursor->segment < resident->segments; ++cursor->segment) {
    const uint32_t turns = resident->turns[cursor->segment];
    if (cursor->turn < turns) return true;
    cursor->turn -= turns;
  }
  return false;
}

#endif
