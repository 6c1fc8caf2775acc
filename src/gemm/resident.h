/* Tables that lie in device memory: a plan's, which the host packed, or those that the preparing
 * kernel makes of the caller's records. Shared by host and device.
 *
 * Each block of that kernel turns one segment of the records into a table for each family, so the
 * blocks need not wait for each other. Workers number the turns through all segments. */
#ifndef COVEY_GEMM_RESIDENT_H
#define COVEY_GEMM_RESIDENT_H

#include "gemm/choose_split_k.h"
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

/* A longer segment is ordered better and passed faster; a shorter one is prepared sooner. */
enum { COVEY_SEGMENT = 256, COVEY_PREPARE_SHARED_BYTES = 50 * 1024 };

/* Offsets in a segment:  sm90 header | generic header | index | records | tensor maps */
typedef struct covey_segment_layout {
  uint32_t index_at, records_at, maps_at, bytes;
} covey_segment_layout;

COVEY_INLINE covey_segment_layout covey_segment_layout_of(int64_t capacity, bool with_maps) {
  const uint32_t records = (uint32_t)covey_min(capacity, COVEY_SEGMENT);
  covey_segment_layout layout;
  layout.index_at = 2 * sizeof(covey_table);
  layout.records_at = covey_table_aligned(
      layout.index_at + records * COVEY_INDEX_ENTRIES_PER_RECORD * sizeof(uint32_t));
  layout.maps_at = covey_table_aligned(layout.records_at + records * COVEY_LONGEST_RECORD);
  layout.bytes = layout.maps_at + (with_maps ? records * COVEY_MAPS_BYTES : 0);
  return layout;
}

/* The parameter of the preparing kernel. */
typedef struct covey_preparation {
  uint64_t blank_map[COVEY_TENSOR_MAP_BYTES / 8]; /* Right but for its address and layout. */
  covey_gemm_call call;                           /* Its count is the capacity. */
  const void *count;
  covey_index_type count_type;
  covey_survey survey; /* Without its count and totals. */
  covey_segment_layout layout;
  char *segments;
  /* The sm90 tables' turns, the generic ones', and whether each of those needs a long kernel. */
  uint32_t *turns;
  char *parts; /* COVEY_MAX_PARTS_BYTES, of which each segment in use has an equal share. */
  uint64_t *error_flag;
} covey_preparation;

#endif
