/* CUTLASS's Ampere grouped kernel, scheduled on the device as in its example 24. */
#ifndef COVEY_BENCH_AMPERE_CUH
#define COVEY_BENCH_AMPERE_CUH

#include <algorithm>
#include <type_traits>

#include <cutlass/cutlass.h>
#include <cutlass/gemm/device/gemm_grouped.h>
#include <cutlass/gemm/kernel/default_gemm_grouped.h>

#include "peer.h"

using cutlass::gemm::GemmShape;

template <class Element, int alignment, class Tile, class WarpTile, int stages>
struct Ampere {
  static constexpr bool is_f32 = std::is_same_v<Element, float>;
  static constexpr bool is_f64 = std::is_same_v<Element, double>;
  using Sum = std::conditional_t<is_f64, double, float>;
  /* Tensor cores would round f32 inputs to TF32. */
  using Unit =
      std::conditional_t<is_f32, cutlass::arch::OpClassSimt, cutlass::arch::OpClassTensorOp>;
  using TensorInstruction = std::conditional_t<is_f64, GemmShape<8, 8, 4>, GemmShape<16, 8, 16>>;
  using Instruction = std::conditional_t<is_f32, GemmShape<1, 1, 1>, TensorInstruction>;
  using Rows = cutlass::layout::RowMajor;
  static constexpr auto plain = cutlass::ComplexTransform::kNone;

  using Kernel = typename cutlass::gemm::kernel::DefaultGemmGrouped<
      Element, Rows, plain, alignment, Element, Rows, plain, alignment, Element, Rows, Sum, Unit,
      cutlass::arch::Sm80, Tile, WarpTile, Instruction,
      cutlass::epilogue::thread::LinearCombination<Element, alignment, Sum, Sum>,
      cutlass::gemm::threadblock::GemmBatchedIdentityThreadblockSwizzle, stages>::GemmKernel;
  using Gemm = cutlass::gemm::device::GemmGrouped<Kernel>;

  static Outcome launch(const Table &table, cudaStream_t stream) {
    using cutlass::gemm::GemmCoord;
    static_assert(sizeof(GemmCoord) == sizeof(Size));
    static const int resident_blocks = Gemm::sufficient();

    auto **a = reinterpret_cast<Element **>(table.a);
    auto **b = reinterpret_cast<Element **>(table.b);
    auto **d = reinterpret_cast<Element **>(table.d);
    typename Gemm::Arguments arguments(
        reinterpret_cast<GemmCoord *>(table.sizes), table.count, resident_blocks, {Sum(1), Sum(0)},
        a, b, d, d, table.a_pitch, table.b_and_d_pitch, table.b_and_d_pitch, table.b_and_d_pitch,
        reinterpret_cast<GemmCoord *>(table.host_sizes));
    arguments.threadblock_count = std::min(resident_blocks, Gemm::group_tile_count(arguments));

    const cutlass::Status status = Gemm()(arguments, nullptr, stream);
    return {status == cutlass::Status::kSuccess ? nullptr : cutlassGetStatusString(status), false};
  }

  static Peer peer(const char *dtype) {
    const std::string tile =
        std::to_string(Tile::kM) + "x" + std::to_string(Tile::kN) + "x" + std::to_string(Tile::kK);
    return {"ampere", dtype, alignment, tile + ", alignment " + std::to_string(alignment), launch};
  }
};

#endif
