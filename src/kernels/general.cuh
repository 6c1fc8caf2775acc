/* The general kernel: Ampere and later, any dtype, strides and alignment.
 *
 * In a turn a block takes one tile, or four small ones of a warp each. Tiles come longest first,
 * and several blocks share a multiprocessor, which hides one tile's start behind another's work. */
#pragma once

#include "kernels/k_parts.cuh"
#include "kernels/list.h"
#include "kernels/loop_f32_f64.cuh"
#include "kernels/loop_mma.cuh"
#include "kernels/ragged_source.cuh"
#include "kernels/table_source.cuh"
#include "kernels/team.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "kernels/loop_wgmma.cuh"
template <class Element, class Threads>
using NarrowLoop = cuda::std::conditional_t<Threads::IS_WARP, MmaLoop<Element, Threads>,
                                            WgmmaLoop<Element, Threads>>;
constexpr int GENERAL_BLOCKS = COVEY_GENERAL_BLOCKS_PER_SM;
#else
template <class Element, class Threads>
using NarrowLoop = MmaLoop<Element, Threads>;
constexpr int GENERAL_BLOCKS = 2; /* What an A100's shared memory allows. */
#endif

template <class Element, class Threads>
using LoopFor = cuda::std::conditional_t<sizeof(Element) == 2, NarrowLoop<Element, Threads>,
                                         FloatLoop<Element, Threads>>;

/* Parameters can be read again for nothing. What a warp got from device memory waits here, since
 * the main loop has no registers to spare. */
template <class T>
DEVICE T &parked(int warp) {
  __shared__ T places[COVEY_GENERAL_WARPS];
  return places[warp];
}

template <class T>
DEVICE void park(T &place, const T &value) {
  __syncwarp(); /* Every lane has read the previous value, and below, will see this one. */
  if (lane_index() == 0) place = value;
  __syncwarp();
}

template <class Loop, class Sum>
DEVICE void multiply_stage(const GeneralInput &input, Sum *sums, uint32_t stage, int warp,
                           int depth) {
  if (input.a.k_major && input.b.k_major) {
    Loop::template multiply<true, true>(sums, stage, warp, depth, input.allow_tf32);
  } else if (input.a.k_major) {
    Loop::template multiply<true, false>(sums, stage, warp, depth, input.allow_tf32);
  } else if (input.b.k_major) {
    Loop::template multiply<false, true>(sums, stage, warp, depth, input.allow_tf32);
  } else {
    Loop::template multiply<false, false>(sums, stage, warp, depth, input.allow_tf32);
  }
}

