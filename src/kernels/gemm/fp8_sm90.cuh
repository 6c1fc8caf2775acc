/* Products of two FP8 operands on Hopper.
 *
 * A block is persistent. The tensor cores keep only about 14 bits, so a stage's sums start from
 * nothing, and are then scaled and added to sums in f32. Each of two consumer warpgroups does that
 * while the other's product runs. The rows of A are wgmma's M, so a lane needs only four scales. Of
 * the other four warps, one finds tiles, one brings the scales, and two load the stages.
 *
 * `Ends` says where the rows of A come from and what becomes of the sums: see fp8_sm90.cu. */
#pragma once

#include "kernels/common/wgmma.cuh"
#include "kernels/gemm/fp8_sm90_scales.cuh"
#include "kernels/gemm/wide_scheduler.cuh"

/* ---- Loaders ---- */

/* TMA brings the weights. It cannot gather, so the lanes copy A: eight of them a row, and the
 * warps take turns at each 16 rows. Zeros fill up the last wave. */
template <class Ends>
DEVICE void load(const covey_quantized_launch &launch, const Ends &ends, uint32_t warp) {
  constexpr int TURNS = MOST_ROWS / 16 / LOADERS;
  Shared &shared = block_memory();
  const uint32_t first_line = 16 * warp + lane_index() / 8, piece = lane_index() % 8;
  const uint32_t place = STEP * first_line + 16 * (piece ^ first_line % 4);
  Ring<STAGES> ring;
  for_each_notice([&](const Notice &notice) {
    const int end = warp_uniform(notice.k), rows = warp_uniform(notice.rows);
    const int product = Ends::product_of(notice), group = warp_uniform(notice.group);
    const covey_quantized_product &p = covey_products_of(&launch)[product];
    const char *a = static_cast<const char *>(p.a.data) + group * launch.strides.a + 16 * piece;
    AlignedArray<int32_t, 4> own[TURNS] = {};
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
      if (16 * (LOADERS * turn + warp) < rows && end > 0)
        own[turn] = reinterpret_cast<const AlignedArray<int32_t, 4> *>(
            shared.rows_of_a[&notice - shared.notices][first_line % 4])[LOADERS * turn + warp];
    }
    const bool loads_box = warp_uniform(has_box<Ends>(notice, warp));
    const int col = ends.first_col_of_box(warp_uniform(notice.col), warp, BOX_COLS);
    const uint64_t policy = cache_policy(notice.is_read_once);
#pragma unroll 1
    for (int k = 0; k < end; k += STEP) {
      wait(&shared.empty[ring.stage()], ring.phase() ^ 1);
      uint64_t *full = &shared.full[ring.stage()];
      Stage &stage = shared.stages[ring.take().stage()];
      if (elect_one_lane()) {
        expect_bytes(full, loads_box ? sizeof stage.weights[0] : 0);
        if (loads_box)
          load_box(shared_address(stage.weights[warp]), covey_weights_map_of(&launch, product),
                   {k, col, launch.strides.b ? group : 0}, full, policy);
      }
      const char *from = opaque(a + k);
      const int lines =
          k + 16 * piece < end ? rows - static_cast<int>(first_line) : 0; /* Zeros follow. */
#pragma unroll
      for (int turn = 0; turn < TURNS; ++turn) {
        if (turn == TURNS / 2 && rows <= WAVE_ROWS) break;
#pragma unroll
        for (int at = 0; at < 4; ++at) {
          const int line = 16 * LOADERS * turn + 4 * at;
          copy_async_if<16>(
              line < lines, shared_address(stage.rows) + (place ^ at % 2 * 64) + STEP * line,
              stepped(from, static_cast<int32_t>(p.a.row_stride), own[turn].values[at]));
        }
      }
      ptx::cp_async_mbarrier_arrive_noinc(full);
    }
  });
  commit_copies();
  wait_for_copies<0>(); /* This thread must outlive its copies. */
}

