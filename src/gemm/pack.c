/* Lays out one launch's table. */
#include "gemm/balance.h"
#include "gemm/schedule.h"

enum {
  /* Kept free for the index. With fewer entries, a block walks further to find its record. */
  LEAST_INDEX_BYTES = 1024,
  GENERIC_RESERVE = sizeof(covey_table) + LEAST_INDEX_BYTES,
  SM90_RESERVE = GENERIC_RESERVE + COVEY_LONGEST_CHAIN * sizeof(uint16_t) + COVEY_TABLE_ALIGNMENT
};

static_assert(SM90_RESERVE + COVEY_RIDERS * (COVEY_LONGEST_RECORD + COVEY_MAPS_BYTES) <=
                  COVEY_LARGE_TABLE,
              "riders must not cause a second launch");

/* Places the records, sets the counts and index_at, and returns what is left of `room`. */
static uint32_t place_records(covey_schedule *schedule, covey_table *table, bool wide,
                              uint32_t room) {
  const covey_entry *entry = schedule->entries + schedule->packed;
  uint32_t at = sizeof *table, jobs = 0, block_jobs = 0, place = 0;
  for (const covey_entry *end = schedule->entries + schedule->count; entry < end;
       ++entry, ++place) {
    if (end - entry > 16) __builtin_prefetch(entry[16].record); /* Sorting has scattered them. */
    const uint32_t size = entry->size;
    const uint32_t needed = size + (wide ? COVEY_MAPS_BYTES : 0);
    if (covey_is_sm90(entry->shape) != wide || needed > room || entry->jobs > INT32_MAX - jobs)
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
      table->jobs, covey_min(gpu.multiprocessors / COVEY_SM90_CLUSTER, COVEY_MOST_CLUSTERS));
  table->chain_at = at;
  table->maps_at = covey_table_aligned(at + covey_write_chain(table, clusters));
  return (covey_launch){.wide = true,
                        .blocks = clusters * COVEY_SM90_CLUSTER,
                        .bytes = table->maps_at + table->record_count * COVEY_MAPS_BYTES};
}

covey_launch covey_pack_launch(covey_schedule *schedule, covey_table *table, uint32_t room) {
  *table = covey_table_for(schedule->call);
  table->follows = schedule->has_launch;
  schedule->has_launch = true;
  const covey_entry *first = &schedule->entries[schedule->packed];
  const bool wide = covey_is_sm90(first->shape);
  const uint32_t spare =
      place_records(schedule, table, wide, room - (wide ? SM90_RESERVE : GENERIC_RESERVE));
  const uint32_t end = write_index(table, first, LEAST_INDEX_BYTES + spare);
  covey_launch launch = wide ? finish_sm90(table, schedule->gpu, end)
                             : (covey_launch){.blocks = table->turns, .bytes = end};
  table->adders_of_job = (uint16_t)covey_adders_of_job(first->shape);
  launch.adding_blocks = covey_adding_blocks(covey_adder_count(table));
  for (uint32_t place = 0; place < table->record_count; ++place)
    launch.is_long |= first[place].is_long;
  return launch;
}

size_t covey_resident_bytes(const covey_schedule *schedule) {
  int64_t wide = 0;
  while (wide < schedule->count && covey_is_sm90(schedule->entries[wide].shape)) ++wide;
  return (wide ? SM90_RESERVE + (size_t)wide * COVEY_MAPS_BYTES : 0) + GENERIC_RESERVE +
         schedule->record_bytes +
         (size_t)schedule->count * COVEY_INDEX_ENTRIES_PER_RECORD * sizeof(uint32_t);
}
