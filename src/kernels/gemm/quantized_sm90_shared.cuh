/* What the warps of Hopper's kernel for a quantised B share: notices of tiles, and a ring of
 * stages. */
#pragma once

#include "kernels/common/barrier.cuh"
#include "kernels/common/sm90_ptx.cuh"
#include "kernels/gemm/line_decoder.cuh"
#include "kernels/gemm/quantized_launch.cuh"

/* ---- Instructions ---- */

DEVICE void load_box(uint32_t to, const void *map, const int (&corner)[3], uint64_t *landed,
                     uint64_t policy) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.tile.mbarrier::complete_tx::bytes"
               ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
               "l"(map), "r"(corner[0]), "r"(corner[1]), "r"(corner[2]),
               "r"(shared_address(landed)), "l"(policy)
               : "memory");
}

DEVICE void prefetch_box(const void *map, const int (&corner)[3]) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global.tile [%0, {%1, %2, %3}];" ::"l"(map),
               "r"(corner[0]), "r"(corner[1]), "r"(corner[2]));
}

DEVICE void prefetch_to_l1(const void *address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

DEVICE const char *warp_uniform(const char *pointer) {
  /* NOLINTNEXTLINE(performance-no-int-to-ptr): a shuffle takes numbers */
  return reinterpret_cast<const char *>(__shfl_sync(~0U, reinterpret_cast<uintptr_t>(pointer), 0));
}

/* ---- Shared memory ---- */

constexpr int BAND = COVEY_BAND_COLS, STEP = COVEY_WIDE_STEP, MOST_ROWS = COVEY_WIDE_ROWS;
constexpr int WARPGROUPS = COVEY_WIDE_WARPGROUPS, CONSUMER_WARPS = 4 * WARPGROUPS, PERMUTERS = 2;
constexpr int NOTICES = 4, ACCUMS = MOST_ROWS / 2;
constexpr int STAGING_BYTES = 2048; /* Of a consumer warp, for sums on their way out. */

/* A tile. It has no rows after the last, and no K if it is of the rows that no group covers. What
 * the scheduler works out here, sixteen warps need not. */
struct Notice {
  int32_t product, group, first_row, rows, col, k;
  /* In which each warpgroup has work, or -1 if it has no columns. */
  int32_t own_stages[WARPGROUPS], stages;
  bool is_read_once;  /* No other tile has its weights. */
  bool is_rehearsal;  /* See `consume`. */
  const char *scales; /* Its group's. */
  char *d;            /* Its first row, if the product has_whole_runs. */
};

/* The stages follow. For each part of K they have a line for each column of B, in two boxes. Then
 * for each part come two panels of A, which hold 64 of K each. */
struct alignas(1024) Shared {
  char staging[CONSUMER_WARPS][STAGING_BYTES];
  /* A tile's row r is at [r % 4][r / 4]. The last is repeated up to a multiple of 32. */
  alignas(16) int32_t rows_of_a[NOTICES][4][MOST_ROWS / 4];
  Notice notices[NOTICES], rehearsals[2];
  uint64_t posted[NOTICES], taken[NOTICES];
  uint64_t landed[COVEY_MOST_WIDE_STAGES + 1]; /* The loads have arrived. */
  uint64_t full[COVEY_MOST_WIDE_STAGES + 1];   /* A has been permuted. */
  uint64_t empty[COVEY_MOST_WIDE_STAGES + 1];  /* The last of each is the rehearsal's. */
};

static_assert(sizeof(Shared) + COVEY_WIDE_STAGES_BYTES <= COVEY_SM90_SHARED_BYTES);
static_assert(COVEY_WIDE_THREADS == 32 * (4 + CONSUMER_WARPS));

DEVICE Shared &block_memory() {
  extern __shared__ __align__(1024) char quantized_shared[];
  return *reinterpret_cast<Shared *>(quantized_shared);
}

/* A place in a ring whose shape the launch gives. */
struct StageRing {
  const covey_wide_shape &shape;
  uint32_t stage = 0, phase = 0, address = shared_address(&block_memory() + 1);

  DEVICE uint32_t weights() const { return address; }

  DEVICE uint32_t panel(int index) const {
    return weights() + shape.weights_bytes + index * shape.rows * 128;
  }

  DEVICE void restart() { stage = phase = 0, address = shared_address(&block_memory() + 1); }

  DEVICE void advance() {
    address += shape.stage_bytes;
    if (++stage == shape.stages)
      stage = 0, phase ^= 1, address = shared_address(&block_memory() + 1);
  }
};

/* The stages in which a part of K has work. */
DEVICE int32_t stages_of(const covey_wide_shape &shape, uint32_t k, uint32_t part) {
  return static_cast<int32_t>(((k + STEP - 1) / STEP + (1 << shape.k_shift) - 1 - part) >>
                              shape.k_shift);
}

/* A whole warp calls this, and then work(notice) for each of the block's tiles. */
template <class Work>
DEVICE void for_each_notice(Work work) {
  Shared &shared = block_memory();
#pragma unroll 1
  for (Ring<NOTICES> ring;; ring.take()) {
    wait(&shared.posted[ring.stage()], ring.phase());
    const Notice &notice = shared.notices[ring.stage()];
    if (warp_uniform(notice.rows) == 0) return;
    work(notice);
    __syncwarp();
    release(&shared.taken[ring.stage()]);
  }
}
