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

#include "kernels/common/launch_order.cuh"
#include "kernels/common/second_level.cuh"
#include "kernels/common/wgmma.cuh"
#include "kernels/gemm/quantized_sm90_epilogue.cuh"
#include "kernels/gemm/wide_scheduler.cuh"

/* ---- Loader ---- */

/* Where a line's piece of 16 bytes lands in its panel. The permuters' loads then meet no bank
 * twice. */
DEVICE uint32_t landing_place(uint32_t line, uint32_t piece) {
  return 128 * line + 16 * (piece % 8 ^ line % 2 ^ piece / 8 * 2);
}

/* Eight lanes copy a line of each of two panels, and then the line four further on. */
struct LineCopier {
  const char *first_row;
  int32_t pitch;
  uint32_t low, high;
  bool has_low, has_high;

  /* Sixteen lines at a time. */
  DEVICE void copy(const int32_t *rows, int count) const {
#pragma unroll 1
    for (int first = 0; first < count; first += 16) {
      const auto own = *reinterpret_cast<const AlignedArray<int32_t, 4> *>(rows + first / 4);
#pragma unroll
      for (int at = 0; at < 4; ++at) {
        const char *from = stepped(first_row, pitch, own.values[at]);
        copy_async_if<16>(has_low, low + 128 * (first + 4 * at), from);
        copy_async_if<16>(has_high, high + 128 * (first + 4 * at), from + 128);
      }
    }
  }
};

/* TMA brings the weights. It cannot gather, so the lanes copy A. */
template <class Ends>
DEVICE void load(const covey_quantized_launch &launch, const Ends &ends) {
  Shared &shared = block_memory();
  const int parts = 1 << launch.wide.k_shift, first_line = lane_index() / 8,
            piece = lane_index() % 8;
  const uint32_t box_cols = covey_wide_tile_cols(&launch.wide) / 2;
  StageRing ring = {launch.wide};
  begin_launch(false);
  for_each_notice([&](const Notice &notice) {
    const int end = warp_uniform(notice.k), rows = warp_uniform(notice.rows);
    const int product = Ends::product_of(notice), col = warp_uniform(notice.col);
    const int group = warp_uniform(notice.group);
    const covey_quantized_product &p = covey_products_of(&launch)[product];
    const char *a = static_cast<const char *>(p.a.data) + group * launch.strides.a + 16 * piece;
    const int pairs = p.b.pairs_rows;
    const uint32_t box_bytes = box_cols * STEP >> pairs;
    const void *map = covey_weights_map_of(&launch, product);
    const uint64_t policy = cache_policy(notice.is_read_once);
#pragma unroll 1
    for (int k = 0; k < end; ring.advance()) {
      uint64_t *landed = &shared.landed[ring.stage];
      wait(&shared.empty[ring.stage], ring.phase ^ 1);
#pragma unroll 1
      for (int part = 0; part < parts; ++part, k += STEP) {
        if (elect_one_lane()) {
          expect_bytes(landed, 2 * box_bytes);
#pragma unroll
          for (int box = 0; box < 2; ++box)
            load_box(ring.weights() + (2 * part + box) * box_bytes, map,
                     {k >> pairs, ends.first_col_of_box(col, box, box_cols),
                      launch.strides.b ? group : 0},
                     landed, policy);
        }
        LineCopier{a + 2 * static_cast<uint32_t>(k),
                   2 * static_cast<int32_t>(p.a.row_stride),
                   ring.panel(2 * part) + landing_place(first_line, piece),
                   ring.panel(2 * part + 1) + landing_place(first_line, 8 + piece),
                   k + 8 * piece < end,
                   k + 8 * piece + STEP / 2 < end}
            .copy(shared.rows_of_a[&notice - shared.notices][first_line], rows);
      }
      ptx::cp_async_mbarrier_arrive_noinc(landed);
    }
  });
  commit_copies();
  wait_for_copies<0>(); /* This thread must outlive its copies. */
}

/* ---- Permuters ---- */

