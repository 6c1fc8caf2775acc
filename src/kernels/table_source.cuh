/* The source of tiles for a table that the host has packed. */
#pragma once

#include "kernels/ptx.cuh"
#include "kernels/tile.cuh"
#include "schedule/table.h"

/* A table passed by value. */
template <int BYTES>
struct alignas(COVEY_TABLE_ALIGNMENT) TableParameter {
  covey_table header;
  unsigned char rest[BYTES - sizeof(covey_table)];
};

static_assert(sizeof(TableParameter<COVEY_SMALL_TABLE>) == COVEY_SMALL_TABLE);
static_assert(sizeof(TableParameter<COVEY_LARGE_TABLE>) == COVEY_LARGE_TABLE);

/* It holds little and reads the record when asked, so the output's fields take no registers
 * during the main loop. */
struct TableTile {
  const covey_table *table;
  const covey_record *record;
  uint32_t job;
  covey_extent extent;

  DEVICE covey_shape shape() const { return covey_record_shape(record); }

  DEVICE GeneralInput general_input() const {
    const covey_product p = covey_unpack_record(record);
    return {p.a, p.b, p.k};
  }

  DEVICE WideInput wide_input(uint32_t member) const {
    const covey_product p = covey_unpack_record(record);
    const covey_extent other = covey_job_extent(record, shape(), job, member ^ 1);
    const uint32_t maps_at = covey_maps_at(table, record);
    return {{covey_table_at(table, maps_at), static_cast<int>(extent.row), extent.rows, p.a.k_major,
             other.row == extent.row},
            {covey_table_at(table, maps_at + COVEY_TENSOR_MAP_BYTES), static_cast<int>(extent.col),
             extent.cols, p.b.k_major, other.col == extent.col},
            static_cast<int>(p.k)};
  }

  DEVICE TileOutput output() const {
    const covey_product p = covey_unpack_record(record);
    return {p.d, p.addends, p.alpha, extent, table->out_dtype, table->bias_dtype};
  }
};

struct TableSource {
  const covey_table *table;

  DEVICE bool has(uint32_t job) const { return job < table->jobs; }

  DEVICE uint32_t general_job(int warp) const { return covey_general_job(table, blockIdx.x, warp); }

  DEVICE uint32_t next_wide_job(uint32_t job) const {
    return covey_next_job(table, job, gridDim.x / COVEY_WIDE_CLUSTER);
  }

  DEVICE TableTile wide_tile(uint32_t job, uint32_t member) const {
    const covey_record *record = covey_find_record(table, job);
    return {table, record, job, covey_job_extent(record, covey_record_shape(record), job, member)};
  }

  /* Every short-lived warp runs this. With the shape a constant, its divisions become shifts. */
  DEVICE TableTile general_tile(uint32_t job) const {
    const covey_record *record = covey_find_record(table, job);
    covey_extent extent;
    if (covey_record_shape(record) == COVEY_GENERAL_32X32) {
      extent = covey_job_extent(record, COVEY_GENERAL_32X32, job, 0);
    } else if (covey_record_shape(record) == COVEY_GENERAL_64X64) {
      extent = covey_job_extent(record, COVEY_GENERAL_64X64, job, 0);
    } else {
      extent = covey_job_extent(record, COVEY_GENERAL_64X128, job, 0);
    }
    return {table, record, job, extent};
  }

  /* Comes before any access to a matrix. A call's first kernel waits for the stream, and only then
   * lets the next start; so the call's later kernels, whose problems are independent, need not. */
  DEVICE void begin() const {
    if (!table->follows) wait_for_previous_kernel();
    let_next_kernel_start();
  }

  /* Whatever comes after the call waits for its last kernel alone, which therefore must not end
   * before the earlier ones. One block is enough to hold it; more would take up multiprocessors. */
  DEVICE void end() const {
    if (table->follows && blockIdx.x == gridDim.x - 1) wait_for_previous_kernel();
  }
};
