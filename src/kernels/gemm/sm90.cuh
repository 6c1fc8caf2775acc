/* The wide kernel: Hopper, f16 and bf16, operands that TMA can load.
 *
 * A block is persistent. Its scheduler walks the source, its producer thread loads A and B into a
 * ring of stages, and its two consumer warpgroups each multiply 64 of a tile's rows by up to 256
 * columns. The two blocks of a pair take neighbouring tiles of one product in step, and each loads
 * half of the operand that they share for both; or, where a cluster shares one tile, a part of its
 * K. */
#pragma once

#include "kernels/common/cluster_reduce.cuh"
#include "kernels/common/second_level.cuh"
#include "kernels/common/wgmma.cuh"
#include "kernels/gemm/ragged_source.cuh"
#include "kernels/gemm/sm90_epilogue.cuh"
#include "kernels/gemm/sm90_loads.cuh"
#include "kernels/gemm/table_source.cuh"

/* Together the 64K registers of a multiprocessor, less what rounding to eights leaves. Walking
 * offsets takes more than walking a table. */
template <class Source>
constexpr int PRODUCER_REGISTERS = Source::IS_RAGGED ? 88 : 56;
template <class Source>
constexpr int CONSUMER_REGISTERS = (504 - PRODUCER_REGISTERS<Source>) / 2;

constexpr int TILE_SUMS = B_BOXES * BOX_SUMS;

/* A tile's width is a multiple of this. */
template <class Source>
constexpr int LEAST_WIDTH = Source::IS_RAGGED ? COVEY_CUT_STEP : BOX;

/* A warpgroup's way through the ring for one tile. */
struct Pass {
  Shared &shared;
  StageRing &ring;
  Packing packing;
  int k, group;
  uint32_t empty;       /* For a warp's first lanes: the barriers of that member of the pair. */
  bool carries = false; /* The sums start from what they hold. */
};

/* Relaxed, because the wgmma wait before it has already ended this warp's reads of the stage. */
DEVICE void release(const Pass &pass, uint32_t stage) {
  if (threadIdx.x % 32 < COVEY_SM90_CLUSTER)
    arrive_in_cluster(pass.empty + stage * sizeof(uint64_t));
}

template <class Element, class Source, int N, bool A_K_MAJOR, bool B_K_MAJOR>
DEVICE void multiply(f32 *sums, const Pass &pass) {
  /* Narrow tiles wait for memory, so they give a stage back as soon as they can. */
  constexpr bool IS_THIN = Source::IS_RAGGED && N <= 2 * BOX;
  Shared &shared = pass.shared;
  StageRing &ring = pass.ring;
  int k = 0;
#pragma unroll 1
  do {
    const Box *boxes = shared.stages[ring.stage()];
    const int end = IS_THIN ? min(k + BOX * pass.packing.steps, pass.k) : k + 1;
    wait(&shared.full[ring.stage()], ring.phase());
    /* Gathered tokens came through the generic proxy, and wgmma reads through the async one. */
    if constexpr (Source::IS_GATED) ptx::fence_proxy_async(ptx::space_shared);
#pragma unroll 1
    do {
      wgmma_panels<Element, N, A_K_MAJOR, B_K_MAJOR>(
          sums, shared_address(boxes[pass.group]), shared_address(boxes[pass.packing.a_boxes]),
          k > 0 || pass.carries, Source::IS_RAGGED ? pass.k - k : BOX);
      k += BOX;
      boxes += pass.packing.step_boxes;
    } while (IS_THIN && k < end);
    /* Otherwise this step runs on while the one before gives its stage back. */
    wgmma_wait<IS_THIN ? 0 : 1>();
    if (IS_THIN || k > BOX) release(pass, (ring.count - !IS_THIN) % STAGES);
    ++ring.count;
  } while (k < pass.k);
  if constexpr (!IS_THIN) {
    wgmma_wait<0>();
    release(pass, (ring.count - 1) % STAGES);
  }
  pin_registers<N / 2>(sums);
}

