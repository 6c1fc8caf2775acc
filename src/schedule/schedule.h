/* Turns a list into launches. Pure C: it needs no GPU and calls no driver. */
#ifndef COVEY_SCHEDULE_SCHEDULE_H
#define COVEY_SCHEDULE_SCHEDULE_H

#include "base/workspace.h"
#include "schedule/choose.h"
#include "schedule/table.h"

/* A problem that has an output, with what was decided for it. */
typedef struct covey_entry {
  const covey_gemm_problem *problem;
  covey_shape shape;
  int rank; /* Entries run in rising rank. */
} covey_entry;

/* It may point into itself: do not copy it. */
typedef struct covey_schedule {
  const covey_gemm_call *call;
  covey_gpu_facts gpu;
  covey_entry *entries; /* Wide, then blocks' tiles, then warps' tiles; in each, longest first. */
  int64_t count;
  int64_t packed; /* Entries that are in a launch already. */
  covey_workspace workspace;
} covey_schedule;

typedef struct covey_launch {
  bool wide;
  uint32_t blocks;
  uint32_t bytes; /* Of the table, tensor maps included. */
} covey_launch;

const char *covey_shape_name(covey_shape shape);

/* Chooses shapes and the order. After success, call covey_schedule_release. */
covey_status covey_schedule_list(covey_schedule *schedule, const covey_gemm_call *call,
                                 covey_gpu_facts gpu);

void covey_schedule_release(covey_schedule *schedule);

/* While packed < count: packs as many further entries of one family as fit COVEY_LARGE_TABLE bytes
 * at `table`. The tensor maps are left for the caller to encode. */
covey_launch covey_pack_launch(covey_schedule *schedule, covey_table *table);

#endif
