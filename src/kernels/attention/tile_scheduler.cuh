/* How a warp finds attention's jobs, in a list or a batch, packed or not. They are numbered through
 * all sweeps and sequences, and a lane looks at one sequence of a window of 32. */
#pragma once

#include "kernels/attention/keys.cuh"
#include "kernels/attention/skipping.cuh"

DEVICE covey_sequence from_lane(const covey_sequence &s, int lane) {
  return {from_lane(s.number, lane), from_lane(s.first_query, lane), from_lane(s.queries, lane),
          from_lane(s.first_key, lane), from_lane(s.keys, lane)};
}

/* A sequence's jobs: the same number for each of its sets of heads. */
struct SequenceJobs {
  uint32_t each, sets;
  uint32_t cost; /* Of one, in any unit, from 1 to 2^30. */
};

/* `Work` has jobs_of(table, sequence), which gives a SequenceJobs, and IS_PAGED. */
template <class Work>
struct TileScheduler {
  const covey_attention_table &table;
  SequenceCursor next = {0, 0, 0};
  bool guesses = false; /* The offsets may not be final yet. */
  int sweep = 0;
  /* This lane's: */
  covey_sequence sequence = {};
  GivenEnds given = {};
  SequenceJobs jobs = {};
  int64_t end = 0; /* The number after its last job's. */

  /* A batch's members have equally many jobs, so most of those before `job` need no look. */
  DEVICE void skip_members_before(int64_t job) {
    const int64_t each = from_lane(int64_t{jobs.each} * jobs.sets, 0);
    if (each == 0) return;
    constexpr f32 AT_MOST_ONE = 0.9999F; /* After all roundings. */
    const f32 ahead =
        __fdividef(static_cast<f32>(job - from_lane(end, 31)), static_cast<f32>(each));
    const int members =
        min(static_cast<int>(AT_MOST_ONE * ahead), max(table.sequences - next.sequence, 0));
    next.sequence += members;
    end += members * each;
  }

  /* Moves the window on to `job`, and returns its sequence's lane; or -1 past the last job. */
  DEVICE int seek(int64_t job) {
    for (;;) {
      const uint32_t lanes = __ballot_sync(ALL_LANES, job < end);
      if (lanes) return __ffs(static_cast<int>(lanes)) - 1;
      if (!table.packing.queries.ends && table.record_bytes == 0) skip_members_before(job);
      if (next.sequence >= table.sequences) {
        sweep = table.sweep_keys > 0 ? sweep + 1 : max(sweep + 1, int{COVEY_SWEEPS});
        if (sweep >= COVEY_SWEEPS + table.has_unused_rows) return -1;
        next = {0, 0, 0};
      }
      sequence = read_sequences<Work::IS_PAGED>(table, next, sweep == COVEY_SWEEPS, next, given);
      jobs = Work::jobs_of(table, sequence);
      if (table.sweep_keys > 0 && sweep < COVEY_SWEEPS &&
          covey_sweep_of(&table, sequence.keys) != sweep)
        jobs.each = 0;
      end = from_lane(end, 31) + running_sum(int64_t{jobs.each} * jobs.sets);
    }
  }

  /* Whether a first job may be looked for before the previous kernel has finished: all that it
   * depends on must then be in one window. */
  DEVICE bool may_guess() const {
    return !table.packing.queries.ends ||
           (table.sequences <= 32 && table.sweep_keys == 0 && !table.has_unused_rows);
  }

  /* Once the offsets are final. If they are not what was guessed from, the search starts again. */
  DEVICE bool confirm_guess() {
    guesses = false;
    if (!table.packing.queries.ends) return true;
    drop_cached_data();
    const GivenEnds now = given_ends<Work::IS_PAGED>(table, lane_index());
    const bool holds = __all_sync(ALL_LANES, now.queries == given.queries &&
                                                 now.keys == given.keys && now.used == given.used);
    if (!holds) next = {0, 0, 0}, sweep = 0, end = 0;
    return holds;
  }

  /* Job `at` of the set of heads `set`. */
  struct Found {
    covey_sequence sequence;
    uint32_t set, at;
  };

  DEVICE bool find(int64_t job, Found &found) {
    const int lane = seek(job);
    if (lane < 0) return false;
    const uint32_t each = from_lane(jobs.each, lane);
    /* A sequence's jobs are under 2^32: the limit on rows, or the size of d_k, sees to that. */
    const auto number =
        static_cast<uint32_t>(job - from_lane(end - int64_t{jobs.each} * jobs.sets, lane));
    const uint32_t set = covey_quotient(number, each);
    found = {from_lane(sequence, lane), set, number - set * each};
    return true;
  }
};

