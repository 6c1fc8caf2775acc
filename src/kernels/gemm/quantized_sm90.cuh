/* Products by a quantised B on Hopper, where B is a checkpoint's weights, transposed.
 *
 * A block is persistent. The weights are wgmma's A, and the rows of the product's A are its N. Each
 * of four consumer warpgroups decodes a band of 64 columns of B into registers, and waits for its
 * own product while the other three decode. Where tiles are few, two or four of them share a band's
 * K instead. Of the other four warps, one finds tiles, one loads the stages, and two put the rows
 * of A into the order in which the weights are decoded.
 *
 * `Ends` says where the rows of A come from and what becomes of the sums: see quantized_sm90.cu. */
#pragma once

#include "kernels/common/barrier.cuh"
#include "kernels/common/launch_order.cuh"
#include "kernels/common/second_level.cuh"
#include "kernels/common/sm90_ptx.cuh"
#include "kernels/common/wgmma.cuh"
#include "kernels/gemm/quantized_launch.cuh"
#include "kernels/gemm/quantized_sm90_decode.cuh"

/* ---- Shared memory ---- */

constexpr int BAND = COVEY_BAND_COLS, STEP = COVEY_WIDE_STEP, MOST_ROWS = COVEY_WIDE_ROWS;
constexpr int WARPGROUPS = COVEY_WIDE_WARPGROUPS, CONSUMER_WARPS = 4 * WARPGROUPS, PERMUTERS = 2;
constexpr int NOTICES = 4;
/* Sums leave 16 rows at a time. A row has two runs of 32, apart by what avoids bank conflicts. */
constexpr int STAGED_ROWS = 16, SECOND_RUN = 36, STAGED_PITCH = 68;

/* A tile. It has no rows after the last, and no K if it is of the rows that no group covers. */
struct Notice {
  int32_t product, group, first_row, rows, col, k;
  const char *lines[MOST_ROWS]; /* Where its rows of A start. */
};

/* The stages follow. Each has a box of weights for each warpgroup, and then two panels of A, which
 * hold 64 of K each, for each part of K. */
struct alignas(1024) Shared {
  alignas(16) f32 staged[WARPGROUPS][STAGED_ROWS][STAGED_PITCH];
  Notice notices[NOTICES];
  uint64_t posted[NOTICES], taken[NOTICES];
  uint64_t landed[COVEY_MOST_WIDE_STAGES]; /* The loads have arrived. */
  uint64_t full[COVEY_MOST_WIDE_STAGES];   /* A has been permuted. */
  uint64_t empty[COVEY_MOST_WIDE_STAGES];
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

  DEVICE void advance() {
    address += shape.stage_bytes;
    if (++stage == shape.stages)
      stage = 0, phase ^= 1, address = shared_address(&block_memory() + 1);
  }
};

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

/* ---- Scheduler ---- */

template <class Ends>
struct Scheduler {
  const covey_quantized_launch &launch;
  const Ends &ends;
  Ring<NOTICES> ring = {};

  /* One loop finds the tiles of lists and of batches, which the host has numbered, and another
   * those of groups with offsets, 32 groups at a time. */
  DEVICE void run() {
    const covey_quantized_product *products = covey_products_of(&launch);
    uint32_t job = blockIdx.x;
    if (launch.cut == COVEY_CUT_NONE) {
#pragma unroll 1
      for (; job < launch.jobs; job += gridDim.x) {
        const covey_quantized_product &p = product_of_job(launch, job);
        const uint32_t own = job - p.first_job, in_group = p.row_slots * p.col_slots;
        post(p, own / in_group, 0, p.m, own % in_group);
      }
    } else {
      int64_t reached = 0;
#pragma unroll 1
      for (int first = 0; first <= launch.offsets.count; first += 32) {
        const covey_group own = clamp_groups(given_end(launch.offsets, first + lane_index()),
                                             launch.offsets.limit, first, reached);
        reached = from_lane(own.end, 31);
        const bool is_left = launch.accumulates && own.index >= launch.offsets.count;
        const uint32_t start = own.start, rows = is_left ? 0 : own.end - own.start;
        const uint32_t jobs = row_tiles(rows) * products->col_slots, end = running_sum(jobs);
        const uint32_t all = from_lane(end, 31);
#pragma unroll 1
        for (; job < all; job += gridDim.x) {
          const int lane = __popc(__ballot_sync(ALL_LANES, end <= job));
          post(*products, first + lane, from_lane(start, lane), from_lane(rows, lane),
               job - from_lane(end - jobs, lane));
        }
        job -= all;
      }
    }
    next_notice().rows = 0;
    publish();
  }

private:
  /* Tiles that run together share so many tiles of A's rows, which lets L2 hold both operands. */
  static constexpr uint32_t ROW_TILES_TOGETHER = 16;