template <class Element, covey_shape SHAPE, class Source, class Job>
DEVICE void run_general_tile(const Source &source, const Job &job, const covey_extent &extent,
                             int warp, char *shared) {
  using Threads = Team<SHAPE>;
  using Loop = LoopFor<Element, Threads>;
  using Count = cuda::std::conditional_t<Threads::IS_STRIDED, int64_t, int>;
  constexpr int DEPTH = Loop::DEPTH, STAGES = Threads::SHARED_BYTES / Loop::STAGE_BYTES;
  static_assert(STAGES >= 2 &&
                STAGING_BYTES<Element> * (Threads::THREADS / 32) <= Threads::SHARED_BYTES);

  if constexpr (Threads::IS_WARP) shared += warp * Threads::SHARED_BYTES;
  const bool has_sums = Loop::top(warp) < extent.rows && Loop::left(warp) < extent.cols;
  const GeneralInput input = job.general_input(SHAPE);
  const uint32_t thread = Threads::thread();
  typename Loop::LoaderA a(thread, input.a, extent.row, extent.rows);
  typename Loop::LoaderB b(thread, input.b, extent.col, extent.cols);
  Real<Element> sums[Loop::SUMS] = {};
  if constexpr (Source::IN_DEVICE_MEMORY) park(parked<TileOutput>(warp), job.output(SHAPE, extent));
  source.begin();

  /* Loads run AHEAD steps ahead, so the first rounds only load. A round commits a group even if it
   * loads nothing, so that the wait always counts back to the right one. A loop that is bound by
   * arithmetic refills the stage of the round before, which costs depth and saves a barrier. */
  constexpr bool REFILLS_LATE = sizeof(Element) == 4 && STAGES > 2;
  constexpr int AHEAD = STAGES - REFILLS_LATE;
  const uint32_t first_stage = shared_address(shared);
  uint32_t to_fill = first_stage;
  bool filled = false;
#pragma unroll 1
  for (auto unloaded = static_cast<Count>(input.k); unloaded + AHEAD * DEPTH > 0;
       unloaded -= DEPTH) {
    const int ahead = static_cast<int>(min(unloaded, Count{DEPTH}));
    const bool wraps = to_fill == first_stage + (STAGES - 1) * Loop::STAGE_BYTES;
    const uint32_t next = wraps ? first_stage : to_fill + Loop::STAGE_BYTES;
    const uint32_t current = REFILLS_LATE ? next : to_fill;
    const auto load = [&] {
      if (ahead > 0) {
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
    if (filled && (has_sums || Loop::NEEDS_ALL_WARPS)) {
      multiply_stage<Loop>(input, sums, current, warp, min(ahead + AHEAD * DEPTH, DEPTH));
    }
    if constexpr (!REFILLS_LATE) {
      if (filled) Threads::sync(); /* The next loads, or the epilogue, overwrite the stage. */
      load();
      filled |= wraps;
    }
    to_fill = next;
  }
  if constexpr (REFILLS_LATE) Threads::sync(); /* The epilogue overwrites the stages. */

  if (!Threads::IS_WARP && source.k_parts() > 1) {
    if (!add_k_parts<Loop::SUMS, Threads::THREADS>(sums, Loop::SUMS, source.k_parts(), shared,
                                                   Threads::thread()))
      return;
    Threads::sync(); /* The epilogue overwrites what was added. */
  }
  if (!has_sums) return;
  char *staging = shared + (Threads::IS_WARP ? 0 : warp * STAGING_BYTES<Element>);
  const auto finish = [&](const TileOutput &output) {
    Loop::Finish::run(output, sums, {staging, lane_index(), Loop::has_quads(input)},
                      Loop::top(warp), Loop::left(warp));
  };
  if constexpr (Source::IN_DEVICE_MEMORY) {
    finish(parked<TileOutput>(warp));
  } else {
    finish(job.output(SHAPE, extent));
  }
}

template <class Element, class Source, class Job>
DEVICE void run_general_job(const Source &source, const Job &job, int warp, char *shared) {
  const covey_shape shape = job.shape();
  if (shape == COVEY_GENERAL_32X32) {
    run_general_tile<Element, COVEY_GENERAL_32X32>(source, job, job.extent(COVEY_GENERAL_32X32),
                                                   warp, shared);
  } else if (shape == COVEY_GENERAL_STRIDED) {
    run_general_tile<Element, COVEY_GENERAL_STRIDED>(source, job, job.extent(COVEY_GENERAL_STRIDED),
                                                     warp, shared);
  } else {
    const covey_extent extent =
        job.extent(shape == COVEY_GENERAL_64X64 ? COVEY_GENERAL_64X64 : COVEY_GENERAL_64X128);
    if (extent.cols <= 64) { /* The last of a row of wider tiles too. */
      run_general_tile<Element, COVEY_GENERAL_64X64>(source, job, extent, warp, shared);
    } else if constexpr (sizeof(Element) < 8) {
      run_general_tile<Element, COVEY_GENERAL_64X128>(source, job, extent, warp, shared);
    }
  }
}

template <class Element, class Source>
DEVICE void run_general(Source source) {
  extern __shared__ __align__(1024) char general_shared[];
  const int warp = warp_index();
  source.open();
  if constexpr (Source::IS_RAGGED) {
    if (!source.block_checks_offsets()) return;
  }
  while (source.next_turn()) {
    if constexpr (Source::IN_DEVICE_MEMORY)
      park(parked<typename Source::Cursor>(warp), source.cursor);
    if (source.has_job(warp))
      run_general_job<Element>(source, source.job(warp), warp, general_shared);
    if constexpr (Source::IN_DEVICE_MEMORY) {
      /* The next turn reuses shared memory, and the end reports that the table has been read. */
      __syncthreads();
      source.cursor = parked<typename Source::Cursor>(warp);
    }
  }
  source.end(threadIdx.x == 0);
}

#define COVEY_DEFINE_GENERAL_KERNEL(family, element, kind)                                         \
  extern "C" __global__ void __launch_bounds__(COVEY_GENERAL_THREADS, GENERAL_BLOCKS)              \
      covey_##family##_##element##_##kind(const __grid_constant__ Parameter_##kind parameter) {    \
    run_general<element>(source_of<false, element>(parameter));                                    \
  }