/* Finds the loop for `cols` columns among the widths from LEAST to MOST. */
template <class Element, class Source, int LEAST, int MOST>
DEVICE void multiply(f32 *sums, const Pass &pass, int cols, int majors) {
  constexpr int STEP = LEAST_WIDTH<Source>;
  constexpr int MIDDLE = (LEAST + MOST) / 2 / STEP * STEP;
  if constexpr (LEAST == MOST && Source::IS_GATED) {
    multiply<Element, Source, MOST, true, true>(sums, pass);
  } else if constexpr (LEAST == MOST) {
    switch (majors) {
    case 0b11: multiply<Element, Source, MOST, true, true>(sums, pass); break;
    case 0b10: multiply<Element, Source, MOST, true, false>(sums, pass); break;
    case 0b01: multiply<Element, Source, MOST, false, true>(sums, pass); break;
    default: multiply<Element, Source, MOST, false, false>(sums, pass); break;
    }
  } else if (cols > MIDDLE) {
    multiply<Element, Source, MIDDLE + STEP, MOST>(sums, pass, cols, majors);
  } else {
    multiply<Element, Source, LEAST, MIDDLE>(sums, pass, cols, majors);
  }
}

/* Goes through K a span at a time. */
template <class Element, class Source>
DEVICE void multiply_in_spans(f32 *sums, Pass pass, int span, int cols, int majors) {
  constexpr int BATCH = 128;
  SecondLevel<TILE_SUMS * sizeof(f32)> upper;
#pragma unroll 1
  for (int left = pass.k;; left -= span) {
    pass.k = min(left, span);
    multiply<Element, Source, LEAST_WIDTH<Source>, B_BOXES * BOX>(sums, pass, cols, majors);
    if (__builtin_expect(left <= span, true)) break;
    upper.template take<TILE_SUMS, BATCH>(sums, (cols + 1) / 2, !pass.carries);
    pass.carries = true;
  }
  if (pass.carries) upper.template give_back<TILE_SUMS, BATCH>(sums, (cols + 1) / 2);
}

/* A device table's K is not known when its kernel is chosen, so that kind has the short way too. */
template <class Source>
DEVICE bool takes_spans(int k, const Sm90Input &input) {
  if constexpr (!cuda::std::is_same_v<Source, ResidentSource<true, true>>) return Source::IS_LONG;
  return __builtin_expect(k > warp_uniform(input.span), false);
}

/* For a warpgroup whose rows lie beyond the tile's. */
DEVICE void skip(const Pass &pass) {
#pragma unroll 1
  for (int k = 0; k < pass.k; k += BOX * pass.packing.steps, ++pass.ring.count) {
    wait(&pass.shared.full[pass.ring.stage()], pass.ring.phase());
    __syncwarp(); /* No lane may still wait for this phase when the stage is filled again. */
    release(pass, pass.ring.stage());
  }
}

/* Nothing overlaps a tile's epilogue, so it should not have to wait for main memory. */
DEVICE void prefetch_c(const TileOutput &out, int warp) {
  if (!out.addends.c.data || out.addends.c.col_stride != 1) return;
  const int size = is_narrow(out.out_dtype) ? 2 : 4;
  for (int row = warp * BLOCK_ROWS + lane_index() / 2; row < out.extent.rows;
       row += CONSUMER_WARPS * BLOCK_ROWS) {
    const char *line = static_cast<const char *>(out.addends.c.data) +
                       size * ((out.extent.row + row) * out.addends.c.row_stride + out.extent.col);
    for (int byte = lane_index() % 2 * 128; byte < size * out.extent.cols; byte += 256)
      prefetch_to_l2(line + byte);
  }
}