/* Eight lines of two panels, in place. Each of wgmma's slices takes two pairs from each of four
 * lanes, which have each decoded 32 neighbours. So a lane loads just those of one line, from the
 * four pieces that start at `from`, and stores their pairs as its parts of 8 by 8 matrices. */
DEVICE void permute_lines(uint32_t from, uint32_t to, uint32_t panel_bytes) {
  uint4 pieces[4];
#pragma unroll
  for (uint32_t at = 0; at < 4; ++at) pieces[at] = load_shared<uint4>(from ^ 16 * at);
  __syncwarp();
#pragma unroll
  for (uint32_t at = 0; at < 4; ++at) {
    uint32_t pairs[4];
    pair_like_weights(pieces[at], pairs);
    store_matrices<false>((to ^ at % 2 * 64) + at / 2 * panel_bytes, pairs);
  }
}

DEVICE void permute(const covey_quantized_launch &launch, int warp) {
  constexpr int EIGHT_LINES = 8 * 128;
  Shared &shared = block_memory();
  const uint32_t lane = lane_index(), panel_bytes = 128 * launch.wide.rows;
  const uint32_t from = lane % 4 / 2 * panel_bytes + landing_place(lane / 4, lane % 4 * 4);
  const uint32_t to = 128 * (lane % 8) + 16 * (lane / 8 ^ lane % 8);
  const int parts = 1 << launch.wide.k_shift;
  StageRing ring = {launch.wide};
  for_each_notice([&](const Notice &notice) {
    const int eights = warp_uniform(notice.rows + 7) >> 3;
#pragma unroll 1
    for (int left = warp_uniform(notice.k); left > 0; left -= STEP * parts, ring.advance()) {
      wait(&shared.landed[ring.stage], ring.phase);
#pragma unroll 1
      for (int at = warp; at < eights * parts; at += PERMUTERS) {
        const uint32_t lines =
            ring.panel(2 * (at & (parts - 1))) + EIGHT_LINES * (at >> launch.wide.k_shift);
        permute_lines(lines + from, lines + to, panel_bytes);
      }
      ptx::fence_proxy_async(ptx::space_shared); /* wgmma reads through the async proxy. */
      __syncwarp();
      release(&shared.full[ring.stage]);
    }
  });
}

/* ---- Consumers ---- */

/* Up to so many rows, the registers hold a whole stage's weights. Taller tiles take it in halves.
 */
constexpr int THIN_ROWS = 64;

/* Finds the width for `rows` among those from LEAST to MOST. Nothing is left in flight, which is
 * what lets one loop serve them all. Descriptors count 16 bytes. */
template <class Element, int LEAST, int MOST, int PANELS>
DEVICE void multiply_panels(f32 *accum, const WeightFragments (&weights)[PANELS], uint64_t first,
                            uint32_t apart, int rows, bool keep_accum) {
  constexpr int MIDDLE = LEAST == 16 ? 16 : (LEAST + MOST) / 32 * 16;
  if constexpr (LEAST == MOST) {
    wgmma_fence();
#pragma unroll
    for (int slice = 0; slice < 4 * PANELS; ++slice) {
      /* In 32 bits, since nothing carries. */
      const uint32_t low = static_cast<uint32_t>(first) + slice / 4 * apart + slice % 4 * 2;
      wgmma_from_registers<Element, MOST, true>(accum, weights[slice / 4][slice % 4],
                                                first >> 32 << 32 | low, keep_accum || slice > 0);
    }
    wgmma_commit();
    wgmma_wait<0>();
    pin_registers<MOST / 2>(accum);
  } else if (rows <= MIDDLE) {
    multiply_panels<Element, LEAST, MIDDLE>(accum, weights, first, apart, rows, keep_accum);
  } else {
    multiply_panels<Element, MIDDLE + 16, MOST>(accum, weights, first, apart, rows, keep_accum);
  }
}

/* For up to eight rows, with the same layout of sums. Unlike wgmma, it makes no warp wait for its
 * warpgroup. Each panel has its own sums, so that the two overlap. */