/* ---- Consumers ---- */

/* Calls `work` with `value`, which is under COUNT, as a constant: registers take only fixed
 * indices. */
template <int COUNT, int FROM = 0, class Work>
DEVICE void with_constant(uint32_t value, Work work) {
  if constexpr (FROM + 1 < COUNT) {
    if (value != FROM) return with_constant<COUNT, FROM + 1>(value, work);
  }
  work(FROM);
}

/* A warp has 16 rows of each wave, and a lane two of those, by two of each eight columns. They
 * leave in four rounds, through shared memory: in each, eight rows of every warp. */
struct WarpSums {
  static constexpr int ROUNDS = 4, ROW_BYTES = 2 * BOX_COLS;
  static_assert(8 * ROW_BYTES == STAGING_BYTES && 2 * ACCUMS == BOX_COLS);
  f32 waves[2][ACCUMS];

  /* In the tile. `warp` counts the consumers, or a warpgroup's. */
  static DEVICE uint32_t first_row_of(uint32_t round, uint32_t warp) {
    return round / 2 * WAVE_ROWS + warp % 4 * 16 + round % 2 * 8;
  }

  /* Where eight columns of a staged row are. Eight rows then meet no bank twice. */
  static DEVICE uint32_t place_of(uint32_t warp, uint32_t row, uint32_t eight) {
    return shared_address(block_memory().staging[warp]) + ROW_BYTES * row + 16 * (eight ^ row);
  }

  template <class Element>
  DEVICE void stage(uint32_t round, uint32_t warp) const {
    const uint32_t own = place_of(warp, lane_index() % 8, lane_index() / 8);
    with_constant<ROUNDS>(round, [&](int fixed) {
#pragma unroll
      for (int first = 0; first < BOX_COLS / 8; first += 4) {
        uint32_t pairs[4];
#pragma unroll
        for (int at = 0; at < 4; ++at) {
          const f32 *two = two_of(fixed, first + at);
          pairs[at] = round_pair<Element>(two[0], two[1]);
        }
        store_matrices<false>(own ^ 16 * first, pairs);
      }
    });
  }

  /* Calls take(row of the tile, column of the box, value) for each sum, in a loop. */
  template <class Take>
  DEVICE void one_by_one(uint32_t warp, uint32_t rows, Take take) const {
    constexpr int COLS = BOX_COLS / 2;
    const uint32_t lane = lane_index();
    const auto place = [&](uint32_t row, uint32_t col) {
      return place_of(warp, 0, 0) + ROW_BYTES * row + 4 * (col ^ row % 4 * 8);
    };
#pragma unroll 1
    for (uint32_t turn = 0; turn < 2 * ROUNDS && first_row_of(turn / 2, warp) < rows; ++turn) {
      with_constant<2 * ROUNDS>(turn, [&](int fixed) {
#pragma unroll
        for (int eight = 0; eight < COLS / 8; ++eight) {
          const f32 *two = two_of(fixed / 2, fixed % 2 * COLS / 8 + eight);
          store_shared(place(lane / 4, 8 * eight + lane % 4 * 2), float2{two[0], two[1]});
        }
      });
      __syncwarp();
      const uint32_t first = first_row_of(turn / 2, warp);
#pragma unroll 1
      for (uint32_t at = lane; at < COLS * min(rows - first, 8U); at += 32)
        take(first + at / COLS, turn % 2 * COLS + at % COLS,
             load_shared<f32>(place(at / COLS, at % COLS)));
      __syncwarp();
    }
  }

