/* Products of two FP8 operands on Hopper.
 *
 * A block is persistent. The columns of B are wgmma's M and the rows of A its N, so a group's tiles
 * are as tall as it needs. The tensor cores keep only about 14 bits, so a stage's sums start from
 * nothing, and are then scaled and added to sums in f32. Each of two consumer warpgroups does that
 * while the other's product runs. Of the other four warps, one finds tiles, one brings the scales,
 * and two load the stages.
 *
 * `Ends` says where the rows of A come from and what becomes of the sums: see fp8_sm90.cu. */
#pragma once

#include "kernels/common/wgmma.cuh"
#include "kernels/gemm/wide_scheduler.cuh"

constexpr int CONSUMERS = 2, CONSUMER_WARPS = 4 * CONSUMERS, LOADERS = 2, STAGES = 4;
/* A warpgroup's columns. It multiplies them in two waves, which take turns at each eight, so that
 * a warp has WARP_COLS neighbours. */
constexpr int BOX_COLS = 2 * BAND, WARP_COLS = BOX_COLS / 4;
constexpr int SCALE_SLOTS = 4, SLOT_STAGES = 4;

struct Stage {
  char weights[CONSUMERS][BOX_COLS * STEP], rows[MOST_ROWS * STEP];
};

/* For each warpgroup, each row's scale times that of its columns. */
struct alignas(16) StageScales {
  f32 of[CONSUMERS][MOST_ROWS];
  f32 gap[8]; /* It spreads a slot's stages over the banks. */

  /* They lie in the order in which a lane loads four for each 16 rows. */
  static DEVICE uint32_t row_at(uint32_t place) {
    return place / 16 * 16 + place / 2 % 2 * 8 + place / 4 % 4 * 2 + place % 2;
  }
};

struct Shared : NoticeBoard {
  uint64_t full[STAGES], empty[STAGES], scales_full[SCALE_SLOTS], scales_empty[SCALE_SLOTS];
  StageScales scales[SCALE_SLOTS * SLOT_STAGES];
  alignas(1024) char staging[CONSUMER_WARPS][STAGING_BYTES];
  Stage stages[STAGES];
};

static_assert(sizeof(Shared) <= COVEY_SM90_SHARED_BYTES);
static_assert(COVEY_FP8_WIDE_THREADS == 32 * (4 + CONSUMER_WARPS) &&
              CONSUMERS * BOX_COLS == WARPGROUPS * BAND);

DEVICE Shared &block_memory() { return static_cast<Shared &>(notice_board()); }

template <class Ends>
DEVICE bool has_box(const Notice &notice, uint32_t box) {
  return Ends::NEEDS_BOTH_BOXES || notice.own_stages[2 * box] >= 0;
}

/* ---- Producers ---- */

/* TMA brings the weights. It cannot gather, so the lanes copy A: eight of them a row, and the
 * warps take turns at each 16 rows. */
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
    AlignedArray<int32_t, 4> own[TURNS];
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
    for (int k = 0; k < end; k += STEP, a += STEP) {
      wait(&shared.empty[ring.stage()], ring.phase() ^ 1);
      uint64_t *full = &shared.full[ring.stage()];
      Stage &stage = shared.stages[ring.take().stage()];
      if (elect_one_lane()) {
        expect_bytes(full, loads_box ? sizeof stage.weights[0] : 0);
        if (loads_box)
          load_box(shared_address(stage.weights[warp]), covey_weights_map_of(&launch, product),
                   {k, col, launch.strides.b ? group : 0}, full, policy);
      }
      const int lines =
          k + 16 * piece < end ? rows - static_cast<int>(first_line) : 0; /* Zeros follow. */
#pragma unroll
      for (int turn = 0; turn < TURNS; ++turn) {
        if (16 * (LOADERS * turn + warp) >= rows) break;
#pragma unroll
        for (int at = 0; at < 4; ++at) {
          const int line = 16 * LOADERS * turn + 4 * at;
          copy_async_if<16>(line < lines,
                            shared_address(stage.rows) + (place ^ at % 2 * 64) + STEP * line,
                            stepped(a, static_cast<int32_t>(p.a.row_stride), own[turn].values[at]));
        }
      }
      ptx::cp_async_mbarrier_arrive_noinc(full);
    }
  });
  commit_copies();
  wait_for_copies<0>(); /* This thread must outlive its copies. */
}

