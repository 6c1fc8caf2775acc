/* The generic kernel: Ampere and later, any dtype, strides and alignment.
 *
 * In a turn a block takes one tile, or four small ones of a warp each. Tiles come longest first,
 * and several blocks share a multiprocessor, which hides one tile's start behind another's work. */

#include "kernels/common/image.cuh"
#include "kernels/gemm/generic_tile.cuh"
#include "kernels/gemm/ragged_source.cuh"
#include "kernels/gemm/split_k_tree.cuh"
#include "kernels/gemm/table_source.cuh"

template <class Element, class Source>
DEVICE void run_job(const Source &source, int warp, char *shared) {
  if constexpr (Source::IS_LONG) {
    run_long_job<Element>(source, source.job(warp), warp, shared);
  } else {
    run_generic_job<Element>(source, source.job(warp), warp, shared);
  }
}

/* In f32 a second loop of turns would spill, so each job picks the short or the long way. Tiles of
 * 64 by 128 always take the long way: a short copy would spill too, and gain little. */
template <class Element>
DEVICE void run_job(const ResidentSource<false, true> &source, int warp, char *shared) {
  if constexpr (sizeof(Element) == 4) {
    const TableJob<false> job = source.short_job(warp);
    if (__builtin_expect(source.is_in_short_segment() && job.shape() != COVEY_GENERIC_64X128,
                         true)) {
      run_generic_job<Element, false>(source, job, warp, shared);
      return;
    }
  }
  run_long_job<Element>(source, source.job(warp), warp, shared);
  if (source.resident.prepared)
    add_on_arrival<Accumulator<Element>>(source.prepared_job(parked<covey_cursor>(warp), warp));
}

template <class Element, class Source>
DEVICE void run_turns(Source source) {
  extern __shared__ __align__(1024) char generic_shared[];
  const int warp = warp_index();
  if constexpr (Source::IS_RAGGED) {
    if (!source.block_checks_offsets()) return;
  }
  while (source.next_turn()) {
    if constexpr (Source::IN_DEVICE_MEMORY)
      park(parked<typename Source::Cursor>(warp), source.cursor);
    if (source.has_job(warp)) run_job<Element>(source, warp, generic_shared);
    if constexpr (Source::IN_DEVICE_MEMORY) {
      /* The next turn reuses shared memory, and the end reports that the table has been read. */
      __syncthreads();
      source.cursor = parked<typename Source::Cursor>(warp);
    }
  }
  source.end(threadIdx.x == 0);
}

template <class Element, class Source>
DEVICE void run_generic(Source source) {
  source.open();
  run_turns<Element>(source);
}

/* A device table's K is unknown when its kernel is chosen, so this kernel also contains the short
 * kernel's loop. */
template <class Element>
DEVICE void run_generic(ResidentSource<false, true> source) {
  source.open();
  if constexpr (sizeof(Element) != 4) {
    if (__builtin_expect(source.is_short(), true)) {
      run_turns<Element>(ResidentSource<false, false, true>(source.resident));
      return;
    }
  }
  run_turns<Element>(source);
}

#define DEFINE_KERNEL(family, variant, threads, shared, bytes, is_long)                            \
  static_assert(sizeof(Parameter_##variant) == (bytes), "the registry has its size");              \
  extern "C" __global__ void __launch_bounds__(threads, GENERIC_BLOCKS)                            \
      COVEY_SYMBOL(family, variant)(const __grid_constant__ Parameter_##variant parameter) {       \
    run_generic<COVEY_ELEMENT>(source_of<false, is_long, COVEY_ELEMENT>(parameter));               \
  }

COVEY_KERNELS(DEFINE_KERNEL)
