#include "gemm/balance.h"

#include <string.h>

#include "gemm/choose.h"

/* A cluster is one sortable word: the cycles that it has been given, above the place in the chain
 * of its latest job. Only a launch of days could wrap it, which would cost balance alone. */
enum { PLACE_BITS = 10 };
static_assert(COVEY_LONGEST_CHAIN <= 1 << PLACE_BITS, "a place must fit its bits");

typedef struct balancer {
  uint64_t clusters[COVEY_MOST_CLUSTERS + 1]; /* A min-heap once dealing in turn is over. */
  uint32_t count;
  uint32_t job;        /* The next to be given out. */
  uint32_t chain_from; /* The first job of the last round that is dealt in turn. */
  uint16_t *chain;
} balancer;

static void sift_down(balancer *b, uint32_t at, uint64_t cluster) {
  for (uint32_t child = 2 * at + 1; child < b->count; child = 2 * at + 1) {
    child += b->clusters[child + 1] < b->clusters[child];
    if (cluster <= b->clusters[child]) break;
    b->clusters[at] = b->clusters[child];
    at = child;
  }
  b->clusters[at] = cluster;
}

static void deal_in_turn(balancer *b, uint32_t jobs, uint64_t load) {
  const uint32_t rounds = jobs / b->count;
  for (uint32_t at = 0; rounds > 0 && at < b->count; ++at) b->clusters[at] += rounds * load;
  uint32_t at = b->job % b->count;
  for (uint32_t left = jobs % b->count; left > 0; --left) {
    b->clusters[b->count - 1 - at] += load;
    if (++at == b->count) at = 0;
  }
  b->job += jobs;
}

static void give_to_first_free(balancer *b, uint64_t load) {
  const uint32_t place = b->job++ - b->chain_from;
  if (place == b->count) {
    for (uint32_t at = b->count / 2; at-- > 0;) sift_down(b, at, b->clusters[at]);
  }
  const uint32_t previous = b->clusters[0] % (1U << PLACE_BITS);
  b->chain[previous] = (uint16_t)(place - previous);
  sift_down(b, 0, b->clusters[0] - previous + place + load);
}

/* Gives out the next `jobs` jobs, which all take `cycles`. */
static void give(balancer *b, uint32_t jobs, int64_t cycles) {
  const uint64_t load = (uint64_t)cycles << PLACE_BITS;
  const uint32_t end = b->job + jobs, turns_end = b->chain_from + b->count;
  if (b->job < turns_end) deal_in_turn(b, (uint32_t)covey_min(end, turns_end) - b->job, load);
  while (b->job < end) give_to_first_free(b, load);
}

/* In each band come the pairs of full width, then those of the last column, which may be narrow. */
static void give_part(balancer *b, covey_shape shape, covey_product p) {
  const covey_grid grid = covey_grid_of(shape, p.m, p.n);
  const int64_t cols = covey_shape_cols(shape), last_cols = p.n - (grid.across - 1) * cols;
  for (uint32_t top = 0; top < grid.down; top += COVEY_BAND) {
    const uint32_t height = (uint32_t)covey_min(grid.down - top, COVEY_BAND);
    const uint32_t all = covey_job_count(shape, (covey_grid){height, grid.across});
    const uint32_t full =
        last_cols == cols ? all : covey_job_count(shape, (covey_grid){height, grid.across - 1});
    if (full > 0) give(b, full, covey_tile_cycles(cols, p.k));
    if (all > full) give(b, all - full, covey_tile_cycles(last_cols, p.k));
  }
}

static void give_product(balancer *b, const covey_record *record) {
  covey_product p = covey_unpack_record(record);
  const uint32_t parts = covey_split_of(record).parts;
  if (parts > 1) p.k /= parts;
  for (uint32_t part = 0; part < parts; ++part) give_part(b, covey_record_shape(record), p);
}

uint32_t covey_write_chain(covey_table *table, uint32_t clusters) {
  if (table->jobs == clusters) {
    table->chain_from = table->jobs;
    return 0;
  }
  const uint32_t excess = table->jobs > COVEY_LONGEST_CHAIN ? table->jobs - COVEY_LONGEST_CHAIN : 0;
  table->chain_from = (uint32_t)covey_ceil_div(excess, clusters) * clusters;
  const uint32_t bytes = (table->jobs - table->chain_from) * sizeof(uint16_t);

  balancer b = {.count = clusters,
                .chain_from = table->chain_from,
                .chain = (uint16_t *)((char *)table + table->chain_at)};
  memset(b.chain, 0xFF, bytes); /* A step past every job ends a cluster's work. */
  /* Backwards: the first jobs are the longest, so the clusters come out nearly a heap already. */
  for (uint32_t at = 0; at < clusters; ++at) b.clusters[at] = clusters - 1 - at;
  b.clusters[clusters] = UINT64_MAX; /* The missing sibling of the heap's last child. */

  const covey_record *record = covey_first_record(table);
  for (uint32_t place = 0; place < table->record_count; ++place) {
    give_product(&b, record);
    record = covey_next_record(record);
  }
  return bytes;
}
