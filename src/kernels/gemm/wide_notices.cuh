/* How the scheduler warp of Hopper's kernels for quantised operands tells the others of tiles. */
#pragma once

#include "kernels/common/barrier.cuh"
#include "kernels/common/launch_order.cuh"
#include "kernels/common/sm90_ptx.cuh"
#include "kernels/gemm/quantized_launch.cuh"

constexpr int BAND = COVEY_BAND_COLS, STEP = COVEY_WIDE_STEP;
constexpr int WARPGROUPS = COVEY_WIDE_WARPGROUPS, NOTICES = 4;

/* A tile. It has no rows after the last, and no K if it is of the rows that no group covers. What
 * the scheduler works out here, the others need not. */
struct Notice {
  int32_t product, group, first_row, rows, col, k;
  /* In which each band, or each part of its K, has work, or -1 if it has no columns. */
  int32_t own_stages[WARPGROUPS], stages;
  bool is_read_once;  /* No other tile has its weights. */
  bool is_rehearsal;  /* See `consume`. */
  const char *scales; /* Its group's. */
  char *d;            /* Its first row, if the product has_whole_runs. */
};

/* A block's shared memory starts with it. */
struct NoticeBoard {
  Notice notices[NOTICES];
  uint64_t posted[NOTICES], taken[NOTICES];

  /* By the whole block. `readers` counts warps. */
  DEVICE void init(int readers) {
    if (threadIdx.x >= NOTICES) return;
    ptx::mbarrier_init(&posted[threadIdx.x], 32);
    ptx::mbarrier_init(&taken[threadIdx.x], WARP_ARRIVALS * readers);
  }
};

DEVICE NoticeBoard &notice_board() {
  extern __shared__ __align__(1024) char wide_shared[];
  return *reinterpret_cast<NoticeBoard *>(wide_shared);
}

/* The stages in which a part of K has work. */
DEVICE int32_t stages_of(const covey_wide_shape &shape, uint32_t k, uint32_t part) {
  return static_cast<int32_t>(((k + STEP - 1) / STEP + (1 << shape.k_shift) - 1 - part) >>
                              shape.k_shift);
}

/* A whole warp calls this, and then work(notice) for each of the block's tiles. */
template <class Work>
DEVICE void for_each_notice(Work work) {
  NoticeBoard &board = notice_board();
#pragma unroll 1
  for (Ring<NOTICES> ring;; ring.take()) {
    wait(&board.posted[ring.stage()], ring.phase());
    const Notice &notice = board.notices[ring.stage()];
    if (warp_uniform(notice.rows) == 0) return;
    work(notice);
    __syncwarp();
    release(&board.taken[ring.stage()]);
  }
}

/* For a whole block. False if the offsets are bad. Unless they have to be checked, each warp goes
 * on to wait for the kernel before this one only when it needs what that writes. */
template <int THREADS>
DEVICE bool may_start(const covey_quantized_launch &launch) {
  if (launch.offsets_are != COVEY_OFFSETS_UNCHECKED) {
    drop_cached_data();
    return true;
  }
  begin_launch(false);
  return !launch.offsets.ends || block_passes_check<THREADS>(QuantizedCheck{launch});
}
