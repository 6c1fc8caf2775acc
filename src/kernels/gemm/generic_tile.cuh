/* One tile of the generic kernel: first with one level of sums, and then with two. */
#pragma once

#include "kernels/common/cluster_reduce.cuh"
#include "kernels/common/second_level.cuh"
#include "kernels/gemm/dots.cuh"
#include "kernels/gemm/generic_loops.cuh"
#include "kernels/gemm/table_source.cuh"

/* Parameters can be read again for nothing. What a warp got from device memory waits here, since
 * the main loop has no registers to spare. */
template <class T>
DEVICE T &parked(int warp) {
  __shared__ T places[COVEY_GENERIC_WARPS];
  return places[warp];
}

template <class T>
DEVICE void park(T &place, const T &value) {
  __syncwarp(); /* Every lane has read the previous value, and below, will see this one. */
  if (lane_index() == 0) place = value;
  __syncwarp();
}

template <class Loop>
DEVICE bool has_accum_in(int rows, int cols, int warp) {
  return Loop::top(warp) < rows && Loop::left(warp) < cols;
}

template <class Loop, class Accum>
DEVICE void multiply_stage(const GenericInput &input, Accum *accum, const Stage &stage) {
  if (input.a.k_major && input.b.k_major) {
    Loop::template multiply<true, true>(accum, stage);
  } else if (input.a.k_major) {
    Loop::template multiply<true, false>(accum, stage);
  } else if (input.b.k_major) {
    Loop::template multiply<false, true>(accum, stage);
  } else {
    Loop::template multiply<false, false>(accum, stage);
  }
}

/* Adds the extent's products to `accum`, in one level. It calls `begin` before it reads a matrix,
 * and `refresh` with both loaders before each step's loads. */
template <class Element, class Threads, class Begin, class Refresh>
DEVICE void multiply_span(const GenericInput &input, const covey_extent &extent, int warp,
                          char *shared, Accumulator<Element> *accum, Begin begin, Refresh refresh) {
  using Loop = LoopFor<Element, Threads>;
  constexpr int DEPTH = Loop::DEPTH, STAGES = Threads::SHARED_BYTES / Loop::STAGE_BYTES;
  static_assert(STAGES >= 2);
  const bool has_accum = has_accum_in<Loop>(extent.rows, extent.cols, warp);
  const uint32_t thread = Threads::thread();
  typename Loop::LoaderA a(thread, input.a, extent.row, extent.rows);
  typename Loop::LoaderB b(thread, input.b, extent.col, extent.cols);
  begin();

  /* Loads run AHEAD steps ahead, so the first rounds only load. A round commits a group even if it
   * loads nothing, so that the wait always counts back to the right one. A loop that is bound by
   * arithmetic refills the stage of the round before, which costs depth and saves a barrier. */
  constexpr bool REFILLS_LATE = sizeof(Element) == 4 && STAGES > 2;
  constexpr int AHEAD = STAGES - REFILLS_LATE;
  const uint32_t first_stage = shared_address(shared);
  uint32_t to_fill = first_stage;
  bool filled = false;
#pragma unroll 1
  for (auto unloaded = static_cast<int>(input.k); unloaded + AHEAD * DEPTH > 0; unloaded -= DEPTH) {
    const int ahead = min(unloaded, DEPTH);
    const bool wraps = to_fill == first_stage + (STAGES - 1) * Loop::STAGE_BYTES;
    const uint32_t next = wraps ? first_stage : to_fill + Loop::STAGE_BYTES;
    const uint32_t current = REFILLS_LATE ? next : to_fill;
    const auto load = [&] {
      if (ahead > 0) {
        refresh(a, b);
        const bool near_end = unloaded < DEPTH + 8;
        a.load(to_fill, ahead, near_end);
        b.load(to_fill + Loop::B_AT, ahead, near_end);
      }
      commit_copies();
    };
    if (REFILLS_LATE) filled |= wraps;
    if (filled) {
      wait_for_copies<AHEAD - 1>();
      a.settle(current);
      b.settle(current + Loop::B_AT);
      Loop::publish_stage();
      Threads::sync(); /* Every thread's loads have landed, and all are done with the last round. */
    }
    if constexpr (REFILLS_LATE) load();
    if (filled && (has_accum || Loop::NEEDS_ALL_WARPS)) {
      multiply_stage<Loop>(input, accum,
                           {current, warp, min(ahead + AHEAD * DEPTH, DEPTH), input.allow_tf32,
                            extent.rows, extent.cols});
    }
    if constexpr (!REFILLS_LATE) {
      if (filled) Threads::sync(); /* The next loads, or the epilogue, overwrite the stage. */
      load();
      filled |= wraps;
    }
    to_fill = next;
  }
  if constexpr (REFILLS_LATE) Threads::sync(); /* The epilogue overwrites the stages. */
}

/* Where a cluster shares the tile, adds up its blocks' accumulators. True in the block that has the
 * total. */
