/* What the products share that gather their tokens as they load them. Each is the sm90 kernel with
 * a source of its own. */
#pragma once

#include "kernels/common/offsets.cuh"
#include "kernels/gemm/sm90.cuh"
#include "kernels/moe/common.cuh"
#include "moe/schedule.h"

template <bool IS_LONG>
struct GatheringSource : RaggedSource<true, IS_LONG, 2> {
  const covey_gathering_launch &own;

  DEVICE explicit GatheringSource(const covey_gathering_launch &parameter)
      : RaggedSource<true, IS_LONG, 2>(parameter.ragged), own(parameter) {}

  DEVICE const covey_step &step() const { return own.gathering.step; }
  DEVICE uint32_t split_k() const { return 1; }
  DEVICE bool trims_k() const { return false; }

  DEVICE void prefetch() const {
    prefetch_offsets(own.ragged.product.offsets, 16 * lane_index());
    if (lane_index() == 0) prefetch_tensor_map(own.ragged.b_map);
  }

  /* Where the token of a choice starts, in runs. */
  DEVICE uint32_t offset_of(uint32_t choice) const {
    return choice / static_cast<uint32_t>(step().route.choices.top_k) * own.token_pitch;
  }
};

/* Copies the run that lies `offset` runs after `from`, or else zeros. */
DEVICE void gather_run(bool is_valid, uint32_t to, const char *from, uint32_t offset) {
  uint64_t address; /* In C++, the offsets would be kept in 64 bits. */
  asm volatile("mad.wide.u32 %0, %1, 16, %2;" : "=l"(address) : "r"(offset), "l"(from));
  /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
  copy_async_if<COVEY_RUN_BYTES>(is_valid, to, reinterpret_cast<void *>(address));
}

/* After its last tile a gathering thread arrives once more, so that the consumers see the end. */
DEVICE void end_gathering(Shared &shared, StageRing ring) {
  commit_copies();
  wait_for_copies<0>(); /* This thread must outlive its copies. */
  wait_until_empty(shared, ring);
  ptx::mbarrier_arrive(&shared.full[ring.stage()]);
}

/* NOLINTBEGIN(bugprone-macro-parentheses): `Source` names a template */
#define DEFINE_GATHERING_KERNEL(name, Source)                                                      \
  extern "C" __global__ void __launch_bounds__(COVEY_SM90_THREADS, 1)                              \
      __cluster_dims__(COVEY_SM90_CLUSTER)                                                         \
          name(const __grid_constant__ covey_gathering_launch launch) {                            \
    run_sm90<COVEY_ELEMENT>(Source<COVEY_ELEMENT>(launch));                                        \
  }
/* NOLINTEND(bugprone-macro-parentheses) */
