/* What the kernel that prepares a device table is told, and where it leaves the tables. Shared by
 * host and device. */
#ifndef COVEY_GEMM_PREPARATION_H
#define COVEY_GEMM_PREPARATION_H

#include "gemm/choose_split_k.h"
#include "gemm/resident.h"

/* A longer segment is ordered better and passed faster; a shorter one is prepared sooner. */
enum { COVEY_SEGMENT = 256, COVEY_PREPARE_SHARED_BYTES = 50 * 1024 };

/* Offsets in a segment:  heavy header | generic header | index | records | tensor maps */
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
  /* The heavy tables' turns, the generic ones', and whether each of those needs a long kernel. */
  uint32_t *turns;
  char *parts; /* COVEY_MAX_PARTS_BYTES, of which each segment in use has an equal share. */
  uint64_t *error_flag;
} covey_preparation;

#endif
