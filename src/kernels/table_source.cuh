/* The sources of tiles that read packed tables: from kernel parameters, or from device memory.
 *
 * A worker is a general block or a wide cluster. It calls open, then next_turn until that is false,
 * with begin before it first touches a matrix, and at last end. */
#pragma once

#include "kernels/launch_order.cuh"
#include "kernels/tile.cuh"
#include "schedule/resident.h"

/* It holds little and reads the record when asked, so the output's fields take no registers during
 * the main loop. Callers pass shapes as constants where they can: divisions then become shifts. */
struct TableJob {
  const covey_table *table;
  const covey_record *record;
  uint32_t job;

  DEVICE TableJob(const covey_table *in, uint32_t number)
      : table(in), record(covey_find_record(in, number)), job(number) {}

  DEVICE covey_shape shape() const { return covey_record_shape(record); }

  DEVICE covey_extent extent(covey_shape as, uint32_t member = 0) const {
    return covey_job_extent(record, as, job, member);
  }

  DEVICE GeneralInput general_input(covey_shape as) const {
    const covey_product p = covey_unpack_as(record, as);
    return {p.a, p.b, p.k, table->allow_tf32 != 0};
  }

  DEVICE void describe(WideTile &tile, uint32_t member) const {
    const covey_extent own = extent(shape(), member), other = extent(shape(), member ^ 1);
    const covey_product p = covey_unpack_as(record, COVEY_WIDE_128X256);
    const uint32_t maps_at = covey_maps_at(table, record);
    tile.input.a = {covey_table_at(table, maps_at),
                    static_cast<int>(own.row),
                    own.rows,
                    p.a.k_major,
                    other.row == own.row,
                    0,
                    {}};
    tile.input.b = {covey_table_at(table, maps_at + COVEY_TENSOR_MAP_BYTES),
                    static_cast<int>(own.col),
                    own.cols,
                    p.b.k_major,
                    other.col == own.col,
                    0,
                    {}};
    tile.input.k = static_cast<int>(p.k);
    tile.output = output(COVEY_WIDE_128X256, own);
  }

  DEVICE TileOutput output(covey_shape as, const covey_extent &extent) const {
    const covey_product p = covey_unpack_as(record, as);
    return {p.d, p.addends, p.alpha, extent, table->out_dtype, table->bias_dtype};
  }
};

template <bool WIDE>
struct TableSource {
  static constexpr bool IS_RAGGED = false, IS_GATED = false;
  using Cursor = covey_cursor;
  const covey_table *table = nullptr;
  uint32_t turn = 0;
  bool follows = false;

  static DEVICE uint32_t worker() {
    return WIDE ? blockIdx.x / COVEY_WIDE_CLUSTER : covey_general_worker(blockIdx.x, gridDim.x);
  }
  static DEVICE uint32_t workers() { return gridDim.x / (WIDE ? COVEY_WIDE_CLUSTER : 1); }

  static DEVICE uint32_t k_parts() { return 1; }
  static DEVICE bool trims_k() { return false; }

  /* A turn's last warps may have none. */
  DEVICE bool has_job(int warp) const { return covey_general_job(table, turn, warp) < table->jobs; }

  DEVICE TableJob job(int warp = 0) const {
    return {table, WIDE ? turn : covey_general_job(table, turn, warp)};
  }

  DEVICE void begin() const { begin_launch(follows); }

protected:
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

template <bool WIDE>
struct ParameterSource : TableSource<WIDE> {
  static constexpr bool IN_DEVICE_MEMORY = false;
  bool first = true;

  DEVICE explicit ParameterSource(const covey_table &header) {
    this->table = &header;
    this->follows = header.follows != 0;
  }

  DEVICE void open() const {}

  /* The general kernel has a block for each turn. */
  DEVICE bool next_turn() {
    const bool was_first = first;
    first = false;
    if constexpr (WIDE) return this->follow_chain(was_first);
    this->turn = this->worker();
    return was_first;
  }

  DEVICE void end(bool /* leader */) const { end_launch(this->follows); }
};

template <bool WIDE>
struct ResidentSource : TableSource<WIDE> {
  static constexpr bool IN_DEVICE_MEMORY = true;
  const covey_resident &resident;
  covey_cursor cursor = {0, 0, 0};

  DEVICE explicit ResidentSource(const covey_resident &parameter) : resident(parameter) {
    this->follows = resident.follows != 0;
  }

  DEVICE void open() const {
    if (resident.prepared) {
      TableSource<WIDE>::begin();
    } else {
      /* A plan's table may be read while the previous kernel runs, but another plan's lay here. */
      drop_cached_data();
    }
  }

  DEVICE void begin() const {
    if (!resident.prepared) TableSource<WIDE>::begin();
  }

  DEVICE bool next_turn() {
    /* A plan has a general block for each turn, which must not look at the table again. */
    if (!WIDE && !resident.prepared && cursor.round > 0) return false;
    const bool chained = WIDE && !resident.prepared;
    if (WIDE && resident.prepared && cursor.round == 0 && !has_turns()) return false;
    if (!chained) {
      if (!covey_next_turn(&resident, &cursor, this->worker(), this->workers())) return false;
      this->turn = cursor.turn;
    }
    this->table = in_global_memory(reinterpret_cast<const covey_table *>(
        resident.tables + size_t{resident.stride} * cursor.segment));
    return !chained || this->follow_chain(cursor.round++ == 0);
  }

  /* An idle wide kernel should leave at once. These loads overlap, where the
   * cursor's would each wait for the last. */
  DEVICE bool has_turns() const {
    uint32_t any = 0;
#pragma unroll 8
    for (uint32_t segment = 0; segment < resident.segments; ++segment)
      any |= resident.turns[segment];
    return any != 0;
  }

  /* One thread of each block is its leader, and calls this when the whole block has read its last
   * record and tensor map. Wrapping leaves the count ready for the next run. */
  DEVICE void end(bool leader) const {
    const uint32_t last = gridDim.x - 1;
    if (leader && resident.readers && atomicInc(resident.readers, last) == last) {
      const uint64_t count =
          atomicAdd(reinterpret_cast<unsigned long long *>(resident.launches), 1) + 1;
      static_cast<volatile uint64_t *>(resident.finished)[count % COVEY_FINISHED_SLOTS] = count;
    }
    end_launch(this->follows);
  }
};

/* The parameter of a kernel for each kind of table, and the source that reads it. */
using Parameter_SMALL = TableParameter<COVEY_SMALL_TABLE>;
using Parameter_MEDIUM = TableParameter<COVEY_MEDIUM_TABLE>;
using Parameter_LARGE = TableParameter<COVEY_LARGE_TABLE>;
using Parameter_RESIDENT = covey_resident;

template <bool WIDE, class Element, int BYTES>
DEVICE ParameterSource<WIDE> source_of(const TableParameter<BYTES> &parameter) {
  return ParameterSource<WIDE>(parameter.header);
}

template <bool WIDE, class Element>
DEVICE ResidentSource<WIDE> source_of(const covey_resident &parameter) {
  return ResidentSource<WIDE>(parameter);
}