template <class Element, class Source>
DEVICE void consume(const Source &source, Shared &shared, int warp) {
  constexpr bool IS_RAGGED = Source::IS_RAGGED;
  const Warpgroup group = {warp / 4, warp % 4, shared.staging[warp / 4 * 4]};
  const uint32_t pair = IS_RAGGED ? __clusterRelativeBlockRank() & ~1U : 0;
  const uint32_t empty = address_in_block(shared.empty, pair + threadIdx.x % COVEY_SM90_CLUSTER);
  StageRing ring;
  uint32_t stored = 0;
  for (uint32_t tiles = 0;; ++tiles) {
    wait(&shared.full[ring.stage()], ring.phase());
    const Sm90Tile &tile = shared.notices[tiles % NOTICES];
    const Sm90Input &input = tile.input;
    const Packing packing = packing_of<Source>(input);
    const Pass pass = {
        shared,      ring, IS_RAGGED ? packing.uniform() : packing, warp_uniform(input.k),
        group.index, empty};
    if (pass.k == 0) break;
    const int cols = warp_uniform(group.index * BOX < input.a.length ? input.b.length : 0);
    const int majors = warp_uniform(input.a.k_major * 2 + input.b.k_major);
    const bool has_map = IS_RAGGED && warp_uniform(tile.finish.map != nullptr);
    const bool transposed = IS_RAGGED && warp_uniform(tile.finish.transposed);

    RowBias bias;
    if constexpr (Source::IS_GATED) {
      bias = source.bias_of(tile.output, warp);
    } else {
      if (has_map) bias.load<Element>(tile.output, warp * BLOCK_ROWS);
      prefetch_c(tile.output, warp);
    }
    f32 sums[TILE_SUMS];
    if (cols > 0) {
      const int width = IS_RAGGED ? warp_uniform(input.width) : cols;
      if (takes_spans<Source>(pass.k, input)) {
        multiply_in_spans<Element, Source>(sums, pass, warp_uniform(input.span), width, majors);
      } else {
        multiply<Element, Source, LEAST_WIDTH<Source>, B_BOXES * BOX>(sums, pass, width, majors);
      }
    } else {
      skip(pass);
    }
    const int boxes = box_count(cols);
    if (source.split_k() > 1 &&
        !reduce_in_cluster<TILE_SUMS, 32 * CONSUMER_WARPS>(
            sums, (cols + 7) / 8 * 4, source.split_k(), shared.stages, 32 * warp + lane_index())) {
      continue;
    }
    if (cols == 0) continue;

    if constexpr (Source::IS_GATED) {
      source.finish(tile, sums, bias, group, cols);
    } else if (has_map && transposed) {
      store_by_map<Element, true>(tile, sums, bias, group, boxes, stored);
    } else if (has_map) {
      store_by_map<Element, false>(tile, sums, bias, group, boxes, stored);
    } else if (transposed) {
      finish_transposed<Element>(tile, sums, group, boxes);
    } else {
      Epilogue<Element, B_BOXES, BOX, false>::run(
          tile.output, sums, {shared.staging[warp], lane_index(), false}, warp * BLOCK_ROWS,
          IS_RAGGED ? -tile.finish.head : 0);
    }
  }
  if (IS_RAGGED) wait_for_stored_boxes<0>(); /* Shared memory must outlast them. */
}

template <class Source>
DEVICE void schedule_all(const Source &source, Shared &shared) {
  schedule(source, shared);
}

/* A device table has no wide parts, and its first tile waits for the scheduler's every step. */
DEVICE void schedule_all(const ResidentSource<true, true> &source, Shared &shared) {
  if (source.is_prepared()) {
    schedule(ResidentSource<true, false, true>(source.resident), shared);
  } else {
    schedule(source, shared);
  }
}

template <class Element, class Source>
DEVICE void run_sm90(const Source &source) {
  extern __shared__ __align__(1024) char sm90_shared[];
  Shared &shared = *reinterpret_cast<Shared *>(sm90_shared);
  if constexpr (Source::IS_RAGGED) {
    if (threadIdx.x / 32 == 1) source.prefetch();
  }
  if (threadIdx.x == 0) {
    constexpr int LOADERS = Source::IS_GATED ? 1 + 64 : 1; /* The producer, and two warps. */
    for (int stage = 0; stage < STAGES; ++stage) {
      ptx::mbarrier_init(&shared.full[stage], LOADERS);
      if (Source::IS_RAGGED) ptx::mbarrier_init(&shared.untrimmed[stage], 1);
      ptx::mbarrier_init(&shared.empty[stage], COVEY_SM90_CLUSTER * CONSUMER_WARPS);
    }
    ptx::mbarrier_init(&shared.posted, 1);
    ptx::mbarrier_init(&shared.taken, LOADERS);
    ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
  }
  /* Neither block may signal the other's barriers before they exist. */
  ptx::barrier_cluster_arrive(ptx::sem_relaxed);
  ptx::barrier_cluster_wait();

  const int warp = warp_index();
  if (warp < 4) {
    shrink_registers<PRODUCER_REGISTERS<Source>>();
    if (warp == 0 && elect_one_lane()) produce(source, shared);
    if (warp == 1 && (Source::IS_RAGGED || elect_one_lane())) schedule_all(source, shared);
    if constexpr (Source::IS_GATED) {
      if (warp >= 2) source.load_tokens(shared, warp - 2);
    } else {
      if (warp == 2 && source.trims_k()) trim(shared);
    }
  } else {
    grow_registers<CONSUMER_REGISTERS<Source>>();
    if constexpr (Source::IS_RAGGED) {
      static_assert(32 * CONSUMER_WARPS == CheckMeeting::CONSUMERS);
      if (!source.consumers_check_offsets(thread_index() - 128)) return;
    } else {
      source.open();
    }
    source.begin();
    consume<Element>(source, shared, warp - 4);
  }
}