/* Of the scales at `address_of` each of COUNT. Without a grid they are an f32's 1. */
template <int COUNT, class AddressOf>
DEVICE void load_scale_bits(const covey_scale_grid &grid, uint32_t (&bits)[COUNT],
                            AddressOf address_of) {
  const auto load_as = [&](auto stored) {
#pragma unroll
    for (int at = 0; at < COUNT; ++at)
      bits[at] = opaque(
          uint32_t{*reinterpret_cast<const decltype(stored) *>(in_global_memory(address_of(at)))});
  };
  if (!grid.data) {
#pragma unroll
    for (uint32_t &own : bits) own = __float_as_uint(1);
  } else if (grid.type == COVEY_SCALE_F32) {
    load_as(uint32_t());
  } else if (covey_scale_size(grid.type) == 2) {
    load_as(uint16_t());
  } else {
    load_as(uint8_t());
  }
}

DEVICE covey_scale_type type_of_bits(const covey_scale_grid &grid) {
  return grid.data ? grid.type : COVEY_SCALE_F32;
}

/* The epilogue would otherwise wait for main memory. */
template <class Ends>
DEVICE void prefetch_col_scales(const covey_quantized_product &p, const Ends &ends,
                                const Notice &notice) {
  if (covey_has_scales_along_k(&p) || !p.b.scales.data || notice.k == 0) return;
  const int32_t col =
      ends.first_col_of_box(notice.col, lane_index() / 16, BOX_COLS) + lane_index() % 16 * 8;
  prefetch_to_l2(covey_scale_address(&p.b.scales, notice.group, 0, min(col, p.n - 1)));
}

/* A lane has one of a slot's stages, and every eighth row. */
template <class Ends>
DEVICE void bring_scales(const covey_quantized_launch &launch, const Ends &ends) {
  constexpr int BATCH = 8;
  Shared &shared = block_memory();
  Ring<SCALE_SLOTS> ring;
  for_each_notice([&](const Notice &notice) {
    const covey_quantized_product &p = covey_products_of(&launch)[Ends::product_of(notice)];
    const auto &rows_of_a = shared.rows_of_a[&notice - shared.notices];
    prefetch_col_scales(p, ends, notice);
#pragma unroll 1
    for (int first = 0; first < warp_uniform(notice.k); first += STEP * SLOT_STAGES, ring.take()) {
      const int own_stage = lane_index() % SLOT_STAGES, k = min(first + STEP * own_stage, p.k - 1);
      f32 of_boxes[CONSUMERS] = {1, 1};
      if (covey_has_scales_along_k(&p)) {
        uint32_t bits[CONSUMERS];
        load_scale_bits(p.b.scales, bits, [&](int box) {
          const int32_t col = min(ends.first_col_of_box(notice.col, box, BOX_COLS), p.n - 1);
          return covey_scale_address(&p.b.scales, notice.group, k, col);
        });
        with_conversion(p.b.scales.type, [&](auto value_of) {
          of_boxes[0] = value_of(bits[0]), of_boxes[1] = value_of(bits[1]);
        });
      }
      wait(&shared.scales_empty[ring.stage()], ring.phase() ^ 1);
      const covey_scale_grid &grid = p.a_scales;
      const char *first_scale = opaque(covey_scale_address(&grid, notice.group, 0, k));
      StageScales &to = shared.scales[ring.stage() * SLOT_STAGES + own_stage];
#pragma unroll 1
      for (int done = 0; done < warp_uniform(notice.rows); done += 8 * BATCH) {
        const uint32_t place = done + lane_index() / SLOT_STAGES;
        uint32_t bits[BATCH];
        load_scale_bits(grid, bits, [&](int at) {
          const uint32_t row = min(StageScales::row_at(place + 8 * at), notice.rows - 1U);
          return first_scale + block_of(grid.rows, rows_of_a[row % 4][row / 4]) * grid.row_bytes;
        });
        with_conversion(type_of_bits(grid), [&](auto value_of) {
#pragma unroll
          for (int at = 0; at < CONSUMERS * BATCH; ++at)
            to.of[at % CONSUMERS][place + 8 * (at / CONSUMERS)] =
                value_of(bits[at / CONSUMERS]) * of_boxes[at % CONSUMERS];
        });
      }
      __syncwarp();
      release(&shared.scales_full[ring.stage()]);
    }
  });
}

/* ---- Consumers ---- */

/* A warp's sums. In each wave a lane has two of each eight rows, in two columns. */
struct WarpSums {
  f32 waves[2][ACCUMS];

  /* Among the warp's, for each `which` of the lane's four. */
  static DEVICE uint32_t col_of(int which) { return 8 * which + lane_index() / 4; }

  DEVICE f32 at(int which, int eight, int second) const {
    return waves[which % 2][4 * eight + which / 2 * 2 + second];
  }
};