  DEVICE uint32_t row_tiles(uint32_t rows) const {
    return (rows + launch.wide.rows - 1) / launch.wide.rows;
  }

  DEVICE Notice &next_notice() const {
    wait(&block_memory().taken[ring.stage()], ring.phase() ^ 1);
    return block_memory().notices[ring.stage()];
  }

  DEVICE void publish() { ptx::mbarrier_arrive(&block_memory().posted[ring.take().stage()]); }

  /* Of a group that has `rows` rows from `start` on, which its tiles share about evenly. */
  DEVICE void post(const covey_quantized_product &p, int32_t group, uint32_t start, uint32_t rows,
                   uint32_t job) {
    const uint32_t tiles = row_tiles(rows), each = ((rows + tiles - 1) / tiles + 15) / 16 * 16;
    const uint32_t in_strip = ROW_TILES_TOGETHER * p.col_slots, own = job % in_strip;
    const uint32_t strip = job / in_strip * ROW_TILES_TOGETHER;
    const uint32_t height = min(ROW_TILES_TOGETHER, tiles - strip);
    const uint32_t skipped = (strip + own % height) * each, count = min(each, rows - skipped);
    const int32_t cols = covey_wide_tile_cols(&launch.wide), col = own / height * cols;
    const int32_t k = group < launch.offsets.count ? p.k : 0;
    Notice &notice = next_notice();
    if (lane_index() == 0) {
      notice.product = &p - covey_products_of(&launch), notice.group = group;
      notice.first_row = start + skipped, notice.rows = count, notice.col = col, notice.k = k;
    }
#pragma unroll
    for (uint32_t line = lane_index(); line < MOST_ROWS; line += 32) {
      if (line >= count || k == 0) break;
      notice.lines[line] = static_cast<const char *>(covey_element_of(
          p.a, COVEY_F16, group * launch.strides.a, ends.row_of_a(start + skipped + line), 0));
    }
    publish();
    if (k > 0) prefetch_scales(p, group, col, cols);
    __syncwarp();
  }

  /* The consumers ask for a scale only one stage ahead, which is too late for main memory. */
  DEVICE void prefetch_scales(const covey_quantized_product &p, int32_t group, int32_t col,
                              int32_t cols) const {
    const covey_scale_grid &grid = p.b.scales;
    const int32_t last = covey_block_of(grid.rows, p.k - 1);
    const int32_t in_sector = 32 / covey_scale_size(grid.type);
    const int32_t apart = grid.row_bytes == covey_scale_size(grid.type) ? in_sector : 1;
#pragma unroll 1
    for (int at = lane_index(); at < cols; at += 32) {
      const int32_t own = min(ends.col_of_b(col + at / BAND * BAND, at % BAND), p.n - 1);
      const char *first = covey_scale_address(&grid, group, 0, own);
#pragma unroll 1
      for (int32_t block = 0; block <= last; block += apart)
        prefetch_to_l2(first + block * grid.row_bytes);
    }
  }
};

/* ---- Loader ---- */

/* Where a line's piece of 16 bytes lands in its panel. The permuters' loads then meet no bank
 * twice. */
DEVICE uint32_t landing_place(uint32_t line, uint32_t piece) {
  return 128 * line + 16 * (piece % 8 ^ line % 2 ^ piece / 8 * 2);
}

