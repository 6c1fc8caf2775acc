/* The sources of tiles that read packed tables: from kernel parameters, or from device memory.
 *
 * A worker is a generic block or an sm90 cluster. It calls open, then next_turn until that is
 * false, with begin before it first touches a matrix, and at last end. */
#pragma once

#include "gemm/resident.h"
#include "kernels/common/launch_order.cuh"
#include "kernels/gemm/tile.cuh"

/* It holds little and reads the record when asked, so the output's fields take no registers during
 * the main loop. Callers pass shapes as constants where they can: divisions then become shifts. */
template <bool IS_LONG, bool HAS_SPANS = false>
struct TableJob {
  const covey_table *table;
  const covey_record *record;
  uint32_t job;
  char *scratch;

  DEVICE covey_shape shape() const { return covey_record_shape(record); }

  DEVICE covey_extent extent(covey_shape as, uint32_t member = 0) const {
    return covey_job_extent(record, as, parts(), job, member);
  }

  DEVICE GenericInput generic_input(covey_shape as, int element_bytes) const {
    const covey_product p = covey_unpack_as(record, as);
    if (parts() == 1) return {p.a, p.b, p.k, table->allow_tf32 != 0};
    return input_of_range(p, element_bytes, k_range(p.k), table->allow_tf32 != 0);
  }

  DEVICE void describe(Sm90Tile &tile, uint32_t member) const {
    const covey_extent own = extent(shape(), member), other = extent(shape(), member ^ 1);
    const covey_product p = covey_unpack_as(record, COVEY_SM90_128X256);
    const uint32_t maps_at = covey_maps_at(table, record);
    const covey_k_range range = k_range(p.k);
    const auto operand = [&](uint32_t map_at, int64_t first, int length, bool k_major,
                             bool shared) {
      return Sm90Operand{covey_table_at(table, map_at),
                         static_cast<int>(first),
                         length,
                         k_major,
                         shared,
                         static_cast<int>(range.first),
                         {}};
    };
    tile.input.a = operand(maps_at, own.row, own.rows, p.a.k_major, other.row == own.row);
    tile.input.b = operand(maps_at + COVEY_TENSOR_MAP_BYTES, own.col, own.cols, p.b.k_major,
                           other.col == own.col);
    tile.input.k = static_cast<int>(range.length);
    if (IS_LONG || HAS_SPANS) tile.input.span = covey_sm90_span(table->out_dtype, p.m * p.n);
    tile.output = output(COVEY_SM90_128X256, own);
  }

  DEVICE TileOutput output(covey_shape as, const covey_extent &extent) const {
    const covey_product p = covey_unpack_as(record, as);
    if (parts() == 1) return {p.d, p.addends, p.alpha, extent, table->out_dtype, table->bias_dtype};
    return output_of_part(scratch + covey_split_of(record).at, table->out_dtype, p.m, p.n, part(),
                          extent);
  }

private:
  DEVICE uint32_t parts() const { return IS_LONG ? covey_split_of(record).parts : 1; }
  DEVICE uint32_t part() const { return covey_place_of_job(record, shape(), parts(), job).part; }

  DEVICE covey_k_range k_range(int64_t k) const {
    return parts() == 1 ? covey_k_range{0, k} : covey_range_of_part(k, parts(), part());
  }
};

template <bool SM90, bool LONG>
struct TableSource {
  static constexpr bool IS_RAGGED = false, IS_LONG = LONG;
  using Cursor = covey_cursor;
  const covey_table *table = nullptr;
  uint32_t turn = 0;
  bool follows = false;

  static DEVICE uint32_t worker() {
    return SM90 ? blockIdx.x / COVEY_SM90_CLUSTER : covey_generic_worker(blockIdx.x, gridDim.x);
  }
  static DEVICE uint32_t workers() { return gridDim.x / (SM90 ? COVEY_SM90_CLUSTER : 1); }

  static DEVICE uint32_t split_k() { return 1; }
  static DEVICE bool trims_k() { return false; }

  /* A turn's last warps may have none. */
  DEVICE bool has_job(int warp) const { return covey_generic_job(table, turn, warp) < table->jobs; }

  DEVICE void begin() const { begin_launch(follows); }

protected:
  DEVICE TableJob<LONG> job_with(char *parts, int warp) const {
    const uint32_t number = SM90 ? turn : covey_generic_job(table, turn, warp);
    return {table, covey_find_record(table, number), number, parts};
  }

  /* For a table that the host packed, which has a first job for every worker. */
  DEVICE bool follow_chain(bool first) {
    turn = first ? worker() : covey_next_job(table, turn, workers());
    return turn < table->jobs;
  }
};

/* A table passed by value. */
template <int BYTES>
struct alignas(COVEY_TABLE_ALIGNMENT) TableParameter {
  covey_table header;
  unsigned char rest[BYTES - sizeof(covey_table)];
  static_assert(BYTES % COVEY_TABLE_ALIGNMENT == 0);
};

template <bool SM90, bool LONG>
struct ParameterSource : TableSource<SM90, LONG> {
  static constexpr bool IN_DEVICE_MEMORY = false;
  bool first = true;

  DEVICE explicit ParameterSource(const covey_table &header) {
    this->table = &header;
    this->follows = header.follows != 0;
  }

  DEVICE void open() const {}

  DEVICE TableJob<LONG> job(int warp = 0) const { return this->job_with(this->table->parts, warp); }

