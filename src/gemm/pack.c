/* Lays out one launch's table, and schedules the sm90 kernel's tiles in it. */
#include <string.h>

#include "gemm/schedule.h"

/* The host shares an sm90 launch's jobs among its clusters, because a counter on the GPU would be
 * scratch memory that each stream and graph needs a cleared copy of. */
enum {
  MOST_CLUSTERS = 128,
  /* A longer chain evens out more, and costs host time and table space. */
  LONGEST_CHAIN = 4 * MOST_CLUSTERS
};

/* A cluster is one sortable word: the cycles that it has been given, above the place in the chain
 * of its latest job. Only a launch of days could wrap it, which would cost balance alone. */
enum { PLACE_BITS = 10 };
static_assert(LONGEST_CHAIN <= 1 << PLACE_BITS, "a place must fit its bits");

typedef struct balancer {
  uint64_t clusters[MOST_CLUSTERS + 1]; /* A min-heap once the rounds in turn are over. */
  uint32_t count;
  uint32_t job;        /* The next to be given out. */
  uint32_t chain_from; /* The first job of the last round that is given out in turn. */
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

static void give_in_turn(balancer *b, uint32_t jobs, uint64_t load) {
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
  if (b->job < turns_end) give_in_turn(b, (uint32_t)covey_min(end, turns_end) - b->job, load);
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

/* Given the records and chain_at, sets chain_from, writes the chain and returns its bytes. */
static uint32_t write_chain(covey_table *table, uint32_t clusters) {
  if (table->jobs == clusters) {
    table->chain_from = table->jobs;
    return 0;
  }
  const uint32_t excess = table->jobs > LONGEST_CHAIN ? table->jobs - LONGEST_CHAIN : 0;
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

enum {
  /* Kept free for the index. With fewer entries, a block walks further to find its record. */
  LEAST_INDEX_BYTES = 1024,
  GENERIC_RESERVE = sizeof(covey_table) + LEAST_INDEX_BYTES,
  SM90_RESERVE = GENERIC_RESERVE + LONGEST_CHAIN * sizeof(uint16_t) + COVEY_TABLE_ALIGNMENT
};

static_assert(SM90_RESERVE + COVEY_RIDERS * (COVEY_LONGEST_RECORD + COVEY_MAPS_BYTES) <=
                  COVEY_LARGE_TABLE,
              "riders must not cause a second launch");

/* Places the records, sets the counts and index_at, and returns what is left of `room`. */
static uint32_t place_records(covey_schedule *schedule, covey_table *table, covey_family family,
                              uint32_t room) {
  const covey_entry *entry = schedule->entries + schedule->packed;
  uint32_t at = sizeof *table, jobs = 0, block_jobs = 0, place = 0;
  for (const covey_entry *end = schedule->entries + schedule->count; entry < end;
       ++entry, ++place) {
    if (end - entry > 16) __builtin_prefetch(entry[16].record); /* Sorting has scattered them. */
    const uint32_t size = entry->size;
    const uint32_t needed = size + (family == COVEY_FAMILY_SM90 ? COVEY_MAPS_BYTES : 0);
    if (covey_family_of(entry->shape) != family || needed > room || entry->jobs > INT32_MAX - jobs)
      break;

    jobs += entry->jobs;
    if (entry->shape != COVEY_GENERIC_32X32) block_jobs = jobs;
    if (entry->record->tag & COVEY_TAG_SPLIT)
      *(entry->shape == COVEY_GENERIC_32X32 ? &table->split_warp_jobs : &table->split_block_jobs) +=
          entry->jobs;
    covey_record *record = (covey_record *)((char *)table + at);
    *record = *entry->record;
    if (size > sizeof *record) memcpy(record + 1, entry->record + 1, size - sizeof *record);
    covey_place_record(record, entry->shape, place, jobs);
    at += size;
    room -= needed;
  }
  schedule->packed += place;
  table->record_count = place;
  table->jobs = jobs;
  table->block_jobs = block_jobs;
  table->turns = covey_turn_count(table);
  table->index_at = at;
  return room;
}

/* Writes at most `room` bytes, and returns the offset of their end. */
static uint32_t write_index(covey_table *table, const covey_entry *entry, uint32_t room) {
  const uint32_t most =
      (uint32_t)covey_min((int64_t)(room / sizeof(uint32_t)),
                          (int64_t)table->record_count * COVEY_INDEX_ENTRIES_PER_RECORD);
  const uint32_t shift = table->index_shift = covey_index_shift(table->jobs, most);
  uint32_t *index = (uint32_t *)((char *)table + table->index_at);
  uint32_t first = 0, at = sizeof *table;
  for (const covey_entry *end = entry + table->record_count; entry < end; ++entry) {
    covey_index_record(index, shift, first, first + entry->jobs, at);
    first += entry->jobs;
    at += entry->size;
  }
  return table->index_at + (((table->jobs - 1) >> shift) + 1) * sizeof(uint32_t);
}

static covey_launch finish_sm90(covey_table *table, covey_gpu_facts gpu, uint32_t at) {
  const uint32_t clusters = (uint32_t)covey_min(
      table->jobs, covey_min(gpu.multiprocessors / COVEY_SM90_CLUSTER, MOST_CLUSTERS));
  table->chain_at = at;
  table->maps_at = covey_table_aligned(at + write_chain(table, clusters));
  return (covey_launch){.family = COVEY_FAMILY_SM90,
                        .blocks = clusters * COVEY_SM90_CLUSTER,
                        .bytes = table->maps_at + table->record_count * COVEY_MAPS_BYTES};
}

covey_launch covey_pack_launch(covey_schedule *schedule, covey_table *table, uint32_t room) {
  *table = covey_table_for(schedule->call);
  table->follows = schedule->has_launch;
  schedule->has_launch = true;
  const covey_entry *first = &schedule->entries[schedule->packed];
  const covey_family family = covey_family_of(first->shape);
  const bool is_sm90 = family == COVEY_FAMILY_SM90;
  const uint32_t spare =
      place_records(schedule, table, family, room - (is_sm90 ? SM90_RESERVE : GENERIC_RESERVE));
  const uint32_t end = write_index(table, first, LEAST_INDEX_BYTES + spare);
  covey_launch launch =
      is_sm90 ? finish_sm90(table, schedule->gpu, end)
              : (covey_launch){.family = family, .blocks = table->turns, .bytes = end};
  table->adders_of_job = (uint16_t)covey_adders_of_job(first->shape);
  launch.adding_blocks = covey_adding_blocks(covey_adder_count(table));
  for (uint32_t place = 0; place < table->record_count; ++place)
    launch.is_long |= first[place].is_long;
  return launch;
}

size_t covey_resident_bytes(const covey_schedule *schedule) {
  int64_t sm90 = 0;
  while (sm90 < schedule->count && covey_is_sm90(schedule->entries[sm90].shape)) ++sm90;
  const bool has_staged = sm90 < schedule->count && covey_is_staged(schedule->entries[sm90].shape);
  return (sm90 ? SM90_RESERVE + (size_t)sm90 * COVEY_MAPS_BYTES : 0) +
         (has_staged ? GENERIC_RESERVE + COVEY_TABLE_ALIGNMENT : 0) + GENERIC_RESERVE +
         schedule->record_bytes +
         (size_t)schedule->count * COVEY_INDEX_ENTRIES_PER_RECORD * sizeof(uint32_t);
}