  DEVICE void apply(const ColTerms &terms, uint32_t box) {
    const uint32_t first = BOX_COLS * box + lane_index() % 4 * 2;
#pragma unroll
    for (int eight = 0; eight < BOX_COLS / 8; ++eight) {
      const auto factors =
          *reinterpret_cast<const AlignedArray<f32, 2> *>(terms.factors + first + 8 * eight);
      const auto addends =
          *reinterpret_cast<const AlignedArray<f32, 2> *>(terms.addends + first + 8 * eight);
#pragma unroll
      for (int at = 0; at < 8; ++at) {
        f32 &sum = waves[at / 4][4 * eight + at % 4];
        sum = fmaf(factors.values[at % 2], sum, addends.values[at % 2]);
      }
    }
  }

private:
  DEVICE const f32 *two_of(int round, int eight) const {
    return waves[round / 2] + 4 * eight + round % 2 * 2;
  }
};

/* A warp's way through the stages and the slots. */
class Multiplier {
public:
  DEVICE explicit Multiplier(uint32_t warp)
      : box(warp / 4), first_row(WarpSums::first_row_of(0, warp) + lane_index() / 4) {}

  /* The other warpgroup's product covers this one's scaling, but little more. So the wait for the
   * next stage comes while this one's last product runs. */
  template <int WAVES>
  DEVICE void multiply(int stages, WarpSums &sums) {
    if (stages > 0) wait_for(place);
#pragma unroll 1
    for (int left = stages; left > 0; --left) {
      if constexpr (WAVES == 2) add_wave(0, sums, [] {}, [] {});
      add_wave(
          WAVES - 1, sums,
          [&] {
            if (left > 1) wait_for(place.next());
          },
          [&] { release_stage(); });
      move_on(left == 1);
    }
  }

  DEVICE void skip(int stages) {
#pragma unroll 1
    for (int left = stages; left > 0; --left) {
      wait_for(place);
      __syncwarp(); /* No lane may still wait for this phase when the stage is filled again. */
      release_stage();
      move_on(left == 1);
    }
  }

  template <class Work>
  DEVICE void with_col_terms(Work work) {
    Shared &shared = block_memory();
    wait(&shared.scales_full[place.slot()], place.scales.phase());
    work(shared.slots[place.slot()].cols);
    __syncwarp();
    release(&shared.scales_empty[place.slot()]);
    place.scales.count += SLOT_STAGES;
  }

private:
  struct Place {
    Ring<STAGES> stage;
    Ring<SCALE_SLOTS * SLOT_STAGES> scales;

    DEVICE Place next() const { return {{stage.count + 1}, {scales.count + 1}}; }
    DEVICE bool starts_slot() const { return scales.count % SLOT_STAGES == 0; }
    DEVICE uint32_t slot() const { return scales.stage() / SLOT_STAGES; }
  };

  const uint32_t box, first_row;
  Place place = {};

  static DEVICE void wait_for(Place own) {
    Shared &shared = block_memory();
    if (own.starts_slot()) wait(&shared.scales_full[own.slot()], own.scales.phase());
    wait(&shared.full[own.stage.stage()], own.stage.phase());
    /* A came through the generic proxy, and wgmma reads through the async one. */
    ptx::fence_proxy_async(ptx::space_shared);
  }

  DEVICE void release_stage() const { release(&block_memory().empty[place.stage.stage()]); }

  DEVICE void move_on(bool ends_tile) {
    const uint32_t slot = place.slot();
    if (ends_tile) place.scales.count |= SLOT_STAGES - 1;
    place = place.next();
    __syncwarp();
    if (place.starts_slot()) release(&block_memory().scales_empty[slot]);
  }