/* TMA brings the weights. It cannot gather, so the lanes copy A, eight to a line of a panel. */
template <class Ends>
DEVICE void load(const covey_quantized_launch &launch, const Ends &ends) {
  Shared &shared = block_memory();
  const int parts = launch.wide.k_parts, first_line = lane_index() / 8, piece = lane_index() % 8;
  StageRing ring = {launch.wide};
  for_each_notice([&](const Notice &notice) {
    const int end = warp_uniform(notice.k), rows = warp_uniform(notice.rows);
    const int product = warp_uniform(notice.product), col = warp_uniform(notice.col);
    const int group = launch.strides.b ? warp_uniform(notice.group) : 0;
    const int pairs = covey_products_of(&launch)[product].b.pairs_rows;
    const uint32_t box_bytes = BAND / 2 * STEP >> pairs;
    const void *map = covey_weights_map_of(&launch, product);
#pragma unroll 1
    for (int k = 0; k < end; k += STEP * parts, ring.advance()) {
      uint64_t *landed = &shared.landed[ring.stage];
      wait(&shared.empty[ring.stage], ring.phase ^ 1);
      if (elect_one_lane()) {
        expect_bytes(landed, 2 * WARPGROUPS * box_bytes);
#pragma unroll 1
        for (int user = 0; user < WARPGROUPS; ++user) {
          const int band_col = col + BAND * (user >> parts / 2), part = user & (parts - 1);
#pragma unroll
          for (int half = 0; half < 2; ++half) {
            const int32_t corner[3] = {(k + STEP * part) >> pairs,
                                       ends.col_of_b(band_col, half * BAND / 2), group};
            void *box = __cvta_shared_to_generic(ring.weights() + (2 * user + half) * box_bytes);
            ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, box, map, corner,
                                      landed);
          }
        }
      }
#pragma unroll 1
      for (int part = 0; part < parts; ++part) {
        const int own = k + STEP * part + 8 * piece;
        const uint32_t low = ring.panel(2 * part) + landing_place(first_line, piece);
        const uint32_t high = ring.panel(2 * part + 1) + landing_place(first_line, 8 + piece);
#pragma unroll 4
        for (int line = 0; line < rows - first_line; line += 4) {
          const char *from = notice.lines[first_line + line] + 2 * static_cast<uint32_t>(own);
          copy_async_if<16>(own < end, low + 128 * line, from);
          copy_async_if<16>(own + STEP / 2 < end, high + 128 * line, from + STEP);
        }
      }
      ptx::cp_async_mbarrier_arrive_noinc(landed);
      __syncwarp();
    }
  });
  commit_copies();
  wait_for_copies<0>(); /* This thread must outlive its copies. */
}

/* ---- Permuters ---- */

/* Eight lines of two panels, in place. wgmma's slices take two elements and two more from each of
 * four lanes, where a lane has decoded 32 neighbours. So a lane loads just those of one line, and
 * stores their pairs as its parts of 8 by 8 matrices. */
DEVICE void permute_lines(uint32_t lines, uint32_t panel_bytes) {
  const uint32_t lane = lane_index(), first = lane % 4 * 4;
  uint4 pieces[4];
#pragma unroll
  for (uint32_t at = 0; at < 4; ++at)
    pieces[at] =
        load_shared<uint4>(lines + first / 8 * panel_bytes + landing_place(lane / 4, first + at));
  __syncwarp();
#pragma unroll
  for (uint32_t at = 0; at < 4; ++at) {
    const uint4 own = pieces[at];
    const uint32_t pairs[4] = {__byte_perm(own.x, own.z, 0x5410), __byte_perm(own.x, own.z, 0x7632),
                               __byte_perm(own.y, own.w, 0x5410),
                               __byte_perm(own.y, own.w, 0x7632)};
    const uint32_t line = lane % 8, chunk = at % 2 * 4 + lane / 8;
    store_matrices<false>(lines + at / 2 * panel_bytes + 128 * line + 16 * (chunk ^ line), pairs);
  }
}

