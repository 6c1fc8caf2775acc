#include "cpu/tile_scheduler.h"

#include "core/error.h"
#include "cpu/context.h"
#include "cpu/parallel.h"

enum { LANDMARKS = 256, LEAST_CLAIM = 3000, LEAST_PART = 10000, LARGE_ITEMS_IN_SHARE = 4 };

/* About a minute. The line would overflow only after centuries of work. */
#define GREATEST_COST 0x1p36

typedef struct covey_cpu_tile_scheduler {
  _Atomic int64_t claimed; /* Not in the cache line of the fields that every share reads. */
  covey_cpu_place landmarks[LANDMARKS]; /* So that no worker has to walk the whole line. */
  const covey_cpu_job *job;
  covey_cpu_shelf *shelf;
  covey_cpu_scratch *first_scratch;
  int64_t workers, length;
  int landmark_count;
} covey_cpu_tile_scheduler;

static int64_t cost_at(const covey_cpu_job *job, int64_t index) {
  const double cost = job->cost_of(job->items, index);
  return (int64_t)(cost < GREATEST_COST ? cost : GREATEST_COST);
}

static void lay_out(covey_cpu_tile_scheduler *scheduler) {
  const covey_cpu_job *job = scheduler->job;
  const int64_t spacing = covey_ceil_div(job->count, LANDMARKS);
  scheduler->length = scheduler->landmark_count = 0;
  for (int64_t index = 0; index < job->count;) {
    scheduler->landmarks[scheduler->landmark_count++] = (covey_cpu_place){index, scheduler->length};
    for (const int64_t end = covey_min(index + spacing, job->count); index < end; ++index)
      scheduler->length += cost_at(job, index);
  }
}

static covey_cpu_place landmark_before(const covey_cpu_tile_scheduler *scheduler, int64_t point) {
  int low = 0;
  for (int step = LANDMARKS / 2; step > 0; step /= 2) {
    if (low + step < scheduler->landmark_count && scheduler->landmarks[low + step].start <= point)
      low += step;
  }
  return scheduler->landmarks[low];
}

static bool claim(covey_cpu_worker *worker, int64_t in_hand) {
  covey_cpu_tile_scheduler *scheduler = worker->scheduler;
  int64_t from = scheduler->claimed, to = scheduler->length;
  do {
    const int64_t left = scheduler->length - from;
    if (left == 0 || left < (scheduler->workers - 1) * in_hand) return false;
    if (scheduler->workers > 1)
      to = from +
           covey_min(left, LEAST_CLAIM + left / (scheduler->workers * COVEY_CPU_CLAIMS_IN_SHARE));
  } while (!atomic_compare_exchange_weak(&scheduler->claimed, &from, to));
  worker->from = from;
  worker->to = to;
  const covey_cpu_place landmark = landmark_before(scheduler, from);
  if (landmark.index > worker->place.index) worker->place = landmark;
  return true;
}

static int64_t parts_wanted(const covey_cpu_tile_scheduler *scheduler, int64_t start,
                            int64_t cost) {
  if (scheduler->workers == 1 || cost <= LEAST_PART) return 1;
  const int64_t even =
      covey_ceil_div(scheduler->length - start, scheduler->workers * COVEY_CPU_TILES_IN_SHARE);
  return covey_ceil_div(cost, even > LEAST_PART ? even : LEAST_PART);
}

bool covey_cpu_next_share(covey_cpu_worker *worker, int64_t in_hand, covey_cpu_share *share) {
  if (worker->from == worker->to && !claim(worker, in_hand)) return false;
  for (;;) {
    const covey_cpu_place place = worker->place;
    const int64_t cost = cost_at(worker->scheduler->job, place.index), end = place.start + cost;
    if (end <= worker->to) worker->place = (covey_cpu_place){place.index + 1, end};
    if (end <= worker->from) continue;
    const int64_t to = covey_min(end, worker->to);
    *share = (covey_cpu_share){place.index, cost, worker->from - place.start, to - place.start,
                               parts_wanted(worker->scheduler, place.start, cost)};
    worker->from = to;
    return true;
  }
}

/* Only stretches between landmarks that are large themselves are searched. */
static covey_status prepare_large_items(const covey_cpu_tile_scheduler *scheduler,
                                        covey_cpu_preparer *prepare, void *user) {
  const covey_cpu_job *job = scheduler->job;
  const int64_t small = scheduler->length / (scheduler->workers * LARGE_ITEMS_IN_SHARE);
  for (int at = 0; at < scheduler->landmark_count; ++at) {
    const covey_cpu_place end = at + 1 < scheduler->landmark_count
                                    ? scheduler->landmarks[at + 1]
                                    : (covey_cpu_place){job->count, scheduler->length};
    for (covey_cpu_place place = scheduler->landmarks[at]; end.start - place.start > small;
         ++place.index) {
      const int64_t cost = cost_at(job, place.index);
      if (cost > small) COVEY_TRY(prepare(user, place.index));
      place.start += cost;
    }
  }
  return COVEY_OK;
}

/* Worker 0 is sure of its scratch. Any other that gets none leaves the work to the rest. */
static void take_part(void *job, int32_t number) {
  covey_cpu_tile_scheduler *scheduler = job;
  if (scheduler->claimed == scheduler->length) return;
  covey_cpu_worker worker = {.scheduler = scheduler,
                             .scratch = number == 0 ? scheduler->first_scratch
                                                    : covey_cpu_take_scratch(scheduler->shelf)};
  if (!worker.scratch) return;
  scheduler->job->work(scheduler->job->items, &worker);
  if (number != 0) covey_cpu_return_scratch(scheduler->shelf, worker.scratch);
}

covey_status covey_cpu_run_tiles(covey_context *context, const covey_cpu_job *job) {
  return covey_cpu_prepare_and_run_tiles(context, job, NULL, NULL);
}

covey_status covey_cpu_prepare_and_run_tiles(covey_context *context, const covey_cpu_job *job,
                                             covey_cpu_preparer *prepare, void *user) {
  covey_cpu_tile_scheduler scheduler; /* Its landmarks are too many to clear for a small call. */
  scheduler.job = job;
  lay_out(&scheduler);
  if (scheduler.length == 0) return COVEY_OK;
  scheduler.workers = covey_cpu_workers_for(context, (double)scheduler.length);
  if (scheduler.workers > 1 && prepare) COVEY_TRY(prepare_large_items(&scheduler, prepare, user));
  scheduler.shelf = &((covey_cpu_context *)context)->shelf;
  scheduler.first_scratch = covey_cpu_take_scratch(scheduler.shelf);
  if (!scheduler.first_scratch) {
    return COVEY_FAIL(COVEY_OUT_OF_MEMORY, "no memory for %zu bytes of scratch",
                      sizeof(covey_cpu_scratch));
  }
  atomic_init(&scheduler.claimed, 0);
  covey_cpu_run(context, (int32_t)scheduler.workers, take_part, &scheduler);
  covey_cpu_return_scratch(scheduler.shelf, scheduler.first_scratch);
  return COVEY_OK;
}
