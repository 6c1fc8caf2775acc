/* The two warps that gather the gated kernel's tokens into its stages, which TMA cannot do. Eight
 * lanes copy a token's line, and each thread has a part in every eighth line of a tile. */
#pragma once

#include "kernels/common/offsets.cuh"
#include "kernels/gemm/sm90_loads.cuh"
#include "moe/schedule.h"

struct TokenLoader {
  static constexpr int LINES = B_BOXES * BOX / 8; /* Of each thread. */
  const covey_gated_launch &launch;
  Shared &shared;
  const int first_line, piece;

  /* The eight lanes share out looking up their lines' choices. */
  struct Tile {
    int k, lines;
    uint32_t choices[LINES / 8];
  };

  DEVICE Tile take(uint32_t number) const {
    wait(&shared.posted, number % 2);
    const Sm90Input &input = shared.notices[number % NOTICES].input;
    Tile tile = {input.k, input.k > 0 ? input.b.length : 0, {}};
    const int end = input.b.outer[1]; /* As for a clipping map. */
    ptx::mbarrier_arrive(&shared.taken);
#pragma unroll
    for (int at = 0; at < LINES / 8; ++at) {
      const int line = 8 * (8 * at + piece) + first_line;
      if (line < tile.lines) tile.choices[at] = launch.order[end - tile.lines + line];
    }
    return tile;
  }

  /* In 16s of bytes. */
  DEVICE void find_offsets(const Tile &tile, uint32_t (&offsets)[LINES]) const {
#pragma unroll
    for (int at = 0; at < LINES / 8; ++at) {
      const uint32_t own = tile.choices[at] / launch.top_k * launch.token_pitch;
#pragma unroll
      for (int lane = 0; lane < 8; ++lane)
        offsets[8 * at + lane] = __shfl_sync(ALL_LANES, own, lane, 8);
    }
  }

  DEVICE void load_step(const Tile &tile, const uint32_t (&offsets)[LINES], int k,
                        StageRing stage) const {
    const char *from = static_cast<const char *>(launch.hidden) + 2 * k + 16 * piece;
    const uint32_t to = shared_address(shared.stages[stage.stage()][A_BOXES]) + 128 * first_line +
                        16 * (piece ^ first_line);
    const int lines = k + 8 * piece < tile.k ? tile.lines - first_line : 0; /* Zeros follow. */
    wait_until_empty(shared, stage);
#pragma unroll
    for (int at = 0; at < LINES; ++at) {
      if (at % 4 == 0 && 8 * at >= tile.lines) break;
      uint64_t address; /* In C++, the offsets would be kept in 64 bits. */
      asm volatile("mad.wide.u32 %0, %1, 16, %2;" : "=l"(address) : "r"(offsets[at]), "l"(from));
      /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
      copy_async_if<16>(8 * at < lines, to + 1024 * at, reinterpret_cast<void *>(address));
    }
    ptx::cp_async_mbarrier_arrive_noinc(&shared.full[stage.stage()]);
  }

  /* The next tile's choices are asked for once the stages are full, and arrive during this one. */
  DEVICE void run() const {
    StageRing ring;
    Tile next = take(0);
    for (uint32_t tiles = 1; next.k > 0; ++tiles) {
      const Tile tile = next;
      uint32_t offsets[LINES];
      find_offsets(tile, offsets);
      int k = 0;
#pragma unroll 1
      for (; k < min(tile.k, STAGES * BOX); k += BOX) load_step(tile, offsets, k, ring.take());
      next = take(tiles);
#pragma unroll 1
      for (; k < tile.k; k += BOX) load_step(tile, offsets, k, ring.take());
    }
    commit_copies();
    wait_for_copies<0>(); /* This thread must outlive its copies. */
    wait_until_empty(shared, ring);
    ptx::mbarrier_arrive(&shared.full[ring.stage()]);
  }
};
