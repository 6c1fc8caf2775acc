/* CUTLASS's Hopper grouped kernel (TMA, wgmma, warp-specialised), the kind in its example 57. */
#ifndef COVEY_BENCH_HOPPER_CUH
#define COVEY_BENCH_HOPPER_CUH

#include <type_traits>

#include <cute/tensor.hpp>
#include <cutlass/cutlass.h>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/device/gemm_universal_adapter.h>
#include <cutlass/gemm/group_array_problem_shape.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

#include "peer.h"

struct PingPong {
  static constexpr const char *name = "ping-pong";
  using MainLoop = cutlass::gemm::KernelPtrArrayTmaWarpSpecializedPingpong;
  using Epilogue = cutlass::epilogue::PtrArrayTmaWarpSpecializedPingpong;
};

struct Cooperative {
  static constexpr const char *name = "cooperative";
  using MainLoop = cutlass::gemm::KernelPtrArrayTmaWarpSpecializedCooperative;
  using Epilogue = cutlass::epilogue::PtrArrayTmaWarpSpecializedCooperative;
};

template <class Element, class Schedule, int tile_m, int tile_n, int cluster_m>
struct Hopper {
  static constexpr int alignment = 16 / sizeof(Element);
  using Tile = cute::Shape<cute::Int<tile_m>, cute::Int<tile_n>, cute::_64>;
  using Cluster = cute::Shape<cute::Int<cluster_m>, cute::_1, cute::_1>;
  using Rows = cutlass::layout::RowMajor *; /* a pointer, since each problem has its own pitch */
  using Shape = cute::Shape<int, int, int>;

  /* C is void, which leaves its shared memory to the main loop. */
  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Tile, Cluster,
      cutlass::epilogue::collective::EpilogueTileAuto, float, float, void, Rows, alignment, Element,
      Rows, alignment, typename Schedule::Epilogue,
      cutlass::epilogue::fusion::LinearCombination<Element, float>>::CollectiveOp;
  using Stages = cutlass::gemm::collective::StageCountAutoCarveout<static_cast<int>(
      sizeof(typename Epilogue::SharedStorage))>;
  using MainLoop = typename cutlass::gemm::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Element, Rows, alignment, Element, Rows,
      alignment, float, Tile, Cluster, Stages, typename Schedule::MainLoop>::CollectiveOp;
  using Kernel = cutlass::gemm::kernel::GemmUniversal<cutlass::gemm::GroupProblemShape<Shape>,
                                                      MainLoop, Epilogue>;
  using Gemm = cutlass::gemm::device::GemmUniversalAdapter<Kernel>;

  /* A stride's other members are compile-time constants, so an array of pitches will do. */
  template <class Stride>
  static Stride *as_strides(int64_t *pitches) {
    static_assert(sizeof(Stride) == sizeof(int64_t));
    return reinterpret_cast<Stride *>(pitches);
  }

  static Outcome launch(const Table &table, cudaStream_t stream) {
    static_assert(sizeof(Shape) == sizeof(Size));
    static const int multiprocessors =
        cutlass::KernelHardwareInfo::query_device_multiprocessor_count();

    typename Gemm::Arguments arguments{};
    arguments.mode = cutlass::gemm::GemmUniversalMode::kGrouped;
    arguments.problem_shape = {table.count, reinterpret_cast<Shape *>(table.sizes),
                               reinterpret_cast<Shape *>(table.host_sizes)};
    arguments.mainloop.ptr_A = const_cast<const Element **>(reinterpret_cast<Element **>(table.a));
    arguments.mainloop.ptr_B = const_cast<const Element **>(reinterpret_cast<Element **>(table.b));
    arguments.mainloop.dA = as_strides<typename Kernel::InternalStrideA>(table.a_pitch);
    arguments.mainloop.dB = as_strides<typename Kernel::InternalStrideB>(table.b_and_d_pitch);
    arguments.epilogue.ptr_D = reinterpret_cast<Element **>(table.d);
    arguments.epilogue.dD = as_strides<typename Kernel::InternalStrideD>(table.b_and_d_pitch);
    arguments.epilogue.thread.alpha = 1;
    arguments.epilogue.thread.beta = 0;
    arguments.hw_info.sm_count = multiprocessors;

    /* It holds tensor maps for each multiprocessor, not each problem: one serves all calls. */
    static void *workspace = nullptr;
    if (!workspace) {
      const cudaError_t error = cudaMalloc(&workspace, Gemm::get_workspace_size(arguments));
      if (error != cudaSuccess) return {cudaGetErrorString(error), false};
    }

    const cutlass::Status status = Gemm().run(arguments, workspace, stream);
    return {status == cutlass::Status::kSuccess ? nullptr : cutlassGetStatusString(status), false};
  }

  static Peer peer(const char *dtype) {
    const std::string name = std::to_string(tile_m) + "x" + std::to_string(tile_n) + "x64, " +
                             Schedule::name + ", cluster of " + std::to_string(cluster_m);
    return {"hopper", dtype, alignment, name, launch};
  }
};

#endif