DEVICE void permute(const covey_quantized_launch &launch, int warp) {
  Shared &shared = block_memory();
  const int parts = launch.wide.k_parts;
  StageRing ring = {launch.wide};
  for_each_notice([&](const Notice &notice) {
    const int eights = warp_uniform(notice.rows + 7) >> 3;
#pragma unroll 1
    for (int left = warp_uniform(notice.k); left > 0; left -= STEP * parts, ring.advance()) {
      wait(&shared.landed[ring.stage], ring.phase);
#pragma unroll 1
      for (int at = warp; at < eights * parts; at += PERMUTERS)
        permute_lines(ring.panel(2 * (at & (parts - 1))) + 8 * 128 * (at >> parts / 2),
                      128 * launch.wide.rows);
      ptx::fence_proxy_async(ptx::space_shared); /* wgmma reads through the async proxy. */
      __syncwarp();
      release(&shared.full[ring.stage]);
    }
  });
}

/* ---- Consumers ---- */

constexpr int ACCUMS = MOST_ROWS / 2;

/* Finds the width for `rows` among those from LEAST to MOST. Nothing is left in flight, which is
 * what lets one loop serve them all. */
template <class Element, int LEAST, int MOST>
DEVICE void multiply_panel(f32 *accum, const WeightFragments &weights, uint64_t panel, int rows,
                           bool keep_accum) {
  constexpr int MIDDLE = LEAST == 16 ? 16 : (LEAST + MOST) / 32 * 16;
  if constexpr (LEAST == MOST) {
    wgmma_fence();
#pragma unroll
    for (int slice = 0; slice < 4; ++slice) {
      /* In 32 bits, since nothing carries. */
      const uint64_t own = panel >> 32 << 32 | (static_cast<uint32_t>(panel) + 2 * slice);
      wgmma_from_registers<Element, MOST, true>(accum, weights[slice], own,
                                                keep_accum || slice > 0);
    }
    wgmma_commit();
    wgmma_wait<0>();
    pin_registers<MOST / 2>(accum);
  } else if (rows <= MIDDLE) {
    multiply_panel<Element, LEAST, MIDDLE>(accum, weights, panel, rows, keep_accum);
  } else {
    multiply_panel<Element, MIDDLE + 16, MOST>(accum, weights, panel, rows, keep_accum);
  }
}

/* A warp's part in one tile. */
template <class Element, class Ends>
struct Consumer {
  /* Stages whose sums stay in one level: 4,096 terms, as in the generic kernel. */
  static constexpr int STAGES_IN_SPAN = 32;
  const covey_quantized_launch &launch;
  const Ends &ends;
  const covey_quantized_product &p;
  const Notice &notice;
  const int warp;

  DEVICE int parts() const { return launch.wide.k_parts; }
  DEVICE int part() const { return warp / 4 & (parts() - 1); }
  DEVICE int band() const { return warp / 4 >> parts() / 2; }
  DEVICE int32_t band_col() const { return warp_uniform(notice.col) + BAND * band(); }

  /* Of the band's 64 lines of weights, a lane has two. */
  DEVICE int line_at(int which) const { return warp % 4 * 16 + lane_index() / 4 + 8 * which; }

  /* Columns past the end repeat the last, and their sums are dropped. */
  DEVICE int32_t col_at(int which) const {
    return min(ends.col_of_b(band_col(), line_at(which)), p.n - 1);
  }

