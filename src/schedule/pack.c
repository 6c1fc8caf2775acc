/* Lays out one launch's table. */
#include "schedule/balance.h"
#include "schedule/schedule.h"

enum {
  MAPS_BYTES = 2 * COVEY_TENSOR_MAP_BYTES,
  /* Kept free for the index. With fewer entries, a block walks further to find its record. */
  LEAST_INDEX_BYTES = 1024,
  /* More entries than this for each record would cost the host more than they save the GPU. */
  INDEX_ENTRIES_PER_RECORD = 4,
  WIDE_RESERVE = COVEY_LONGEST_CHAIN * sizeof(uint16_t) + COVEY_TABLE_ALIGNMENT
};

static_assert(sizeof(covey_table) + LEAST_INDEX_BYTES + WIDE_RESERVE +
                      COVEY_RIDERS * (sizeof(covey_record) + sizeof(covey_addends) +
                                      sizeof(covey_large_fields) + MAPS_BYTES) <=
                  COVEY_LARGE_TABLE,
              "riders must not cause a second launch");

/* Packs the records, and sets the counts and index_at. */
static void pack_records(covey_schedule *schedule, covey_table *table, bool wide) {
  uint32_t room = COVEY_LARGE_TABLE - sizeof *table - LEAST_INDEX_BYTES - (wide ? WIDE_RESERVE : 0);
  uint32_t at = sizeof *table, jobs = 0, block_jobs = 0, place = 0;
  for (; schedule->packed + place < schedule->count; ++place) {
    const covey_entry entry = schedule->entries[schedule->packed + place];
    if (covey_is_wide(entry.shape) != wide) break;
    const covey_product product = covey_product_of(entry.problem);
    const uint32_t tag = covey_tag_of(&product, entry.shape, place);
    const uint32_t needed = covey_record_size(tag) + (wide ? MAPS_BYTES : 0);
    const uint32_t more_jobs =
        covey_job_count(entry.shape, covey_grid_of(entry.shape, product.m, product.n));
    if (needed > room || more_jobs > INT32_MAX - jobs) break;

    jobs += more_jobs;
    if (entry.shape != COVEY_GENERAL_32X32) block_jobs = jobs;
    covey_pack_record((covey_record *)((char *)table + at), &product, tag, jobs);
    at += covey_record_size(tag);
    room -= needed;
  }
  schedule->packed += place;
  table->record_count = place;
  table->jobs = jobs;
  table->block_jobs = block_jobs;
  table->index_at = at;
}

/* Writes at most `room` bytes, and returns how many. */
static uint32_t write_index(covey_table *table, uint32_t room) {
  const uint32_t most =
      (uint32_t)covey_min(room / sizeof(uint32_t), table->record_count * INDEX_ENTRIES_PER_RECORD);
  uint32_t shift = 0;
  while ((table->jobs - 1) >> shift >= most) ++shift;
  table->index_shift = shift;

  uint32_t *index = (uint32_t *)((char *)table + table->index_at);
  uint32_t entries = 0;
  const covey_record *record = covey_first_record(table);
  for (uint32_t place = 0; place < table->record_count; ++place) {
    const uint32_t offset = (uint32_t)((const char *)record - (const char *)table);
    const uint32_t last = (record->job_end - 1) >> shift;
    while (entries <= last) index[entries++] = offset;
    record = covey_next_record(record);
  }
  return entries * sizeof(uint32_t);
}

static covey_launch finish_general(covey_table *table) {
  const uint32_t warp_jobs = table->jobs - table->block_jobs;
  return (covey_launch){
      .blocks = table->block_jobs + (uint32_t)covey_ceil_div(warp_jobs, COVEY_GENERAL_WARPS),
      .bytes = table->index_at + write_index(table, COVEY_LARGE_TABLE - table->index_at)};
}

static covey_launch finish_wide(covey_table *table, covey_gpu_facts gpu) {
  const uint32_t clusters = (uint32_t)covey_min(
      table->jobs, covey_min(gpu.multiprocessors / COVEY_WIDE_CLUSTER, COVEY_MOST_CLUSTERS));
  table->chain_at = table->index_at + write_index(table, LEAST_INDEX_BYTES);
  const uint32_t end = table->chain_at + covey_write_chain(table, clusters);
  table->maps_at = (uint32_t)covey_ceil_div(end, COVEY_TABLE_ALIGNMENT) * COVEY_TABLE_ALIGNMENT;
  return (covey_launch){.wide = true,
                        .blocks = clusters * COVEY_WIDE_CLUSTER,
                        .bytes = table->maps_at + table->record_count * MAPS_BYTES};
}

covey_launch covey_pack_launch(covey_schedule *schedule, covey_table *table) {
  *table = (covey_table){.out_dtype = schedule->call->out_dtype,
                         .bias_dtype = schedule->call->bias_dtype,
                         .follows = schedule->packed > 0};
  const bool wide = covey_is_wide(schedule->entries[schedule->packed].shape);
  pack_records(schedule, table, wide);
  return wide ? finish_wide(table, schedule->gpu) : finish_general(table);
}
