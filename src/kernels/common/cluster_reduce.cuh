/* Adds up the accumulators of a cluster whose blocks each took a part of one tile's K. It needs
 * sm90. */
#pragma once

#include "kernels/common/ptx.cuh"

/* How often reduce_in_cluster calls sync_cluster. */
DEVICE int barriers_to_add(uint32_t parts) { return 2 * (__ffs(static_cast<int>(parts)) - 1); }

/* Pairs of blocks add up, then pairs of pairs: a fixed order, through shared memory alone. All live
 * threads of the cluster call this. `memory` has room for COUNT accumulators of each of THREADS
 * threads, of which this one is `thread` and has `used`. True in the block that ends up with the
 * total. */
template <int COUNT, int THREADS, class Accum>
DEVICE bool reduce_in_cluster(Accum *accum, int used, uint32_t parts, void *memory,
                              uint32_t thread) {
  const uint32_t part = blockIdx.x & (parts - 1);
#if __CUDA_ARCH__ >= 900
  constexpr int RUN = 16 / sizeof(Accum);
  struct alignas(16) Piece {
    Accum values[RUN];
  };
  Piece *inbox = static_cast<Piece *>(memory) + thread;
#pragma unroll 1
  for (uint32_t distance = 1; distance < parts; distance *= 2) {
    const uint32_t role = part & (2 * distance - 1);
    sync_cluster(); /* The receiver has finished with its memory. */
    if (role == distance) {
      auto *to = static_cast<Piece *>(__cluster_map_shared_rank(inbox, part - distance));
#pragma unroll
      for (int at = 0; at < COUNT; at += RUN) {
        if (at >= used) break;
        Piece piece;
#pragma unroll
        /* NOLINTNEXTLINE(*uninitialized*): the used accumulators are set */
        for (int i = 0; i < RUN; ++i) piece.values[i] = accum[at + i];
        to[at / RUN * THREADS] = piece;
      }
    }
    sync_cluster();
    if (role == 0) {
#pragma unroll
      for (int at = 0; at < COUNT; at += RUN) {
        if (at >= used) break;
        const Piece piece = inbox[at / RUN * THREADS];
#pragma unroll
        /* NOLINTNEXTLINE(*uninitialized*): the used accumulators are set */
        for (int i = 0; i < RUN; ++i) accum[at + i] += piece.values[i];
      }
    }
  }
#endif
  return part == 0;
}