  /* Returns whether `accum` has been set. */
  template <covey_element ELEMENT>
  DEVICE bool multiply(f32 *accum, StageRing &ring) const {
    using Decoder = RunDecoder<Element, ELEMENT>;
    constexpr int LINE_BYTES = STEP * covey_element_bits(ELEMENT) / 8;
    Shared &shared = block_memory();
    const int end = warp_uniform(notice.k), rows = warp_uniform(notice.rows);
    const int stride = STEP * parts(), all_stages = (end + stride - 1) >> (7 + parts() / 2);
    const int own_stages =
        band_col() < p.n ? (end - STEP * part() + stride - 1) >> (7 + parts() / 2) : 0;
    const bool has_two_scales = p.b.scales.rows.length % 32 != 0;
    /* Lines of FP8 are swizzled, and 4-bit ones need not be. */
    const uint32_t own_codes =
        (warp / 4 * BAND + line_at(0)) * LINE_BYTES +
        16 * (ELEMENT == COVEY_E4M3 ? lane_index() % 4 * 2 ^ lane_index() / 4 : lane_index() % 4);
    const uint32_t own_panels = warp_uniform(ring.panel(2 * part()) - ring.weights());
    ScaleLoader loader(p.b, notice.group, {col_at(0), col_at(1)});
    SecondLevel<ACCUMS * sizeof(f32)> totals;
    int k = STEP * part() + lane_index() % 4 * 32;
    loader.start_loading(min(k, end - 1));
#pragma unroll 1
    for (int stage = 0; stage < own_stages; ++stage, k += stride, ring.advance()) {
      if (__builtin_expect(stage % STAGES_IN_SPAN == 0, false) && stage > 0)
        totals.template take<ACCUMS, 16>(accum, (rows + 7) / 8 * 4, stage == STAGES_IN_SPAN);
      Decoder decoder;
      AlignedArray<uint32_t, 4> codes[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (half == 0 || has_two_scales) {
          f32 scales[2];
          loader.take(scales);
          loader.start_loading(min(k + (half == 0 && has_two_scales ? 16 : stride), end - 1));
          decoder.set_scales(scales, k >= end);
        }
        if (half == 0) wait(&shared.full[ring.stage], ring.phase);
        const int word = half * Decoder::WORDS % 4;
        if (word == 0) {
#pragma unroll
          for (int which = 0; which < 2; ++which)
            codes[which] = load_shared<AlignedArray<uint32_t, 4>>(
                ring.weights() + (own_codes ^ 16 * half) + 8 * LINE_BYTES * which);
        }
        WeightFragments weights;
        decoder.decode(codes[0].values + word, codes[1].values + word, weights);
        const uint32_t panel = ring.weights() + own_panels + half * 128 * launch.wide.rows;
        multiply_panel<Element, 16, MOST_ROWS>(accum, weights, wgmma_descriptor(panel, 0), rows,
                                               stage > 0 || half > 0);
      }
      release(&shared.empty[ring.stage]);
    }
    if (own_stages > STAGES_IN_SPAN)
      totals.template give_back<ACCUMS, 16>(accum, (rows + 7) / 8 * 4);
    skip(all_stages - own_stages, ring);
    return own_stages > 0;
  }

  /* Passes on the stages that hold nothing for this warpgroup. */
  DEVICE void skip(int stages, StageRing &ring) const {
#pragma unroll 1
    for (; stages > 0; --stages, ring.advance()) {
      wait(&block_memory().full[ring.stage], ring.phase);
      __syncwarp(); /* No lane may still wait for this phase when the stage is filled again. */
      release(&block_memory().empty[ring.stage]);
    }
  }

  DEVICE void sync_band() const {
    asm volatile("bar.sync %0, %1;" ::"r"(1 + band()), "r"(128 * parts()) : "memory");
  }

  /* Going through shared memory adds up the parts of K, and gives a thread eight sums of a row. */
  DEVICE void finish(const f32 *accum, bool has_sums) const {
    if (band_col() >= p.n) return;
    const int rows = warp_uniform(notice.rows), thread = warp % 4 * 32 + lane_index();
    const auto staged = block_memory().staged + warp / 4;
    f32 factors[2] = {}, addends[2] = {}, *places[2];
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      places[which] = (*staged)[lane_index() % 4 * 2] + ends.staged_place(line_at(which));
      if (!has_sums) continue;
      factors[which] = p.alpha * GlobalScale(p.b, notice.group, col_at(which)).of_sums;
      if (part() == 0 && p.bias.data && p.bias.row_stride == 0)
        addends[which] = read_element<f32>(in_group(p.bias, notice.group * launch.strides.bias),
                                           launch.bias_dtype, 0, col_at(which));
    }
    const auto writer = ends.writer(launch, p, notice, band_col(), thread % 8);
#pragma unroll 1
    for (int first = 0; first < rows; first += STAGED_ROWS) {
      sync_band(); /* The rows before have been read. */
      const auto put = [&](auto value_at) {
#pragma unroll
        for (int at = 0; at < STAGED_ROWS / 2; ++at)
          places[at / 2 % 2][(at / 4 * 8 + at % 2) * STAGED_PITCH] = value_at(at, at / 2 % 2);
      };
      if (has_sums) {
        with_constant_row<0, MOST_ROWS>(first, [&](int fixed) {
          put([&](int at, int which) {
            /* NOLINTNEXTLINE(*uninitialized*,*CallAndMessage): unset past the width, never stored
             */
            return fmaf(factors[which], accum[fixed / 2 + at], addends[which]);
          });
        });
      } else {
        put([](int /* at */, int /* which */) { return 0.0F; });
      }
      sync_band();
      if (part() > 0 || first + thread / 8 >= rows) continue;
      using Run = AlignedArray<f32, 4>;
      const auto run_of = [&](int from, int run) {
        return *reinterpret_cast<const Run *>(staged[from][thread / 8] + thread % 8 * 4 +
                                              SECOND_RUN * run);
      };
      Run sums[2] = {run_of(0, 0), run_of(0, 1)};
#pragma unroll 1
      for (int from = 1; from < parts(); ++from) {
        const Run more[2] = {run_of(from, 0), run_of(from, 1)};
#pragma unroll
        for (int at = 0; at < 8; ++at) sums[at / 4].values[at % 4] += more[at / 4].values[at % 4];
      }
      writer.write(first + thread / 8, sums[0].values, sums[1].values);
    }
  }

