/* The wide kernel's first warpgroup, which finds tiles and fills the stages. */
#pragma once

#include "gemm/table.h"
#include "kernels/gemm/sm90_ring.cuh"

/* ---- Scheduler ---- */

template <bool IN_DEVICE_MEMORY>
DEVICE void fetch_map(const void *map) {
  /* Another map may have lain at this address, and TMA's cache would not notice the change.
   * A plan's come from the host, hence the scope. */
  if constexpr (IN_DEVICE_MEMORY) {
    ptx::fence_proxy_tensormap_generic(ptx::sem_acquire, ptx::scope_sys, map,
                                       ptx::n32_t<COVEY_TENSOR_MAP_BYTES>{});
  }
  prefetch_tensor_map(map);
}

/* Finding a tile takes several trips to memory, which would starve the stages if the producer made
 * them. One thread walks a table, and a warp walks offsets. */
template <class Source>
DEVICE void schedule(Source source, Shared &shared) {
  const bool posts = !Source::IS_RAGGED || lane_index() == 0;
  source.open();
  for (uint32_t tiles = 0;; ++tiles) {
    bool has_tile = source.next_turn();
    Sm90Tile &notice = shared.notices[tiles % NOTICES];
    if (has_tile) source.job().describe(notice, pair_member());
    if (has_tile && !Source::IS_RAGGED) {
      fetch_map<Source::IN_DEVICE_MEMORY>(notice.input.a.map);
      fetch_map<Source::IN_DEVICE_MEMORY>(notice.input.b.map);
    }
    if constexpr (Source::IS_RAGGED) {
      if (tiles == 0 && !source.offsets_passed()) has_tile = false;
    }
    if (posts) {
      if (!has_tile) notice.input.k = 0;
      wait(&shared.taken, (tiles + 1) % 2);
      ptx::mbarrier_arrive(&shared.posted);
    }
    if (!has_tile) return;
  }
}

/* ---- Producer ---- */

/* A table's maps have two dimensions, a ragged product's four, and a map of pairs five. */
template <int RANK, int BOXES>
DEVICE void load_boxes(Box *boxes, const Sm90Operand &operand, int k, uint64_t *landed) {
#pragma unroll
  for (int box = 0; box < BOXES; ++box) {
    if (box * BOX >= operand.length) break;
    const int side = operand.first + box * BOX;
    int32_t corner[RANK] = {operand.k_major ? k : side, operand.k_major ? side : k};
    if constexpr (RANK == 4) corner[2] = operand.outer[0], corner[3] = operand.outer[1];
    if constexpr (RANK == 5) corner[1] = 0, corner[3] = side / 16, corner[4] = operand.outer[1];
    if (!operand.shared) {
      ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, boxes[box], operand.map,
                                corner, landed);
    } else if (box % COVEY_SM90_CLUSTER == pair_member()) {
      constexpr uint16_t both_blocks = 0b11;
      ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, boxes[box], operand.map,
                                corner, landed, both_blocks);
    }
  }
}

DEVICE void wait_until_empty(Shared &shared, StageRing ring) {
  wait(&shared.empty[ring.stage()], ring.phase() ^ 1);
}

template <class Source>
DEVICE void produce(const Source &source, Shared &shared) {
  constexpr int RANK = Source::IS_RAGGED ? 4 : 2;
  constexpr bool MOVES_K = !Source::IS_GATED && (Source::IS_RAGGED || Source::IS_LONG);
  uint64_t *const landings = source.trims_k() ? shared.untrimmed : shared.full;
  StageRing ring;
  for (uint32_t tiles = 0;; ++tiles) {
    wait(&shared.posted, tiles % 2);
    const Sm90Input input = shared.notices[tiles % NOTICES].input;
    ptx::mbarrier_arrive(&shared.taken);
    if (input.k == 0) break;
    if (tiles == 0) source.begin();

    /* A block without a tile loads nothing, but keeps step so that the barriers stay in phase. */
    const int b_boxes = Source::IS_GATED ? 0 : box_count(input.b.length);
    const uint32_t bytes = (box_count(input.a.length) + b_boxes) * BOX_BYTES;
    const Packing packing = packing_of<Source>(input);
    for (int k = 0; k < input.k; ++ring.count) {
      const int steps = packing.steps == 1 ? 1 : min(packing.steps, box_count(input.k - k));
      Box *boxes = shared.stages[ring.stage()];
      uint64_t *landed = &landings[ring.stage()];
      wait_until_empty(shared, ring);
      expect_bytes(landed, steps * bytes);
#pragma unroll 1
      for (int step = 0; step < steps; ++step, k += BOX, boxes += packing.step_boxes) {
        load_boxes<RANK + Source::IS_GATED, A_BOXES>(boxes, input.a,
                                                     k + (MOVES_K ? input.a.first_k : 0), landed);
        if constexpr (!Source::IS_GATED)
          load_boxes<RANK, B_BOXES>(boxes + packing.a_boxes, input.b,
                                    k + (MOVES_K ? input.b.first_k : 0), landed);
      }
    }
  }

  wait_until_empty(shared, ring);
  ptx::mbarrier_arrive(&landings[ring.stage()]);
  /* This block must live until the other's consumers have made their last arrivals in it. */
  for (int stage = 1; stage < STAGES; ++stage)
    wait_until_empty(shared, StageRing{ring.count + stage});
  source.end(true);
}

/* ---- Trimmer ---- */

/* Zeroes K from `first` up to `end` in a stage of one step. */
DEVICE void zero_k(Box *stage, const Sm90Input &input, int first, int end) {
  for (int side = lane_index(); side < STAGE_BOXES * BOX; side += 32) {
    const bool k_major = side < A_BOXES * BOX ? input.a.k_major : input.b.k_major;
    for (int k = first; k < end; ++k) {
      const int line = k_major ? side % BOX : k, element = k_major ? k : side % BOX;
      reinterpret_cast<uint16_t *>(stage[side / BOX])[line * BOX + (element ^ line % 8 * 8)] = 0;
    }
  }
  ptx::fence_proxy_async(ptx::space_shared); /* wgmma reads through the async proxy. */
}

/* TMA cannot start or stop at will inside a line. So where groups cut K-major lines, a tile's first
 * and last stages hold some of its neighbours' K, which a warp zeroes before it passes them on. */
DEVICE void trim(Shared &shared) {
  StageRing ring;
  for (uint32_t tiles = 0;; ++tiles) {
    wait(&shared.untrimmed[ring.stage()], ring.phase());
    const Sm90Input &input = shared.notices[tiles % NOTICES].input;
    const int end = input.k;
    for (int k = 0; k == 0 || k < end; k += BOX, ++ring.count) {
      wait(&shared.untrimmed[ring.stage()], ring.phase());
      Box *stage = shared.stages[ring.stage()];
      if (k == 0 && end > 0 && input.k_head > 0) zero_k(stage, input, 0, input.k_head);
      if (end - k < BOX && end % 16 != 0) zero_k(stage, input, end - k, (end - k + 15) / 16 * 16);
      __syncwarp();
      if (lane_index() == 0) ptx::mbarrier_arrive(&shared.full[ring.stage()]);
    }
    if (end == 0) return;
  }
}
