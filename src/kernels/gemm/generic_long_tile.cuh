/* One tile of the general kernel's long kinds. All that a warp knows of it is parked. */
#pragma once

#include "kernels/common/second_level.cuh"
#include "kernels/gemm/dots.cuh"
#include "kernels/gemm/generic_tile.cuh"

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

/* Room for the most sums that a thread has. */
using GenericUpper = SecondLevel<256>;

/* Goes through K a span at a time. Other blocks hide the gaps between spans. */
template <class Element, class Threads>
DEVICE void multiply_in_spans(int warp, char *shared, Real<Element> *sums, GenericUpper &upper) {
  constexpr int SIZE = sizeof(Element), SUMS = LoopFor<Element, Threads>::SUMS;
  constexpr int64_t SPAN = covey_generic_span(SIZE);
  const auto refresh = [&](auto &a, auto &b) {
    if constexpr (SIZE == 4 && Threads::COLS > 64) { /* It has no registers to keep these. */
      const Rest &tile = parked<Rest>(warp);
      a.pitch = static_cast<int32_t>(tile.input.a.pitch), a.length = tile.rows;
      b.pitch = static_cast<int32_t>(tile.input.b.pitch), b.length = tile.cols;
    }
  };
#pragma unroll
  for (int at = 0; at < SUMS; ++at) sums[at] = 0;
#pragma unroll 1
  for (;;) {
    Rest span = parked<Rest>(warp);
    span.input.k = min(span.input.k, SPAN);
    if (!Threads::IS_STRIDED) span.input.a.step = span.input.b.step = 1;
    multiply_span<Element, Threads>(
        span.input, {0, 0, span.rows, span.cols}, warp, shared, sums, [] {}, refresh);
    if (__builtin_expect(__all_sync(ALL_LANES, parked<Rest>(warp).input.k <= SPAN), true)) break;
    upper.take<SUMS, 32>(sums, SUMS, !parked<Rest>(warp).has_upper);
    Rest next = parked<Rest>(warp);
    next.input.a = covey_operand_from(next.input.a, SIZE, 0, 0, SPAN);
    next.input.b = covey_operand_from(next.input.b, SIZE, 0, 0, SPAN);
    next.input.k -= SPAN;
    next.has_upper = true;
    park(parked<Rest>(warp), next);
  }
  if (parked<Rest>(warp).has_upper) upper.give_back<SUMS, 32>(sums, SUMS);
}

template <class Element, covey_shape SHAPE, class Source>
DEVICE void run_long_tile(const Source &source, int warp, char *shared, GenericUpper &upper) {
  using Threads = Team<SHAPE, true>;
  using Loop = LoopFor<Element, Threads>;
  if constexpr (Threads::IS_WARP) shared += warp * Threads::SHARED_BYTES;
  const Rest &tile = parked<Rest>(warp);
  Real<Element> sums[Loop::SUMS];
  if (are_dots<Threads>(tile)) {
    Real<Element> pair[2] = {};
    Dots<Element>::multiply(tile.input, tile.rows, tile.cols, pair, upper);
#pragma unroll
    for (int at = 0; at < Loop::SUMS; ++at) sums[at] = pair[at % 2];
  } else {
    multiply_in_spans<Element, Threads>(warp, shared, sums, upper);
  }

  if (!gather_sums<Loop, Threads>(source, sums, shared) ||
      !has_sums_in<Loop>(tile.rows, tile.cols, warp))
    return;
  const bool has_quads = !are_dots<Threads>(tile) && Loop::has_quads(tile.input);
  finish_tile<Element, Threads>(parked<TileOutput>(warp), sums, has_quads, warp, shared);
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
