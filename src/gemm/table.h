/* All that one launch is told, and how a worker finds its tiles there. Shared by host and device.
 *
 *   header | records | index | chain | tensor maps
 *
 * The parts refer to each other by byte offset, so a table may lie anywhere. The last two are the
 * sm90 kernel's. */
#ifndef COVEY_GEMM_TABLE_H
#define COVEY_GEMM_TABLE_H

#include <string.h>

#include "gemm/record.h"

/* A launch costs by the declared size of its parameters, so each kernel comes in three sizes. The
 * last is CUDA's limit, less what aligning the tensor maps takes. */
#define COVEY_SMALL_TABLE 2048
#define COVEY_MEDIUM_TABLE 8192
#define COVEY_LARGE_TABLE 32704

enum {
  COVEY_TABLE_ALIGNMENT = 64,
  COVEY_TENSOR_MAP_BYTES = 128,
  /* The number of lines in a map that can end them anywhere: see covey_encode_clipping_map. */
  COVEY_CLIP = 1 << 30,
  COVEY_MAPS_BYTES = 2 * COVEY_TENSOR_MAP_BYTES,
  /* More entries would cost their writer more than they shorten the walk to a record. */
  COVEY_INDEX_ENTRIES_PER_RECORD = 4
};

typedef struct covey_table {
  uint32_t jobs;
  uint32_t block_jobs; /* Jobs before this take a turn each, the rest a generic warp each. */
  uint32_t index_at;   /* uint32_t[]: entry i is the offset of job (i << index_shift)'s record. */
  uint32_t index_shift;
  uint32_t chain_at; /* uint16_t[]: see covey_next_job. */
  uint32_t chain_from;
  uint32_t maps_at; /* A's and B's tensor map for each record, in order. */
  uint32_t record_count;
  covey_dtype out_dtype, bias_dtype;
  uint32_t
      turns; /* What workers take one at a time: sm90 jobs, or generic blocks' worth of jobs. */
  uint8_t follows; /* Nonzero if an earlier launch belongs to the same call. */
  uint8_t allow_tf32;
  uint16_t adders_of_job; /* Of the blocks' split jobs. */
  /* This many of the blocks' jobs, and of the warps', are split products'. They come first. */
  uint32_t split_block_jobs, split_warp_jobs;
  char *parts; /* A list's scratch. */
} covey_table;

static_assert(sizeof(covey_table) == COVEY_TABLE_ALIGNMENT, "plain records fill whole cache lines");

/* A header that has what the whole call shares, and no jobs. */
COVEY_INLINE covey_table covey_table_for(const covey_gemm_call *call) {
  covey_table table;
  memset(&table, 0, sizeof table);
  table.out_dtype = call->dtypes.out;
  table.bias_dtype = call->dtypes.bias;
  table.allow_tf32 = call->allow_tf32;
  return table;
}

COVEY_INLINE uint32_t covey_table_aligned(uint32_t offset) {
  return (offset + COVEY_TABLE_ALIGNMENT - 1) / COVEY_TABLE_ALIGNMENT * COVEY_TABLE_ALIGNMENT;
}

COVEY_INLINE const void *covey_table_at(const covey_table *table, uint32_t offset) {
  return (const char *)table + offset;
}

COVEY_INLINE const covey_record *covey_first_record(const covey_table *table) {
  return (const covey_record *)(table + 1);
}

COVEY_INLINE uint32_t covey_turn_count(const covey_table *table) {
  return table->block_jobs +
         (table->jobs - table->block_jobs + COVEY_GENERIC_WARPS - 1) / COVEY_GENERIC_WARPS;
}

/* Warps that add up the split products' parts. */
COVEY_INLINE uint32_t covey_adders_of_blocks(const covey_table *table) {
  return table->split_block_jobs * table->adders_of_job;
}

COVEY_INLINE uint32_t covey_adder_count(const covey_table *table) {
  return covey_adders_of_blocks(table) + table->split_warp_jobs;
}

/* The finest index of at most `entries` entries, for jobs > 0. */
COVEY_INLINE uint32_t covey_index_shift(uint32_t jobs, uint32_t entries) {
  uint32_t shift = 0;
  while ((jobs - 1) >> shift >= entries) ++shift;
  return shift;
}

