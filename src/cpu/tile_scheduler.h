/* Shares out a call's items (problems, groups or sequences) among workers.
 *
 * The items lie end to end on a line, each as long as its cost. Workers claim stretches of the line
 * from one counter, shorter ones as less is left. A stretch may hold many items or part of one. */
#ifndef COVEY_CPU_TILE_SCHEDULER_H
#define COVEY_CPU_TILE_SCHEDULER_H

#include <math.h>

#include "cpu/scratch.h"

/* An item, and where on the line it starts. */
typedef struct covey_cpu_place {
  int64_t index, start;
} covey_cpu_place;

/* What one worker has claimed, and its memory. */
typedef struct covey_cpu_worker {
  struct covey_cpu_tile_scheduler *scheduler;
  covey_cpu_scratch *scratch;
  covey_cpu_place place;
  int64_t from, to; /* What is left of its claim. */
} covey_cpu_worker;

/* The part of one item that lies in a claim. */
typedef struct covey_cpu_share {
  int64_t index;
  int64_t cost, from, to; /* From the item's start. */
  int64_t parts_wanted;   /* To keep all workers busy. The same in each share of an item. */
} covey_cpu_share;

typedef struct covey_cpu_job {
  const void *items;
  int64_t count;
  /* In rough nanoseconds, and the same each time. An item that costs 0 is skipped. */
  double (*cost_of)(const void *items, int64_t index);
  /* Takes shares until there are none. */
  void (*work)(const void *items, covey_cpu_worker *worker);
} covey_cpu_job;

/* Fails only for lack of memory, and then before any work. */
covey_status covey_cpu_run_tiles(covey_context *context, const covey_cpu_job *job);

/* The same, after a call to `prepare` for each item so costly that one worker should not be left
 * with it. There are fewer than 4 of those for each worker. If one call fails, no work is done. */
typedef covey_status covey_cpu_preparer(void *user, int64_t index);
covey_status covey_cpu_prepare_and_run_tiles(covey_context *context, const covey_cpu_job *job,
                                             covey_cpu_preparer *prepare, void *user);

/* False if there is none. A worker that only looks ahead, with work of the cost `in_hand` still to
 * do, gets no new claim that another could start sooner. */
bool covey_cpu_next_share(covey_cpu_worker *worker, int64_t in_hand, covey_cpu_share *share);

/* With an item cut into equal `parts`, how many lie mostly before `point`, a share's `from` or
 * `to`. */
static inline int64_t covey_cpu_parts_before(const covey_cpu_share *share, int64_t point,
                                             int64_t parts) {
  if (point == 0) return 0;
  if (point == share->cost) return parts;
  return llround((double)point / (double)share->cost * (double)parts);
}

#endif
