/* How a block of the decode kernel finds its parts of tiles. Each thread measures a run of
 * sequences, and later cuts the parts that lie in that run. */
#pragma once

#include "attention/decode_schedule.h"
#include "kernels/attention/keys.cuh"

constexpr int DECODE_THREADS = covey_attention_shape_of(COVEY_FORWARD, COVEY_DECODE).threads;
constexpr int DECODE_WARPS = DECODE_THREADS / 32;

/* The tile's keys are the part's alone. */
struct DecodeJob {
  covey_attention_tile tile;
  int32_t rows;
  int64_t tile_start, tile_end; /* On the line. */
  covey_decoded_part part;      /* It is filled in later. */
};

template <class Element>
class DecodeScheduler {
public:
  DEVICE explicit DecodeScheduler(const covey_attention_table &of) : table(of) {}

  /* Whether each thread's run is one sequence at most, so that `doubts` covers all. */
  DEVICE bool may_guess() const {
    return table.packing.queries.ends ? table.sequences <= DECODE_THREADS : !table.has_key_mask;
  }

  DEVICE GivenSequence read_again() const { return {table, index}; }

  /* Whether `measure` met a bad offset in the thread's run, or read others than these. */
  DEVICE bool doubts(const GivenSequence &now) const { return is_bad || given.differs_from(now); }
  DEVICE const GivenSequence &as_read() const { return given; }

  /* By the whole block. Returns where its share starts. */
  DEVICE int64_t measure() {
    __shared__ int64_t warp_lengths[DECODE_WARPS];
    const int each = (table.sequences + DECODE_THREADS - 1) / DECODE_THREADS;
    index = static_cast<int>(thread_index()) * each;
    int64_t length = 0;
    is_bad = false;
#pragma unroll 1
    for (int at = each - 1; at >= 0; --at) {
      move_to(index + at);
      length += length_of(own);
    }
    run_end = running_sum(length);
    if (lane_index() == 31) warp_lengths[thread_index() / 32] = run_end;
    __syncthreads();
    int64_t total = 0;
#pragma unroll
    for (uint32_t warp = 0; warp < DECODE_WARPS; ++warp) {
      if (warp < thread_index() / 32) run_end += warp_lengths[warp];
      total += warp_lengths[warp];
    }
    start = run_end - length;
    share = plan().share
                ? plan().share
                : max(quotient(total + plan().teams - 1, plan().teams), int64_t{COVEY_LEAST_SHARE});
    share_end = min(share * (own_team() + 1), total);
    return share * own_team();
  }

  /* The steps have no registers for the scheduler, which waits in shared memory meanwhile. All
   * threads must have met between the two. */
  DEVICE void pause() const {
    Paused &to = paused();
    to.starts[threadIdx.x] = start, to.run_ends[threadIdx.x] = run_end;
    to.indices[threadIdx.x] = index;
    if (threadIdx.x == 0) to.share = share, to.share_end = share_end;
  }

  DEVICE void resume() {
    const Paused &from = paused();
    start = from.starts[threadIdx.x], run_end = from.run_ends[threadIdx.x];
    index = from.indices[threadIdx.x];
    share = from.share, share_end = from.share_end;
    is_bad = false;
    move_to(index);
  }

  /* While paused. */
  static DEVICE bool ends_with(const DecodeJob &job) {
    return warp_uniform(job.tile_end >= paused().share_end);
  }

  /* By the whole block, which must have finished with `job`. A block without a share gets false,
   * and a job of no rows or keys. */
  DEVICE bool find(int64_t position, DecodeJob &job) {
    const bool has_job = warp_uniform(position < share_end);
    if (has_job && start <= position && position < run_end) cut(position, job);
    if (!has_job && threadIdx.x == 0) job = {};
    __syncthreads();
    return has_job;
  }

  DEVICE bool has_long_shares() const { return share > 8 * COVEY_UNITS_OF_STEP; }