template <class Loop, class Threads, class Source, class Accum>
DEVICE bool gather_accum(const Source &source, Accum *accum, char *shared) {
  if (Threads::IS_WARP || source.split_k() == 1) return true;
  if (!reduce_in_cluster<Loop::ACCUMS, Threads::THREADS>(accum, Loop::ACCUMS, source.split_k(),
                                                         shared, Threads::thread()))
    return false;
  Threads::sync(); /* The epilogue overwrites what was added. */
  return true;
}

template <class Element, class Threads>
DEVICE void finish_tile(const TileOutput &output, const Accumulator<Element> *accum, bool has_quads,
                        int warp, char *shared) {
  using Loop = LoopFor<Element, Threads>;
  static_assert(STAGING_BYTES<Element> * (Threads::THREADS / 32) <= Threads::SHARED_BYTES);
  char *staging = shared + (Threads::IS_WARP ? 0 : warp * STAGING_BYTES<Element>);
  Loop::Finish::run(output, accum, {staging, lane_index(), has_quads}, Loop::top(warp),
                    Loop::left(warp));
}

template <class Element, covey_shape SHAPE, class Source, class Job>
DEVICE void run_generic_tile(const Source &source, const Job &job, const covey_extent &extent,
                             int warp, char *shared) {
  using Threads = Team<SHAPE, false>;
  using Loop = LoopFor<Element, Threads>;
  if constexpr (Threads::IS_WARP) shared += warp * Threads::SHARED_BYTES;
  const bool has_accum = has_accum_in<Loop>(extent.rows, extent.cols, warp);
  const GenericInput input = job.generic_input(SHAPE, sizeof(Element));
  Accumulator<Element> accum[Loop::ACCUMS] = {};
  const auto begin = [&] {
    if constexpr (Source::IN_DEVICE_MEMORY)
      park(parked<TileOutput>(warp), job.output(SHAPE, extent));
    source.begin();
  };
  const auto refresh = [&]([[maybe_unused]] auto &a, [[maybe_unused]] auto &b) {
    /* Inside a long kernel, f64 has no registers to keep these. */
    if constexpr (sizeof(Element) == 8 &&
                  cuda::std::is_same_v<Source, ResidentSource<false, false, true>> &&
                  !Threads::IS_WARP) {
      a.length = parked<TileOutput>(warp).extent.rows;
      b.length = parked<TileOutput>(warp).extent.cols;
    }
  };
  multiply_span<Element, Threads>(input, extent, warp, shared, accum, begin, refresh);

  if (!gather_accum<Loop, Threads>(source, accum, shared) || !has_accum) return;
  if constexpr (Source::IN_DEVICE_MEMORY) {
    finish_tile<Element, Threads>(parked<TileOutput>(warp), accum, Loop::has_quads(input), warp,
                                  shared);
  } else {
    finish_tile<Element, Threads>(job.output(SHAPE, extent), accum, Loop::has_quads(input), warp,
                                  shared);
  }
}

/* Unless HAS_WIDER, the job is not 64 by 128. */
template <class Element, bool HAS_WIDER = (sizeof(Element) < 8), class Source, class Job>
DEVICE void run_generic_job(const Source &source, const Job &job, int warp, char *shared) {
  const covey_shape shape = job.shape();
  if (shape == COVEY_GENERIC_32X32) {
    run_generic_tile<Element, COVEY_GENERIC_32X32>(source, job, job.extent(COVEY_GENERIC_32X32),
                                                   warp, shared);
  } else if (shape == COVEY_GENERIC_STRIDED) {
    run_generic_tile<Element, COVEY_GENERIC_STRIDED>(source, job, job.extent(COVEY_GENERIC_STRIDED),
                                                     warp, shared);
  } else {
    const covey_extent extent =
        job.extent(shape == COVEY_GENERIC_64X64 ? COVEY_GENERIC_64X64 : COVEY_GENERIC_64X128);
    if (extent.cols <= 64) { /* The last of a row of wider tiles too. */
      run_generic_tile<Element, COVEY_GENERIC_64X64>(source, job, extent, warp, shared);
    } else if constexpr (HAS_WIDER) {
      run_generic_tile<Element, COVEY_GENERIC_64X128>(source, job, extent, warp, shared);
    }
  }
}

/* ---- Long kernels, which park all that a warp knows of its tile ---- */

/* A tile's operands, from the span that is being multiplied on. */
struct Rest {
  GenericInput input;
  int rows, cols;
  bool has_upper;
};

template <class Threads>
DEVICE bool are_dots(const Rest &tile) {
  return Threads::IS_WARP && max(tile.rows, tile.cols) <= COVEY_DOTS_SIDE;
}

/* Room for the most accumulators that a thread has. */
using GenericUpper = SecondLevel<256>;

