/* Turns a host list into launches. Pure C: it needs no GPU and calls no driver. */
#ifndef COVEY_GEMM_SCHEDULE_H
#define COVEY_GEMM_SCHEDULE_H

#include "core/workspace.h"
#include "gemm/choose_split_k.h"
#include "gemm/table.h"

/* A problem that has an output, with what was decided for it. */
typedef struct covey_entry {
  covey_record *record; /* Packed, but not yet placed. */
  uint32_t index;       /* In the call's list. */
  uint32_t jobs;
  uint8_t size, rank, shape;
  uint8_t family; /* The one that it may go to, if not the generic one. */
  bool is_long;
} covey_entry;

static_assert(COVEY_LONGEST_RECORD <= UINT8_MAX && COVEY_RANKS <= UINT8_MAX, "both fit an entry");

/* It may point into itself: do not copy it. */
typedef struct covey_schedule {
  const covey_gemm_call *call;
  covey_gpu_facts gpu;
  covey_entry *entries; /* By family, and then in rising rank. */
  int64_t count;
  int64_t packed;       /* Entries that are in a launch already. */
  size_t record_bytes;  /* Of all entries. */
  uint32_t parts_bytes; /* The scratch that the split entries need. */
  bool has_launch;
  covey_workspace workspace;
} covey_schedule;

typedef struct covey_launch {
  covey_family family;
  bool is_long; /* It needs a long kernel. */
  uint32_t blocks;
  uint32_t bytes;         /* Of the table, tensor maps included. */
  uint32_t adding_blocks; /* Of the launch that must follow, if a product is split. */
} covey_launch;

const char *covey_shape_name(covey_shape shape);

/* COVEY_SHAPE_COUNT for null. */
covey_shape covey_shape_named(const char *name);

/* Chooses shapes and the order. After success, call covey_schedule_release. */
covey_status covey_schedule_list(covey_schedule *schedule, const covey_gemm_call *call,
                                 covey_gpu_facts gpu);

/* Goes on with more problems of the same call, no more than at first, in place of the entries. */
void covey_schedule_more(covey_schedule *schedule, const covey_gemm_call *call);

void covey_schedule_release(covey_schedule *schedule);

/* As covey_gemm_explain does. */
void covey_name_kernels(const covey_schedule *schedule, const char **kernels);

/* While packed < count: packs as many further entries of one family as fit `room` bytes at `table`,
 * which must be enough for one. The tensor maps are left for the caller to encode. */
covey_launch covey_pack_launch(covey_schedule *schedule, covey_table *table, uint32_t room);

/* Room for all entries in one table for each family, each aligned after the one before. */
size_t covey_resident_bytes(const covey_schedule *schedule);

#endif