  template <class Meanwhile, class After>
  DEVICE void add_wave(int wave, WarpSums &sums, Meanwhile meanwhile, After after) const {
    const Stage &first = block_memory().stages[0];
    const uint64_t a = wgmma_descriptor(shared_address(first.rows), 0),
                   b = wgmma_descriptor(shared_address(first.weights[box]), 0);
    /* In 32 bits, since nothing carries. Descriptors count 16 bytes. */
    const auto moved = [&](uint64_t descriptor, uint32_t bytes) {
      return descriptor >> 32 << 32 |
             (static_cast<uint32_t>(descriptor) +
              place.stage.stage() * static_cast<uint32_t>(sizeof(Stage) / 16) + bytes / 16);
    };
    f32 products[ACCUMS];
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < STEP; k += 32)
      wgmma_e4m3(products, moved(a, WAVE_ROWS * STEP * wave + k), moved(b, k), k > 0);
    wgmma_commit();
    const StageScales &scales =
        block_memory().slots[place.slot()].stages[place.scales.count % SLOT_STAGES];
    const f32 of_box = scales.of_boxes[box],
              *of_rows = scales.of_rows + WAVE_ROWS * wave + first_row;
    f32 factors[] = {of_rows[0] * of_box, of_rows[8] * of_box};
    meanwhile();
    pin_registers<2>(factors);
    wgmma_wait<0>();
    pin_registers<ACCUMS>(products);
    after();
    f32 *own = sums.waves[wave];
#pragma unroll
    for (int at = 0; at < ACCUMS; ++at) own[at] = fmaf(factors[at / 2 % 2], products[at], own[at]);
    pin_registers<ACCUMS>(own);
  }
};

template <class Element, class Ends>
DEVICE void consume(const covey_quantized_launch &launch, const Ends &ends, uint32_t warp) {
  Multiplier multiplier(warp);
  for_each_notice([&](const Notice &notice) {
    const covey_quantized_product &p = covey_products_of(&launch)[Ends::product_of(notice)];
    const int stages = warp_uniform(notice.stages);
    const bool has_col_terms = stages > 0 && p.has_col_terms;
    if (!warp_uniform(has_box<Ends>(notice, warp / 4))) {
      multiplier.skip(stages);
      if (has_col_terms) multiplier.with_col_terms([](const ColTerms &) {});
      return;
    }
    WarpSums sums = {};
    if (warp_uniform(notice.rows) > WAVE_ROWS) {
      multiplier.multiply<2>(stages, sums);
    } else {
      multiplier.multiply<1>(stages, sums);
    }
    if (has_col_terms)
      multiplier.with_col_terms([&](const ColTerms &terms) { sums.apply(terms, warp / 4); });
    ends.template write<Element>(launch, p, notice, warp, sums);
  });
}

/* ---- The block ---- */

template <class Element, class Ends>
DEVICE void run_fp8_sm90(const covey_quantized_launch &launch, const Ends &ends) {
  static_assert(LOADERS == CONSUMERS, "each loader brings one box of weights");
  constexpr int PRODUCER_REGISTERS = 40, CONSUMER_REGISTERS = 232;
  Shared &shared = block_memory();
  shared.init(1 + LOADERS + CONSUMER_WARPS);
  if (threadIdx.x < SCALE_SLOTS) {
    ptx::mbarrier_init(&shared.scales_full[threadIdx.x], 2 * 32); /* Copies and stores. */
    ptx::mbarrier_init(&shared.scales_empty[threadIdx.x], WARP_ARRIVALS * CONSUMER_WARPS);
  }
  if (threadIdx.x < STAGES) {
    ptx::mbarrier_init(&shared.full[threadIdx.x], LOADERS * (1 + 32)); /* TMA, and the lanes. */
    ptx::mbarrier_init(&shared.empty[threadIdx.x], WARP_ARRIVALS * CONSUMER_WARPS);
    ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
  }
  if (threadIdx.x == 32) prefetch_tensor_map(covey_weights_map_of(&launch, 0));
  __syncthreads();
  if (!may_start<COVEY_FP8_WIDE_THREADS>(launch)) return;

  const int warp = warp_index();
  if (warp > 0) begin_launch(false);
  if (warp < 4) {
    shrink_registers<PRODUCER_REGISTERS>();
    if (warp == 0) {
      Scheduler<Ends>{launch, ends}.run();
    } else if (warp == 1) {
      ScaleBringer<Ends>(launch, ends).run();
    } else {
      load(launch, ends, warp - 2);
    }
  } else {
    grow_registers<CONSUMER_REGISTERS>();
    consume<Element>(launch, ends, warp - 4);
  }
}