  /* The generic kernel has a block for each turn. */
  DEVICE bool next_turn() {
    const bool was_first = first;
    first = false;
    if constexpr (SM90) return this->follow_chain(was_first);
    this->turn = this->worker();
    return was_first;
  }

  DEVICE void end(bool /* leader */) const { end_launch(this->follows); }
};

/* One thread of each block calls this when the whole block has read its last record and tensor map.
 * Wrapping leaves the count ready for the next run. */
DEVICE void report_table_read(const covey_resident &resident) {
  const uint32_t last = gridDim.x - 1;
  if (!resident.readers || atomicInc(resident.readers, last) != last) return;
  const uint64_t count =
      atomicAdd(reinterpret_cast<unsigned long long *>(resident.launches), 1) + 1;
  static_cast<volatile uint64_t *>(resident.finished)[count % COVEY_FINISHED_SLOTS] = count;
}

/* IS_PREPARED says at compile time that the preparing kernel wrote the tables. */
template <bool SM90, bool LONG, bool IS_PREPARED = false>
struct ResidentSource : TableSource<SM90, LONG> {
  static constexpr bool IN_DEVICE_MEMORY = true;
  const covey_resident &resident;
  covey_cursor cursor = {0, 0, 0};

  DEVICE explicit ResidentSource(const covey_resident &parameter) : resident(parameter) {
    this->follows = resident.follows != 0;
  }

  DEVICE bool is_prepared() const { return IS_PREPARED || resident.prepared; }

  DEVICE void open() const {
    if (is_prepared()) {
      TableSource<SM90, LONG>::begin();
    } else {
      /* A plan's table may be read while the previous kernel runs, but another plan's lay here. */
      drop_cached_data();
    }
  }

  DEVICE void begin() const {
    if (!is_prepared()) TableSource<SM90, LONG>::begin();
  }

  DEVICE bool next_turn() {
    /* A plan has a generic block for each turn, which must not look at the table again. */
    if (!SM90 && !is_prepared() && cursor.round > 0) return false;
    const bool chained = SM90 && !is_prepared();
    if (SM90 && is_prepared() && cursor.round == 0 && !has_turns()) return false;
    if (!chained) {
      if (!covey_next_turn(&resident, &cursor, this->worker(), this->workers())) return false;
      this->turn = cursor.turn;
    }
    this->table = table_of(cursor.segment);
    return !chained || this->follow_chain(cursor.round++ == 0);
  }

  DEVICE const covey_table *table_of(uint32_t segment) const {
    return in_global_memory(
        reinterpret_cast<const covey_table *>(resident.tables + size_t{resident.stride} * segment));
  }

  DEVICE TableJob<LONG, IS_PREPARED> job(int warp = 0) const {
    const TableJob<LONG> own = this->job_with(resident.parts, warp);
    return {own.table, own.record, own.job, own.scratch};
  }

  /* The same in a prepared table, from nothing that would have to stay in registers. */
  DEVICE TableJob<LONG> prepared_job(const covey_cursor &at, int warp) const {
    const covey_table *own = table_of(at.segment);
    const uint32_t number = covey_generic_job(own, at.turn, warp);
    return {own, covey_find_record(own, number), number, resident.parts};
  }

  DEVICE TableJob<false> short_job(int warp) const {
    const TableJob<LONG> own = this->job_with(nullptr, warp);
    return {own.table, own.record, own.job, nullptr};
  }

  DEVICE bool is_in_short_segment() const {
    return is_prepared() && !resident.turns[resident.segments + cursor.segment];
  }

  /* Whether no generic product needs a long kernel. A whole warp asks. */
  DEVICE bool is_short() const {
    if (!is_prepared()) return false;
    uint32_t any = 0;
#pragma unroll 1
    for (uint32_t first = 0; first < resident.segments; first += 32) /* Lanes stay together. */
      any |= resident.turns[resident.segments + min(first + lane_index(), resident.segments - 1)];
    return !__any_sync(~0U, any != 0);
  }

  /* An idle sm90 kernel should leave at once. These loads overlap, where the
   * cursor's would each wait for the last. */
  DEVICE bool has_turns() const {
    uint32_t any = 0;
#pragma unroll 8
    for (uint32_t segment = 0; segment < resident.segments; ++segment)
      any |= resident.turns[segment];
    return any != 0;
  }

  DEVICE void end(bool leader) const {
    if (leader) report_table_read(resident);
    end_launch(this->follows);
  }
};

/* The parameter of a kernel for each kind of table, and the source that reads it. */
using Parameter_SMALL = TableParameter<COVEY_SMALL_TABLE>;
using Parameter_MEDIUM = TableParameter<COVEY_MEDIUM_TABLE>;
using Parameter_LARGE = TableParameter<COVEY_LARGE_TABLE>;
using Parameter_RESIDENT = covey_resident;
using Parameter_LONG_LARGE = Parameter_LARGE;
using Parameter_LONG_RESIDENT = Parameter_RESIDENT;

template <bool SM90, bool LONG, class Element, int BYTES>
DEVICE ParameterSource<SM90, LONG> source_of(const TableParameter<BYTES> &parameter) {
  return ParameterSource<SM90, LONG>(parameter.header);
}

template <bool SM90, bool LONG, class Element>
DEVICE ResidentSource<SM90, LONG> source_of(const covey_resident &parameter) {
  return ResidentSource<SM90, LONG>(parameter);
}