private:
  /* Calls `work` with `first` as a constant, since registers take only fixed indices. */
  template <int FROM, int END, class Work>
  static DEVICE void with_constant_row(int first, Work work) {
    if constexpr (END - FROM == STAGED_ROWS) {
      work(FROM);
    } else if (first < (FROM + END) / 2) {
      with_constant_row<FROM, (FROM + END) / 2>(first, work);
    } else {
      with_constant_row<(FROM + END) / 2, END>(first, work);
    }
  }
};

template <class Element, class Ends>
DEVICE void consume(const covey_quantized_launch &launch, const Ends &ends, int warp) {
  StageRing ring = {launch.wide};
  for_each_notice([&](const Notice &notice) {
    const covey_quantized_product &p = covey_products_of(&launch)[Ends::product_of(notice)];
    const Consumer<Element, Ends> own = {launch, ends, p, notice, warp};
    f32 accum[ACCUMS];
    bool has_sums = false;
    if (warp_uniform(notice.k) > 0) {
      with_quantized_element(p.b.element, [&](auto element) {
        has_sums = own.template multiply<decltype(element)::value>(accum, ring);
      });
    }
    own.finish(accum, has_sums);
  });
}

/* ---- The block ---- */

template <class Element, class Ends>
DEVICE void run_quantized_sm90(const covey_quantized_launch &launch, const Ends &ends) {
  /* Together what a block of 640 threads starts with. */
  constexpr int PRODUCER_REGISTERS = 32, CONSUMER_REGISTERS = 112;
  Shared &shared = block_memory();
  if (threadIdx.x < NOTICES) {
    ptx::mbarrier_init(&shared.posted[threadIdx.x], 32);
    ptx::mbarrier_init(&shared.taken[threadIdx.x],
                       WARP_ARRIVALS * (1 + PERMUTERS + CONSUMER_WARPS));
  }
  if (threadIdx.x < COVEY_MOST_WIDE_STAGES) {
    ptx::mbarrier_init(&shared.landed[threadIdx.x], 1 + 32); /* TMA, and the lanes' copies. */
    ptx::mbarrier_init(&shared.full[threadIdx.x], WARP_ARRIVALS * PERMUTERS);
    ptx::mbarrier_init(&shared.empty[threadIdx.x], WARP_ARRIVALS * CONSUMER_WARPS);
    ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
  }
  if (threadIdx.x == 32) prefetch_tensor_map(covey_weights_map_of(&launch, 0));
  __syncthreads();
  begin_launch(false);
  if (launch.offsets.ends && !block_passes_check<COVEY_WIDE_THREADS>(QuantizedCheck{launch}))
    return;

  const int warp = warp_index();
  if (warp < 4) {
    shrink_registers<PRODUCER_REGISTERS>();
    if (warp == 0) {
      Scheduler<Ends>{launch, ends}.run();
    } else if (warp == 1) {
      load(launch, ends);
    } else {
      permute(launch, warp - 2);
    }
  } else {
    grow_registers<CONSUMER_REGISTERS>();
    consume<Element>(launch, ends, warp - 4);
  }
}