/* Points the entries of jobs `first` to `end` at the record at `offset`. */
COVEY_INLINE void covey_index_record(uint32_t *index, uint32_t shift, uint32_t first, uint32_t end,
                                     uint32_t offset) {
  for (uint32_t entry = (first + (1U << shift) - 1) >> shift; entry <= (end - 1) >> shift;
       ++entry) {
    index[entry] = offset;
  }
}

/* For job < table->jobs. */
COVEY_INLINE const covey_record *covey_find_record(const covey_table *table, uint32_t job) {
  const uint32_t *index = (const uint32_t *)covey_table_at(table, table->index_at);
  const covey_record *record =
      (const covey_record *)covey_table_at(table, index[job >> table->index_shift]);
  while (job >= record->job_end) record = covey_next_record(record);
  return record;
}

/* The offset of A's tensor map. B's comes next. */
COVEY_INLINE uint32_t covey_maps_at(const covey_table *table, const covey_record *record) {
  return table->maps_at + (record->tag >> COVEY_TAG_PLACE_SHIFT) * COVEY_MAPS_BYTES;
}

/* Blocks that start together may share a multiprocessor: neighbours if it alone is free, or every
 * 132nd or so if all are. This gives either kind one turn from each quarter of the first wave, so
 * that none gets four of the longest. */
COVEY_INLINE uint32_t covey_generic_worker(uint32_t block, uint32_t blocks) {
  const uint32_t quarter = (blocks < 512 ? blocks : 512) / 4, group = block / 4;
  if (group >= quarter) return block;
  const uint32_t which = (block ^ block >> 7) % 4;
  return which * quarter + (which % 2 ? quarter - 1 - group : group);
}

/* The job of a warp of the generic kernel. There is none if it is not below table->jobs. */
COVEY_INLINE uint32_t covey_generic_job(const covey_table *table, uint32_t turn, uint32_t warp) {
  if (turn < table->block_jobs) return turn;
  return table->block_jobs + (turn - table->block_jobs) * COVEY_GENERIC_WARPS + warp;
}

/* The sm90 cluster w starts at job w and goes on by this rule while its job is below table->jobs.
 * Early jobs go to the clusters in turn. From chain_from on, the chain holds the distance to the
 * next job, so the host can give the last ones to whoever is free first. */
COVEY_INLINE uint32_t covey_next_job(const covey_table *table, uint32_t job, uint32_t clusters) {
  if (job < table->chain_from) return job + clusters;
  return job + ((const uint16_t *)covey_table_at(table, table->chain_at))[job - table->chain_from];
}

/* A product's jobs go through all its tiles for one part of K, then for the next. */
typedef struct covey_job_place {
  uint32_t part, job; /* The job is counted among the part's. */
} covey_job_place;

/* `parts` is the record's. Kernels that have no split products pass a constant. */
COVEY_INLINE covey_job_place covey_place_of_job(const covey_record *record, covey_shape shape,
                                                uint32_t parts, uint32_t job) {
  const covey_product product = covey_unpack_as(record, shape);
  const uint32_t each = covey_job_count(shape, covey_grid_of(shape, product.m, product.n));
  covey_job_place place = {0, job - (record->job_end - parts * each)};
  if (parts > 1) {
    place.part = place.job / each;
    place.job -= place.part * each;
  }
  return place;
}

/* Tile `member` of a job, which has two if it is sm90 and otherwise one. The second tile of a
 * product's last pair may not exist: then the extent is empty. */
COVEY_INLINE covey_extent covey_job_extent(const covey_record *record, covey_shape shape,
                                           uint32_t parts, uint32_t job, uint32_t member) {
  const covey_product product = covey_unpack_as(record, shape);
  const covey_grid grid = covey_grid_of(shape, product.m, product.n);
  uint32_t tile = covey_place_of_job(record, shape, parts, job).job;
  if (covey_is_sm90(shape)) {
    const covey_extent none = {-1, -1, 0, 0};
    tile = tile * COVEY_SM90_CLUSTER + member;
    if (tile == grid.down * grid.across) return none;
  }
  return covey_tile_extent(shape, product.m, product.n, grid, tile);
}

#endif