template <class Element>
DEVICE void multiply_eight_rows(f32 *accum, const WeightFragments (&weights)[2], uint32_t own_line,
                                uint32_t panel_bytes, bool keep_accum) {
  f32 sums[2][4] = {};
#pragma unroll
  for (int at = 0; at < 4; ++at) {
    const int panel = at % 2, slice = at / 2 * 2;
    uint32_t pairs[4];
    load_matrices<false>(pairs, (own_line ^ 32 * slice) + panel * panel_bytes);
    mma_16x8x16<Element>(sums[panel], weights[panel][slice], pairs[0], pairs[1]);
    mma_16x8x16<Element>(sums[panel], weights[panel][slice + 1], pairs[2], pairs[3]);
  }
#pragma unroll
  for (int at = 0; at < 4; ++at)
    accum[at] = (keep_accum ? accum[at] : 0) + (sums[0][at] + sums[1][at]);
}

/* How a tile's lines of weights are dealt out. Warp w of a part's has the eight from `step` w on,
 * and eight more that lie so many lines and columns further. */
struct LineDeal {
  uint32_t step, lines_apart, cols_apart;
};

/* A warp's part in one tile. */
template <class Element, class Ends>
struct Consumer {
  /* Stages whose sums stay in one level: 4,096 terms, as in the generic kernel. */
  static constexpr int STAGES_IN_SPAN = 32;
  using Totals = SecondLevel<ACCUMS * sizeof(f32)>;
  const covey_quantized_launch &launch;
  const Ends &ends;
  const covey_quantized_product &p;
  const Notice &notice;
  const uint32_t warp;

  DEVICE void run(StageRing &ring) const {
    const int stages = warp_uniform(notice.own_stages[warp / 4]), rows = warp_uniform(notice.rows);
    f32 accum[ACCUMS];
    Totals totals;
    if (stages <= 0) {
      clear(accum, 0);
    } else if (rows <= THIN_ROWS && p.format <= COVEY_LINES_FP8) {
      multiply<THIN_ROWS>(accum, ring, stages, totals);
    } else {
      multiply<MOST_ROWS>(accum, ring, stages, totals);
    }
    skip(warp_uniform(notice.stages) - max(stages, 0), ring);
    if (stages < 0) return;
    if (parts() > 1) add_parts(accum, rows, warp, parts());
    if (part() == 0) finish(accum, rows);
  }

private:
  DEVICE uint32_t parts() const { return 1U << launch.wide.k_shift; }
  DEVICE uint32_t part() const { return warp / 4 & (parts() - 1); }
  DEVICE uint32_t box_cols() const { return covey_wide_tile_cols(&launch.wide) / 2; }
  /* Among the warps of its part. */
  DEVICE uint32_t slot() const { return (warp / 4 >> launch.wide.k_shift) * 4 + warp % 4; }

  DEVICE uint32_t first_line(uint32_t lane) const {
    return ends.deal(box_cols()).step * slot() + lane / 4;
  }

  /* Of the lane's two. Those past the end repeat the last, and their sums are dropped. */
  DEVICE void find_cols(uint32_t lane, uint32_t (&cols)[2]) const {
    const uint32_t first = ends.first_col_of_box(notice.col, 0, box_cols()) + first_line(lane);
    cols[0] = min(first, p.n - 1U),
    cols[1] = min(first + ends.deal(box_cols()).cols_apart, p.n - 1U);
  }

  static DEVICE void clear(f32 *accum, int first) {
#pragma unroll
    for (int at = first; at < ACCUMS; ++at) accum[at] = 0;
  }