/* Goes through K a span at a time. Other blocks hide the gaps between spans. */
template <class Element, class Threads>
DEVICE void multiply_in_spans(int warp, char *shared, Accumulator<Element> *accum,
                              GenericUpper &upper) {
  constexpr int SIZE = sizeof(Element), ACCUMS = LoopFor<Element, Threads>::ACCUMS;
  constexpr int64_t SPAN = covey_generic_span(SIZE);
  const auto refresh = [&]([[maybe_unused]] auto &a, [[maybe_unused]] auto &b) {
    if constexpr (SIZE == 4 && Threads::COLS > 64) { /* It has no registers to keep these. */
      const Rest &tile = parked<Rest>(warp);
      a.pitch = static_cast<int32_t>(tile.input.a.pitch), a.length = tile.rows;
      b.pitch = static_cast<int32_t>(tile.input.b.pitch), b.length = tile.cols;
    }
  };
#pragma unroll
  for (int at = 0; at < ACCUMS; ++at) accum[at] = 0;
#pragma unroll 1
  for (;;) {
    Rest span = parked<Rest>(warp);
    span.input.k = min(span.input.k, SPAN);
    if (!Threads::IS_STRIDED) span.input.a.step = span.input.b.step = 1;
    multiply_span<Element, Threads>(
        span.input, {0, 0, span.rows, span.cols}, warp, shared, accum, [] {}, refresh);
    if (__builtin_expect(__all_sync(ALL_LANES, parked<Rest>(warp).input.k <= SPAN), true)) break;
    upper.take<ACCUMS, 32>(accum, ACCUMS, !parked<Rest>(warp).has_upper);
    Rest next = parked<Rest>(warp);
    next.input.a = covey_operand_from(next.input.a, SIZE, 0, 0, SPAN);
    next.input.b = covey_operand_from(next.input.b, SIZE, 0, 0, SPAN);
    next.input.k -= SPAN;
    next.has_upper = true;
    park(parked<Rest>(warp), next);
  }
  if (parked<Rest>(warp).has_upper) upper.give_back<ACCUMS, 32>(accum, ACCUMS);
}

template <class Element, covey_shape SHAPE, class Source>
DEVICE void run_long_tile(const Source &source, int warp, char *shared, GenericUpper &upper) {
  using Threads = Team<SHAPE, true>;
  using Loop = LoopFor<Element, Threads>;
  if constexpr (Threads::IS_WARP) shared += warp * Threads::SHARED_BYTES;
  const Rest &tile = parked<Rest>(warp);
  Accumulator<Element> accum[Loop::ACCUMS];
  if (are_dots<Threads>(tile)) {
    Accumulator<Element> pair[2] = {};
    Dots<Element>::multiply(tile.input, tile.rows, tile.cols, pair, upper);
#pragma unroll
    for (int at = 0; at < Loop::ACCUMS; ++at) accum[at] = pair[at % 2];
  } else {
    multiply_in_spans<Element, Threads>(warp, shared, accum, upper);
  }

  if (!gather_accum<Loop, Threads>(source, accum, shared) ||
      !has_accum_in<Loop>(tile.rows, tile.cols, warp))
    return;
  const bool has_quads = !are_dots<Threads>(tile) && Loop::has_quads(tile.input);
  finish_tile<Element, Threads>(parked<TileOutput>(warp), accum, has_quads, warp, shared);
}

/* With constant shapes, so that divisions become shifts. */
template <class Job>
DEVICE covey_extent generic_extent(const Job &job) {
  switch (job.shape()) {
  case COVEY_GENERIC_32X32: return job.extent(COVEY_GENERIC_32X32);
  case COVEY_GENERIC_64X64: return job.extent(COVEY_GENERIC_64X64);
  case COVEY_GENERIC_64X128: return job.extent(COVEY_GENERIC_64X128);
  default: return job.extent(COVEY_GENERIC_STRIDED);
  }
}

template <class Element, class Source, class Job>
DEVICE void run_long_job(const Source &source, const Job &job, int warp, char *shared) {
  const covey_shape shape = job.shape();
  const covey_extent extent = generic_extent(job);
  /* That shape reads any record. */
  park(parked<TileOutput>(warp), job.output(COVEY_GENERIC_STRIDED, extent));
  GenericInput input = job.generic_input(COVEY_GENERIC_STRIDED, sizeof(Element));
  input.a = covey_operand_from(input.a, sizeof(Element), 0, extent.row, 0);
  input.b = covey_operand_from(input.b, sizeof(Element), 0, extent.col, 0);
  park(parked<Rest>(warp), {input, extent.rows, extent.cols, false});
  source.begin();

  GenericUpper upper;
  if (shape == COVEY_GENERIC_32X32) {
    run_long_tile<Element, COVEY_GENERIC_32X32>(source, warp, shared, upper);
  } else if (shape == COVEY_GENERIC_STRIDED) {
    run_long_tile<Element, COVEY_GENERIC_STRIDED>(source, warp, shared, upper);
  } else if (extent.cols <= 64) { /* The last of a row of wider tiles too. */
    run_long_tile<Element, COVEY_GENERIC_64X64>(source, warp, shared, upper);
  } else if constexpr (sizeof(Element) < 8) {
    run_long_tile<Element, COVEY_GENERIC_64X128>(source, warp, shared, upper);
  }
}