/* A warp's way through the stages. */
class Multiplier {
public:
  DEVICE explicit Multiplier(uint32_t own_box) : box(own_box) {}

  /* Finds the width for `rows` among those from LEAST to MOST. */
  template <int LEAST = 16, int MOST = MOST_ROWS>
  DEVICE void multiply(int rows, int stages, WarpSums &sums) {
    constexpr int MIDDLE = (LEAST + MOST) / 32 * 16;
    if constexpr (LEAST == MOST) {
      multiply_stages<MOST>(stages, sums);
    } else if (rows <= MIDDLE) {
      multiply<LEAST, MIDDLE>(rows, stages, sums);
    } else {
      multiply<MIDDLE + 16, MOST>(rows, stages, sums);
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

private:
  /* A tile's scales start a new slot. */
  struct Place {
    Ring<STAGES> stage;
    Ring<SCALE_SLOTS * SLOT_STAGES> scales;

    DEVICE Place next() const { return {{stage.count + 1}, {scales.count + 1}}; }
    DEVICE bool starts_slot() const { return scales.count % SLOT_STAGES == 0; }
    DEVICE uint32_t slot() const { return scales.stage() / SLOT_STAGES; }
  };

  const uint32_t box;
  Place place = {};

  DEVICE void wait_for(Place own) const {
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

  /* The other warpgroup's product covers this one's scaling, but little more. So the wait for the
   * next stage comes while this one's last product runs. */
  template <int ROWS>
  DEVICE void multiply_stages(int stages, WarpSums &sums) {
    if (stages > 0) wait_for(place);
#pragma unroll 1
    for (int left = stages; left > 0; --left) {
      add_wave<ROWS>(0, sums, [] {}, [] {});
      add_wave<ROWS>(
          1, sums,
          [&] {
            if (left > 1) wait_for(place.next());
          },
          [&] { release_stage(); });
      move_on(left == 1);
    }
  }

  template <int ROWS, class Meanwhile, class After>
  DEVICE void add_wave(int wave, WarpSums &sums, Meanwhile meanwhile, After after) const {
    /* So many 16s of rows get their scales while the product runs. There are no registers for more.
     */
    constexpr int EARLY = 4;
    using Four = AlignedArray<f32, 4>;
    const Stage &first = block_memory().stages[0];
    const uint64_t a = wgmma_descriptor(shared_address(first.weights[box]), 0, 16 * STEP),
                   b = wgmma_descriptor(shared_address(first.rows), 0);
    /* In 32 bits, since nothing carries. */
    const auto moved = [&](uint64_t descriptor, uint32_t bytes) {
      return descriptor >> 32 << 32 |
             (static_cast<uint32_t>(descriptor) +
              place.stage.stage() * static_cast<uint32_t>(sizeof(Stage) / 16) + bytes / 16);
    };
    f32 products[ROWS / 2];
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < STEP; k += 32)
      wgmma_e4m3<ROWS>(products, moved(a, 8 * STEP * wave + k), moved(b, k), k > 0);
    wgmma_commit();
    meanwhile();
    const auto *scales =
        reinterpret_cast<const Four *>(block_memory().scales[place.scales.stage()].of[box]) +
        threadIdx.x % 4;
    Four factors[ROWS / 16];
#pragma unroll
    for (int at = 0; at < min(EARLY, ROWS / 16); ++at) factors[at] = scales[4 * at];
    wgmma_wait<0>();
    pin_registers<ROWS / 2>(products);
    after();
#pragma unroll
    for (int at = EARLY; at < ROWS / 16; ++at) factors[at] = scales[4 * at];
    f32 *own = sums.waves[wave];
#pragma unroll
    for (int at = 0; at < ROWS / 2; ++at)
      own[at] = fmaf(factors[at / 8].values[at / 4 % 2 * 2 + at % 2], products[at], own[at]);
    pin_registers<ROWS / 2>(own);
  }
};

/* Turns a warp's finished sums round in shared memory, with the terms of their columns. */
template <class Element>
struct StagedSums {
  static constexpr int ROW_BYTES = WARP_COLS * sizeof(Element), ROWS = STAGING_BYTES / ROW_BYTES;
  const WarpSums &sums;
  uint32_t rows, staging;
  f32 factors[4], addends[4];

  /* Where eight columns of a staged row are. Eight rows then meet no bank twice. */
  static DEVICE uint32_t place_of(uint32_t row, uint32_t eight) {
    return ROW_BYTES * row + 16 * (eight ^ row / 2 % 4);
  }

  /* Stages ROWS from `first` on, as Elements. */
  DEVICE void stage(uint32_t first) const {
    const uint32_t own = staging + place_of(lane_index() % 8, lane_index() / 8);
    with_constant_row<ROWS>(first, [&](int fixed) {
#pragma unroll
      for (int row = 0; row < ROWS; row += 8) {
        uint32_t pairs[4];
#pragma unroll
        for (int which = 0; which < 4; ++which)
          pairs[which] = round_pair<Element>(value(which, (fixed + row) / 8, 0),
                                             value(which, (fixed + row) / 8, 1));
        store_matrices<true>(own + ROW_BYTES * row, pairs);
      }
    });
  }

  /* Calls take(row, value) for each sum of the lane's own column of the warp's, in a loop. */
  template <class Take>
  DEVICE void one_by_one(Take take) const {
    constexpr int WIDE_ROWS = ROWS / 2;
    const uint32_t lane = lane_index();
    const auto place = [&](uint32_t row, uint32_t col) {
      return staging + 4 * (WARP_COLS * row + (col ^ row / 2 % 4 * 8));
    };
#pragma unroll 1
    for (uint32_t first = 0; first < rows; first += WIDE_ROWS) {
      with_constant_row<WIDE_ROWS>(first, [&](int fixed) {
#pragma unroll
        for (int at = 0; at < WIDE_ROWS; ++at) {
          const int which = at % 4, eight = at / 8, second = at / 4 % 2;
          store_shared(place(8 * eight + lane % 4 * 2 + second, WarpSums::col_of(which)),
                       value(which, fixed / 8 + eight, second));
        }
      });
      __syncwarp();
#pragma unroll 1
      for (uint32_t row = 0; row < min(rows - first, WIDE_ROWS); ++row)
        take(first + row, load_shared<f32>(place(row, lane)));
      __syncwarp();
    }
  }

private:
  DEVICE f32 value(int which, int eight, int second) const {
    return fmaf(factors[which], sums.at(which, eight, second), addends[which]);
  }
};

template <class Element, class Ends>
DEVICE void finish(const covey_quantized_launch &launch, const Ends &ends, const Notice &notice,
                   uint32_t warp, const WarpSums &sums) {
  const covey_quantized_product &p = covey_products_of(&launch)[Ends::product_of(notice)];
  const bool has_k = warp_uniform(notice.k) > 0;
  const f32 alpha = has_k ? p.alpha : 0; /* An infinite one must not meet an empty sum. */
  StagedSums<Element> staged = {sums,
                                static_cast<uint32_t>(warp_uniform(notice.rows)),
                                shared_address(block_memory().staging[warp]),
                                {alpha, alpha, alpha, alpha},
                                {}};
  if (has_k && p.has_col_terms) {
    const uint32_t first =
        ends.first_col_of_box(notice.col, warp / 4, BOX_COLS) + warp % 4 * WARP_COLS;
    const auto col_of = [&](int which) {
      return static_cast<int32_t>(min(first + WarpSums::col_of(which), p.n - 1U));
    };
    f32 scales[4] = {1, 1, 1, 1};
    if (!covey_has_scales_along_k(&p))
      load_grid(p.b.scales, notice.group, scales,
                [&](int which) { return int2{0, col_of(which)}; });
#pragma unroll
    for (int which = 0; which < 4; ++which) {
      staged.factors[which] *= scales[which];
      if (p.bias.data && p.bias.row_stride == 0)
        staged.addends[which] =
            read_element<f32>(in_group(p.bias, notice.group * launch.strides.bias),
                              launch.dtypes.bias, 0, col_of(which));
    }
  }
  ends.write(launch, p, notice, warp, staged);
}

template <class Element, class Ends>
DEVICE void consume(const covey_quantized_launch &launch, const Ends &ends, uint32_t warp) {
  Multiplier multiplier(warp / 4);
  for_each_notice([&](const Notice &notice) {
    const int stages = warp_uniform(notice.stages);
    if (!warp_uniform(has_box<Ends>(notice, warp / 4))) return multiplier.skip(stages);
    WarpSums sums = {};
    multiplier.multiply(warp_uniform(notice.rows), stages, sums);
    finish<Element>(launch, ends, notice, warp, sums);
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
    ptx::mbarrier_init(&shared.scales_full[threadIdx.x], WARP_ARRIVALS);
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
      bring_scales(launch, ends);
    } else {
      load(launch, ends, warp - 2);
    }
  } else {
    grow_registers<CONSUMER_REGISTERS>();
    consume<Element>(launch, ends, warp - 4);
  }
}