  /* The stages from `first` up to `end`, for a tile of LEAST to MOST rows. */
  template <covey_line_format FORMAT, int LEAST, int MOST>
  DEVICE void multiply_span(f32 *accum, StageRing &ring, int first, int end) const {
    using Decoder = LineDecoder<Element, FORMAT>;
    constexpr int PANELS = MOST <= THIN_ROWS ? 2 : 1, LINE_BYTES = 32 * Decoder::WORDS;
    constexpr int PIECES = Decoder::WORDS / 2; /* Of a lane's line. FP8's lines are swizzled. */
    Shared &shared = block_memory();
    const int rows = warp_uniform(notice.rows), stride = STEP * parts();
    const uint32_t lane = thread_index() % 32, panel_bytes = 128 * launch.wide.rows;
    uint32_t cols[2];
    find_cols(lane, cols);
    Decoder decoder(p.b, notice.group, warp_uniform(notice.scales), cols, p.k);
    int k = first * stride + STEP * part() + lane % 4 * 32;
    decoder.load_scales(k);
    const uint32_t own_codes = (2 * box_cols() * part() + first_line(lane)) * LINE_BYTES +
                               16 * (PIECES == 2 ? lane % 4 * 2 ^ lane / 4 : lane % 4);
    const uint32_t codes_apart = ends.deal(box_cols()).lines_apart * LINE_BYTES;
    const uint32_t own_panels = warp_uniform(ring.panel(2 * part()) - ring.weights());
    const uint32_t own_line = own_panels + 128 * (lane % 8) + 16 * (lane / 8 ^ lane % 8);
#pragma unroll 1
    for (int stage = first; stage < end; ++stage, k += stride, ring.advance()) {
      decoder.use_scales(k);
      decoder.load_scales(k + stride);
      wait(&shared.full[ring.stage], ring.phase);
      typename Decoder::Codes codes;
#pragma unroll
      for (int half = 0; half < 2; half += PANELS) {
#pragma unroll
        for (int piece = half; piece < min(half + PANELS, PIECES); ++piece) {
#pragma unroll
          for (int line = 0; line < 2; ++line) {
            const auto run = load_shared<AlignedArray<uint32_t, 4>>(
                ring.weights() + codes_apart * line + (own_codes ^ 16 * piece));
            memcpy(codes[line].values + 4 * piece, &run, sizeof run);
          }
        }
        WeightFragments weights[PANELS];
        decoder.template decode<PANELS>(codes, half, weights);
        if constexpr (PANELS == 2) {
          if (rows <= 8) {
            multiply_eight_rows<Element>(accum, weights, ring.weights() + own_line, panel_bytes,
                                         stage > 0);
            break;
          }
        }
        multiply_panels<Element, LEAST, MOST>(
            accum, weights, wgmma_descriptor(ring.weights() + own_panels + half * panel_bytes, 0),
            panel_bytes / 16, rows, stage > 0 || half > 0);
      }
      __syncwarp();
      release(&shared.empty[ring.stage]);
    }
  }

  /* The less usual formats have one loop for all tiles, which keeps the code small. */
  template <int MOST>
  DEVICE void multiply(f32 *accum, StageRing &ring, int stages, Totals &totals) const {
    constexpr covey_line_format LAST = MOST == THIN_ROWS ? COVEY_LINES_FP8 : COVEY_LINES_OTHER_INT4;
    const auto used = [&] { return (warp_uniform(notice.rows) + 7) >> 3 << 2; };
#pragma unroll 1
    for (int first = 0;; first += STAGES_IN_SPAN) {
      with_format<LAST>(p.format, [&](auto format) __attribute__((always_inline)) {
        constexpr covey_line_format FORMAT = decltype(format)::value;
        constexpr int LEAST = MOST == THIN_ROWS || FORMAT > COVEY_LINES_FP8 ? 16 : THIN_ROWS + 16;
        multiply_span<FORMAT, LEAST, MOST>(accum, ring, first, min(first + STAGES_IN_SPAN, stages));
      });
      if (__builtin_expect(first + STAGES_IN_SPAN >= stages, true)) break;
      totals.template take<MOST / 2, 16>(accum, used(), first == 0);
    }
    if (stages > STAGES_IN_SPAN) totals.template give_back<MOST / 2, 16>(accum, used());
    clear(accum, MOST / 2); /* Left unset, these would keep their registers through the loop. */
  }

  /* Passes on the stages that hold nothing for this warpgroup. */
  static DEVICE void skip(int stages, StageRing &ring) {
#pragma unroll 1
    for (; stages > 0; --stages, ring.advance()) {
      wait(&block_memory().full[ring.stage], ring.phase);
      __syncwarp(); /* No lane may still wait for this phase when the stage is filled again. */
      release(&block_memory().empty[ring.stage]);
    }
  }

