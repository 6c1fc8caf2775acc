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

static void lay_out(covey_cpu_tile_scheduler *deal) {
  const covey_cpu_job *job = deal->job;
  const int64_t spacing = covey_ceil_div(job->count, LANDMARKS);
  deal->length = deal->landmark_count = 0;
  for (int64_t index = 0; index < job->count;) {
    deal->landmarks[deal->landmark_count++] = (covey_cpu_place){index, deal->length};
    for (const int64_t end = covey_min(index + spacing, job->count); index < end; ++index)
      deal->length += cost_at(job, index);
  }
}

static covey_cpu_place landmark_before(const covey_cpu_tile_scheduler *deal, int64_t point) {
  int low = 0;
  for (int step = LANDMARKS / 2; step > 0; step /= 2) {
    if (low + step < deal->landmark_count && deal->landmarks[low + step].start <= point)
      low += step;
  }
  return deal->landmarks[low];
}

static bool claim(covey_cpu_hand *hand, int64_t in_hand) {
  covey_cpu_tile_scheduler *deal = hand->deal;
  int64_t from = deal->claimed, to = deal->length;
  do {
    const int64_t left = deal->length - from;
    if (left == 0 || left < (deal->workers - 1) * in_hand) return false;
    if (deal->workers > 1)
      to = from + covey_min(left, LEAST_CLAIM + left / (deal->workers * COVEY_CPU_CLAIMS_IN_SHARE));
  } while (!atomic_compare_exchange_weak(&deal->claimed, &from, to));
  hand->from = from;
  hand->to = to;
  const covey_cpu_place landmark = landmark_before(deal, from);
  if (landmark.index > hand->place.index) hand->place = landmark;
  return true;
}

static int64_t parts_wanted(const covey_cpu_tile_scheduler *deal, int64_t start, int64_t cost) {
  if (deal->workers == 1 || cost <= LEAST_PART) return 1;
  const int64_t even =
      covey_ceil_div(deal->length - start, deal->workers * COVEY_CPU_TILES_IN_SHARE);
  return covey_ceil_div(cost, even > LEAST_PART ? even : LEAST_PART);
}

bool covey_cpu_next_share(covey_cpu_hand *hand, int64_t in_hand, covey_cpu_share *share) {
  if (hand->from == hand->to && !claim(hand, in_hand)) return false;
  for (;;) {
    const covey_cpu_place place = hand->place;
    const int64_t cost = cost_at(hand->deal->job, place.index), end = place.start + cost;
    if (end <= hand->to) hand->place = (covey_cpu_place){place.index + 1, end};
    if (end <= hand->from) continue;
    const int64_t to = covey_min(end, hand->to);
    *share = (covey_cpu_share){place.index, cost, hand->from - place.start, to - place.start,
                               parts_wanted(hand->deal, place.start, cost)};
    hand->from = to;
    return true;
  }
}

/* Only stretches between landmarks that are large themselves are searched. */
static covey_status prepare_large_items(const covey_cpu_tile_scheduler *deal,
                                        covey_cpu_preparer *prepare, void *user) {
  const covey_cpu_job *job = deal->job;
  const int64_t small = deal->length / (deal->workers * LARGE_ITEMS_IN_SHARE);
  for (int at = 0; at < deal->landmark_count; ++at) {
    const covey_cpu_place end = at + 1 < deal->landmark_count
                                    ? deal->landmarks[at + 1]
                                    : (covey_cpu_place){job->count, deal->length};
    for (covey_cpu_place place = deal->landmarks[at]; end.start - place.start > small;
         ++place.index) {
      const int64_t cost = cost_at(job, place.index);
      if (cost > small) COVEY_TRY(prepare(user, place.index));
      place.start += cost;
    }
  }
  return COVEY_OK;
}

/* Worker 0 is sure of its scratch. Any other that gets none leaves the work to the rest. */
static void take_part(void *job, int32_t worker) {
  covey_cpu_tile_scheduler *deal = job;
  if (deal->claimed == deal->length) return;
  covey_cpu_hand hand = {.deal = deal,
                         .scratch = worker == 0 ? deal->first_scratch
                                                : covey_cpu_take_scratch(deal->shelf)};
  if (!hand.scratch) return;
  deal->job->work(deal->job->items, &hand);
  if (worker != 0) covey_cpu_return_scratch(deal->shelf, hand.scratch);
}

covey_status covey_cpu_run_tiles(covey_context *context, const covey_cpu_job *job) {
  return covey_cpu_prepare_and_run_tiles(context, job, NULL, NULL);
}

covey_status covey_cpu_prepare_and_run_tiles(covey_context *context, const covey_cpu_job *job,
                                             covey_cpu_preparer *prepare, void *user) {
  covey_cpu_tile_scheduler deal; /* Its landmarks are too many to clear for a small call. */
  deal.job = job;
  lay_out(&deal);
  if (deal.length == 0) return COVEY_OK;
  deal.workers = covey_cpu_workers_for(context, (double)deal.length);
  if (deal.workers > 1 && prepare) COVEY_TRY(prepare_large_items(&deal, prepare, user));
  deal.shelf = &((covey_cpu_context *)context)->shelf;
  deal.first_scratch = covey_cpu_take_scratch(deal.shelf);
  if (!deal.first_scratch) {
    return COVEY_FAIL(COVEY_OUT_OF_MEMORY, "no memory for %zu bytes of scratch",
                      sizeof(covey_cpu_scratch));
  }
  atomic_init(&deal.claimed, 0);
  covey_cpu_run(context, (int32_t)deal.workers, take_part, &deal);
  covey_cpu_return_scratch(deal.shelf, deal.first_scratch);
  return COVEY_OK;
}
