/* The general kernel: Ampere and later, any dtype, strides and alignment.
 *
 * In a turn a block takes one tile, or four small ones of a warp each. Tiles come longest first,
 * and several blocks share a multiprocessor, which hides one tile's start behind another's work. */
#pragma once

#include "kernels/add_on_arrival.cuh"
#include "kernels/general_long_tile.cuh"
#include "kernels/list.h"
#include "kernels/ragged_source.cuh"
#include "kernels/table_source.cuh"

template <class Element, class Source>
DEVICE void run_job(const Source &source, int warp, char *shared) {
  if constexpr (Source::IS_LONG) {
    run_long_job<Element>(source, source.job(warp), warp, shared);
  } else {
    run_general_job<Element>(source, source.job(warp), warp, shared);
  }
}

/* In f32 a second loop of turns would spill, so each job picks the short or the long way. Tiles of
 * 64 by 128 always take the long way: a short copy would spill too, and gain little. */
template <class Element>
DEVICE void run_job(const ResidentSource<false, true> &source, int warp, char *shared) {
  if constexpr (sizeof(Element) == 4) {
    const TableJob<false> job = source.short_job(warp);
    if (__builtin_expect(source.is_in_short_segment() && job.shape() != COVEY_GENERAL_64X128,
                         true)) {
      run_general_job<Element, false>(source, job, warp, shared);
      return;
    }
  }
  run_long_job<Element>(source, source.job(warp), warp, shared);
  if (source.resident.prepared)
    add_on_arrival<Real<Element>>(source.prepared_job(parked<covey_cursor>(warp), warp));
}

template <class Element, class Source>
DEVICE void run_turns(Source source) {
  extern __shared__ __align__(1024) char general_shared[];
  const int warp = warp_index();
  if constexpr (Source::IS_RAGGED) {
    if (!source.block_checks_offsets()) return;
  }
  while (source.next_turn()) {
    if constexpr (Source::IN_DEVICE_MEMORY)
      park(parked<typename Source::Cursor>(warp), source.cursor);
    if (source.has_job(warp)) run_job<Element>(source, warp, general_shared);
    if constexpr (Source::IN_DEVICE_MEMORY) {
      /* The next turn reuses shared memory, and the end reports that the table has been read. */
      __syncthreads();
      source.cursor = parked<typename Source::Cursor>(warp);
    }
  }
  source.end(threadIdx.x == 0);
}

template <class Element, class Source>
DEVICE void run_general(Source source) {
  source.open();
  run_turns<Element>(source);
}

/* A device table's K is unknown when its kernel is chosen, so this kernel also contains the short
 * kernel's loop. */
template <class Element>
DEVICE void run_general(ResidentSource<false, true> source) {
  source.open();
  if constexpr (sizeof(Element) != 4) {
    if (__builtin_expect(source.is_short(), true)) {
      run_turns<Element>(ResidentSource<false, false, true>(source.resident));
      return;
    }
  }
  run_turns<Element>(source);
}

#define COVEY_DEFINE_GENERAL_KERNEL(family, element, kind)                                         \
  extern "C" __global__ void __launch_bounds__(COVEY_GENERAL_THREADS, GENERAL_BLOCKS)              \
      covey_##family##_##element##_##kind(const __grid_constant__ Parameter_##kind parameter) {    \
    run_general<element>(source_of<false, COVEY_IS_LONG(kind), element>(parameter));               \
  }