/* Jobs are tiles of rows, in each set of heads those that a causal mask makes longest first. */
template <covey_attention_pass PASS, covey_attention_kernel KERNEL, bool HAS_PAGES>
struct RowTiles {
  static constexpr bool IS_PAGED = HAS_PAGES;
  static constexpr int BANDS = covey_attention_shape_of(PASS, KERNEL).bands;
  static constexpr int KEYS = covey_attention_shape_of(PASS, KERNEL).keys;

  static DEVICE covey_attention_tile tile_at(const covey_attention_table &table,
                                             const covey_sequence &s, uint32_t set, uint32_t place,
                                             uint32_t tiles) {
    return covey_attention_tile_at(&table, BANDS, s, set,
                                   table.rows_are_keys ? place : tiles - 1 - place);
  }

  /* A tile costs the keys that an average one sees, and a little more for its start and end. */
  static DEVICE SequenceJobs jobs_of(const covey_attention_table &table, const covey_sequence &s) {
    const covey_attention_record &record = record_of(table, s);
    const bool is_decoded = PASS == COVEY_FORWARD && covey_is_left_to_decode(&record, s);
    const uint32_t tiles = is_decoded ? 0 : covey_query_tiles(&record, BANDS, s.queries);
    const uint32_t jobs = covey_jobs_of_tiles(&table, tiles);
    if (!table.schedules_by_cost) return {jobs, static_cast<uint32_t>(record.head_sets), 1};
    const int tokens = BANDS * record.band_tokens;
    const covey_key_range keys =
        covey_keys_of_tokens(table.mask, s, max(s.queries - tokens, 0) / 2, tokens);
    const int heads = PASS == COVEY_FORWARD ? 1 : covey_backward_of(&record)->column_heads;
    const float steps =
        (static_cast<float>(keys.end - keys.first) / KEYS + 0.4F) * static_cast<float>(heads) +
        128.F / KEYS;
    const float cost =
        16 * steps * __fdividef(static_cast<float>(tiles), static_cast<float>(max(jobs, 1U)));
    return {jobs, static_cast<uint32_t>(record.head_sets),
            static_cast<uint32_t>(min(cost, 0x1p29F)) + 1};
  }
};

/* Gives a sequence's jobs to the blocks that should be free first. Every block plays through the
 * same model for all blocks, so they agree without a counter in memory. */
template <int MOST_WORKERS>
struct Balancer {
  static constexpr int PER_LANE = MOST_WORKERS / 32;
  static constexpr uint32_t NEVER = UINT32_MAX;
  uint32_t clocks[PER_LANE]; /* When each block is free, from the earliest. */
  int64_t assigned = 0;

  DEVICE Balancer() {
#pragma unroll
    for (int at = 0; at < PER_LANE; ++at)
      clocks[at] = 32U * at + lane_index() < gridDim.x ? 0 : NEVER;
  }

  /* In place of next_job, where blocks simply take turns. */
  DEVICE int64_t next_in_turn() { return (assigned += gridDim.x) - gridDim.x + blockIdx.x; }

  /* This block's next job, or a number past the last. In a round, each block that is free soon
   * after the earliest gets one. */
  template <class Scheduler>
  DEVICE int64_t next_job(Scheduler &scheduler) {
    for (int lane; (lane = scheduler.seek(assigned)) >= 0;) {
      const uint32_t cost = from_lane(scheduler.jobs.cost, lane);
      const auto left = static_cast<uint32_t>(from_lane(scheduler.end, lane) - assigned);
      const uint32_t soon = cost / 4 + 1;
      uint32_t earliest = NEVER, given = 0, own = NEVER;
#pragma unroll
      for (const uint32_t clock : clocks) earliest = min(earliest, clock);
      earliest = __reduce_min_sync(ALL_LANES, earliest);
#pragma unroll
      for (int at = 0; at < PER_LANE; ++at) {
        if (clocks[at] != NEVER) clocks[at] -= earliest;
        const uint32_t free = __ballot_sync(ALL_LANES, clocks[at] < soon);
        const uint32_t rank = given + __popc(free & ((1U << lane_index()) - 1));
        if (clocks[at] < soon && rank < left) {
          clocks[at] += cost;
          if (32U * at + lane_index() == blockIdx.x) own = rank;
        }
        given += __popc(free);
      }
      own = from_lane(own, static_cast<int>(blockIdx.x % 32));
      const int64_t first = assigned;
      assigned += min(given, left);
      if (own != NEVER) return first + own;
    }
    return assigned;
  }
};