  /* By one thread. */
  DEVICE void describe(DecodeJob &job) const {
    const auto first_team = static_cast<uint32_t>(quotient(job.tile_start, share));
    const auto last_team =
        static_cast<uint32_t>(quotient(max(job.tile_end - 1, int64_t{0}), share));
    job.part = {rows_of(job.tile, job.rows), own_team() - first_team, last_team - first_team + 1};
  }

private:
  struct Paused {
    int64_t starts[DECODE_THREADS], run_ends[DECODE_THREADS], share, share_end;
    int indices[DECODE_THREADS];
  };

  static DEVICE Paused &paused() {
    __shared__ Paused memory;
    return memory;
  }

  const covey_attention_table &table;
  int64_t share = 0, share_end = 0;
  /* The thread's run goes on from this sequence, which starts there. */
  GivenSequence given;
  bool is_bad = false;
  covey_sequence sequence = {};
  covey_decode_stretch own = {};
  int index = 0;
  int64_t start = 0, run_end = 0;

  DEVICE const covey_decode_plan &plan() const { return *covey_decode_plan_of(&table); }
  DEVICE uint32_t own_team() const { return covey_quotient(blockIdx.x, plan().team); }

  static DEVICE int64_t quotient(int64_t dividend, int64_t divisor) {
    if (dividend < divisor) return 0;
    return static_cast<int64_t>(static_cast<uint64_t>(dividend) / static_cast<uint64_t>(divisor));
  }

  static DEVICE int64_t length_of(const covey_decode_stretch &stretch) {
    return int64_t{stretch.tiles} * stretch.length;
  }

  DEVICE void move_to(int at) {
    given = {table, at};
    sequence = given.sequence(table, at, is_bad);
    own = covey_decode_stretch_of(&record_of(table, sequence), table.mask, sequence,
                                  sizeof(Element), plan().team);
  }

  DEVICE void cut(int64_t position, DecodeJob &job) {
#pragma unroll 1
    while (position >= start + length_of(own) && index < table.sequences) {
      start += length_of(own);
      move_to(++index);
    }
    const covey_attention_record &record = record_of(table, sequence);
    const auto number = static_cast<uint32_t>(quotient(position - start, own.length));
    /* The block's tile, among all of the sequence's. */
    const uint32_t place = (number - own_team()) * plan().team + blockIdx.x;
    const auto sets = static_cast<uint32_t>(record.head_sets);
    const uint32_t row_tile = place < sets ? 0 : place / sets, set = place - row_tile * sets;
    const int64_t tile_start = start + int64_t{number} * own.length,
                  tile_end = tile_start + own.length;

    covey_attention_tile tile = covey_attention_tile_at(&table, 1, sequence, set, row_tile);
    const auto key_at = [&](int64_t at) {
      const int units = static_cast<int>(at - tile_start) - COVEY_UNITS_TO_START;
      return min(max(own.keys.first + units * own.unit_keys, tile.keys.first), tile.keys.end);
    };
    tile.keys = {key_at(position), key_at(min(tile_end, share_end))};
    job.tile = tile;
    job.rows = min(sequence.queries - tile.token, int{record.band_tokens}) * record.pack;
    job.tile_start = tile_start;
    job.tile_end = tile_end;
  }

  DEVICE covey_decoded_rows rows_of(const covey_attention_tile &tile, int rows) const {
    const Operands operands = operands_of(table, tile.sequence);
    const covey_attention_record &record = operands.record;
    const Row first = row_in_record(record, tile, 0, 0);
    covey_decoded_rows to = {
        record.out,     record.lse, operands.own<f32>(&covey_score_arrays::remainder),
        record.queries, rows,       record.pack,
        record.v_dim};
    to.out.data = operands.output().row_start<Element>(first.token, first.head);
    if (to.lse.data)
      to.lse.data =
          static_cast<f32 *>(to.lse.data) + operands.place_in(to.lse, table.strides.lse, first);
    if (to.remainder) to.remainder += int64_t{first.head} * record.queries + first.token;
    return to;
  }
};
