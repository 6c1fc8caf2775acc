/* The staged kernel: large products on Hopper that the tensor cores cannot take straight from TMA.
 * Those are f32, f64, and any whose addresses or pitches TMA refuses. One block fills a
 * multiprocessor, and takes a tile at a time. */
#include "kernels/common/image.cuh"
#include "kernels/gemm/ragged_source.cuh"
#include "kernels/gemm/staged_f32.cuh"
#include "kernels/gemm/staged_f64.cuh"
#include "kernels/gemm/staged_halves.cuh"
#include "kernels/gemm/table_source.cuh"

namespace {

/* The generic kernel's sources mix the order of the first turns. These blocks are alone on their
 * multiprocessors, and keep the table's order: longest first, and neighbours together. */
DEVICE bool next_turn(ParameterSource<false, true> &source) {
  const bool has_turn = source.next_turn();
  source.turn = blockIdx.x;
  return has_turn;
}

DEVICE bool next_turn(ResidentSource<false, true> &source) {
  if (!covey_next_turn(&source.resident, &source.cursor, blockIdx.x, gridDim.x)) return false;
  source.turn = source.cursor.turn;
  source.table = source.table_of(source.cursor.segment);
  return true;
}

template <int ELEMENT_BYTES>
DEVICE bool next_turn(RaggedSource<false, true, ELEMENT_BYTES> &source) {
  return source.next_turn();
}

template <class Element, class Source>
DEVICE void run_tile(const Source &source, TileOutput &out, char *shared) {
  const auto job = source.job();
  const covey_extent extent = job.extent(job.shape());
  StagedTile tile = {job.generic_input(COVEY_STAGED_128X128, sizeof(Element)), extent.rows,
                     extent.cols, opaque(shared_address(shared))};
  tile.input.a = covey_operand_from(tile.input.a, sizeof(Element), 0, extent.row, 0);
  tile.input.b = covey_operand_from(tile.input.b, sizeof(Element), 0, extent.col, 0);
  /* The steps' barriers come between this and its readers. */
  if (threadIdx.x == 0) out = job.output(COVEY_STAGED_128X128, extent);
  source.begin();

  SecondLevel<sizeof(Element) == 4 ? 256 : 512> upper;
  if constexpr (is_half<Element>) {
    const int span = covey_sm90_span(job.output(COVEY_STAGED_128X128, extent).out_dtype, 0);
    extent.cols > 128 ? run_half_tile<Element, 256>(tile, out, span, shared, upper)
                      : run_half_tile<Element, 128>(tile, out, span, shared, upper);
  } else if constexpr (sizeof(Element) == 4) {
    extent.cols > 64 ? run_f32_tile<128>(tile, out, upper) : run_f32_tile<64>(tile, out, upper);
  } else {
    extent.cols > 64 ? run_f64_tile<128>(tile, out, upper) : run_f64_tile<64>(tile, out, upper);
  }
}

template <class Element, class Source>
DEVICE void run_staged(Source source) {
  extern __shared__ __align__(1024) char staged_shared[];
  /* What waits here through a tile's steps leaves its registers to them. */
  __shared__ TileOutput out;
  [[maybe_unused]] __shared__ typename Source::Cursor cursor;
  source.open();
  if constexpr (Source::IS_RAGGED) {
    if (source.launch.product.cut != COVEY_CUT_NONE &&
        !block_passes_check<COVEY_STAGED_THREADS>(RaggedCheck<true>{source.launch}))
      return;
  }
  while (next_turn(source)) {
    if constexpr (Source::IN_DEVICE_MEMORY) {
      if (threadIdx.x == 0) cursor = source.cursor;
    }
    run_tile<Element>(source, out, staged_shared);
    if constexpr (Source::IN_DEVICE_MEMORY) source.cursor = cursor;
    /* The next turn reuses shared memory, and the end reports that the table has been read. */
    __syncthreads();
  }
  source.end(threadIdx.x == 0);
}

} // namespace

#define DEFINE_KERNEL(family, variant, threads, shared, bytes, ...)                                \
  static_assert(sizeof(Parameter_##variant) == (bytes), "the registry has its size");              \
  extern "C" __global__ void __launch_bounds__(threads, 1)                                         \
      COVEY_SYMBOL(family, variant)(const __grid_constant__ Parameter_##variant parameter) {       \
    run_staged<COVEY_ELEMENT>(source_of<false, true, COVEY_ELEMENT>(parameter));                   \
  }

COVEY_KERNELS(DEFINE_KERNEL)