  DEVICE void finish(const f32 *accum, uint32_t rows) const {
    /* An infinite alpha must not meet an empty sum. */
    const bool has_k = warp_uniform(notice.k) > 0;
    const f32 alpha = has_k ? p.alpha : 0;
    WarpSums<Element> sums = {
        accum, rows, shared_address(block_memory().staging[warp]), {alpha, alpha}, {}};
    if (has_k && p.has_col_terms) {
      uint32_t cols[2];
      find_cols(thread_index() % 32, cols);
#pragma unroll
      for (int which = 0; which < 2; ++which) {
        sums.factors[which] *= GlobalScale(p.b, notice.group, cols[which]).of_sums;
        if (!p.bias.data || p.bias.row_stride != 0) continue;
        sums.addends[which] =
            read_element<f32>(in_group(p.bias, notice.group * launch.strides.bias),
                              launch.dtypes.bias, 0, cols[which]);
      }
    }
    ends.write(launch, p, notice, slot(), sums);
  }
};

/* Each launch fetches its code from main memory, which takes microseconds once weights stream past.
 * So while they wait for their first tile, the consumers rehearse on whatever shared memory holds,
 * and write nothing: even bands go through one stage, and odd ones straight to the end. */
template <class Element, class Ends>
DEVICE void consume(const covey_quantized_launch &launch, const Ends &ends, uint32_t warp) {
  Shared &shared = block_memory();
  StageRing ring = {launch.wide, COVEY_MOST_WIDE_STAGES, 1};
  Ring<NOTICES> notices;
  const Notice *notice = &shared.rehearsals[(warp / 4 >> launch.wide.k_shift) % 2];
#pragma unroll 1
  do {
    const covey_quantized_product &p = covey_products_of(&launch)[Ends::product_of(*notice)];
    Consumer<Element, Ends>{launch, ends, p, *notice, warp}.run(ring);
    if (warp_uniform(notice->is_rehearsal)) {
      ring.restart();
      wait_for_previous_kernel();
    } else {
      __syncwarp();
      release(&shared.taken[notices.take().stage()]);
    }
    wait(&shared.posted[notices.stage()], notices.phase());
    notice = &shared.notices[notices.stage()];
  } while (warp_uniform(notice->rows) > 0);
}

/* ---- The block ---- */

/* racecheck would object to reading a stage that is being filled. */
constexpr bool REHEARSES_A_STAGE = WARP_ARRIVALS == 1;

template <class Element, class Ends>
DEVICE void run_quantized_sm90(const covey_quantized_launch &launch, const Ends &ends) {
  /* Together what a block of 640 threads starts with. */
  constexpr int PRODUCER_REGISTERS = 32, CONSUMER_REGISTERS = 112;
  Shared &shared = block_memory();
  shared.init(1 + PERMUTERS + CONSUMER_WARPS);
  if (threadIdx.x < 2) {
    const int32_t stages = threadIdx.x == 0 && REHEARSES_A_STAGE;
    const auto rows = static_cast<int32_t>(launch.wide.likely_rows);
    const char *scales = covey_products_of(&launch)->b.scales.data;
    shared.rehearsals[threadIdx.x] = {
        0,      0,     0,    rows,   0,      STEP, {stages, stages, stages, stages},
        stages, false, true, scales, nullptr};
  }
  if (threadIdx.x <= COVEY_MOST_WIDE_STAGES) {
    ptx::mbarrier_init(&shared.landed[threadIdx.x],
                       (1 << launch.wide.k_shift) + 32); /* TMA, and the lanes. */
    ptx::mbarrier_init(&shared.full[threadIdx.x], WARP_ARRIVALS * PERMUTERS);
    ptx::mbarrier_init(&shared.empty[threadIdx.x], WARP_ARRIVALS * CONSUMER_WARPS);
    ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
  }
  if (threadIdx.x == 32) prefetch_tensor_map(covey_weights_map_of(&launch, 0));
  __syncthreads();
  const int warp = warp_index();
  if (!may_start<COVEY_WIDE_THREADS>(launch)) return;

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
