/* Products of two FP8 operands on Hopper.
 *
 * A block is persistent. The tensor cores keep only about 14 bits, so a stage's products start from
 * nothing, and are then scaled and added to sums in f32. That takes longer than the products do, so
 * there are three consumer warpgroups, each with 64 of the tile's rows. The rows are wgmma's M, so
 * a lane needs only four scales. Of the other four warps, one finds tiles and three fill the
 * stages.
 *
 * `Ends` says where the columns of B lie and what becomes of the sums: see fp8_sm90.cu. */
#pragma once

#include "kernels/common/wgmma.cuh"
#include "kernels/gemm/fp8_sm90_loader.cuh"
#include "kernels/gemm/wide_scheduler.cuh"

/* What each column's finished sum is multiplied by, and what is then added. */
struct ColTerms {
  f32 factors[PASS_COLS], addends[PASS_COLS];
};

static_assert(sizeof(ColTerms) <= STAGING_BYTES);

/* A warp has 16 rows. Of each eight columns a lane has two, in its upper row and then in the one
 * eight below. */
struct WarpSums {
  static constexpr int EIGHTS = PASS_COLS / 8, COUNT = 4 * EIGHTS;
  f32 values[COUNT];

  DEVICE const f32 *two_of(int eight, int half) const { return values + 4 * eight + 2 * half; }

  DEVICE void apply(const ColTerms &terms) {
    using Two = AlignedArray<f32, 2>;
    const uint32_t first = lane_index() % 4 * 2;
#pragma unroll
    for (int eight = 0; eight < EIGHTS; ++eight) {
      const Two factors = *reinterpret_cast<const Two *>(terms.factors + first + 8 * eight),
                addends = *reinterpret_cast<const Two *>(terms.addends + first + 8 * eight);
#pragma unroll
      for (int at = 0; at < 4; ++at) {
        f32 &sum = values[4 * eight + at];
        sum = fmaf(factors.values[at % 2], sum, addends.values[at % 2]);
      }
    }
  }
};

/* A warp's eight rows of 128 bytes, through which its results turn into whole lines. */
struct WarpStaging {
  uint32_t start;

  DEVICE explicit WarpStaging(uint32_t warp)
      : start(shared_address(block_memory().staging[warp])) {}

  /* Of a row's eight pieces. The rows then meet no bank twice. */
  DEVICE uint32_t place_of(uint32_t row, uint32_t piece) const {
    return start + STAGING_BYTES / 8 * row + 16 * (piece ^ row);
  }

  /* word_of(piece) is the lane's quarter of that piece of its row. Calls take(row, piece, its
   * bytes) for two pieces in each lane. */
  template <class WordOf, class Take>
  DEVICE void turn_round(WordOf word_of, Take take) const {
    const uint32_t lane = lane_index(), own = place_of(lane % 8, lane / 8);
#pragma unroll
    for (int at = 0; at < 8; at += 4)
      store_matrices<false>(own ^ 16 * at,
                            {word_of(at), word_of(at + 1), word_of(at + 2), word_of(at + 3)});
    __syncwarp();
    const uint4 upper = load_shared<uint4>(place_of(lane / 8, lane % 8)),
                lower = load_shared<uint4>(place_of(4 + lane / 8, lane % 8));
    __syncwarp();
    take(lane / 8, lane % 8, upper);
    take(4 + lane / 8, lane % 8, lower);
  }
};

/* A warp's way through the stages. */
class Multiplier {
public:
  DEVICE explicit Multiplier(uint32_t warp)
      : own_scales(opaque(shared_address(block_memory().scales[0].of_rows + WARP_ROWS * warp +
                                         lane_index() / 4))),
        a(wgmma_descriptor(shared_address(block_memory().stages[0].rows[warp / 4]), 0)),
        b(wgmma_descriptor(shared_address(block_memory().stages[0].weights), 0)) {}

  /* Every instruction of this loop shows in the kernel's time. */
  DEVICE void multiply(int stages, WarpSums &sums) {
#pragma unroll 1
    for (int left = stages; left > 0; --left) {
      wait(&block_memory().full[place.stage], place.phase);
      f32 products[WarpSums::COUNT], factors[2 * BOXES];
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < STEP; k += 32)
        wgmma_e4m3(products, descriptor(a, k), descriptor(b, k), k > 0);
      wgmma_commit();
      __syncwarp(); /* Or ptxas would wait for the scales between two of the products. */
      const f32 *of_boxes = block_memory().scales[place.of_scales()].of_boxes;
      const uint32_t of_rows = own_scales + place.of_scales() * sizeof(StageScales);
#pragma unroll
      for (int at = 0; at < 2 * BOXES; ++at)
        factors[at] = of_boxes[at / 2] * load_shared<f32>(of_rows + at % 2 * 8 * sizeof(f32));
      pin_registers<2 * BOXES>(factors);
      uint64_t *empty = advance();
      wgmma_wait<0>();
      pin_registers<WarpSums::COUNT>(products);
      release(empty);
#pragma unroll
      for (int at = 0; at < WarpSums::COUNT; ++at)
        sums.values[at] =
            fmaf(factors[at / (BAND / 2) * 2 + at / 2 % 2], products[at], sums.values[at]);
      pin_registers<WarpSums::COUNT>(sums.values);
    }
  }

  /* For a warpgroup whose rows lie beyond the tile's. */
  DEVICE void skip(int stages) {
#pragma unroll 1
    for (int left = stages; left > 0; --left) {
      wait(&block_memory().full[place.stage], place.phase);
      __syncwarp(); /* No lane may still wait for this phase when the stage is filled again. */
      release(advance());
    }
  }

private:
  const uint32_t own_scales; /* The address of the lane's upper row's, in the first stage. */
  uint32_t a, b;             /* The low words of the stage's descriptors, which count 16 bytes. */
  StagePlace place;

  static DEVICE uint64_t descriptor(uint32_t low, int k) {
    return wgmma_descriptor(0, 0) | (low + k / 16);
  }

  /* Returns the barrier that gives the stage back. */
  DEVICE uint64_t *advance() {
    constexpr int APART = sizeof(Stage) / 16;
    uint64_t *empty = &block_memory().empty[place.stage];
    const int step = place.stage == STAGES - 1 ? -(STAGES - 1) * APART : APART;
    a += step, b += step;
    place.advance();
    return empty;
  }
};

/* A warp's part of a tile. */
struct WarpPart {
  uint32_t warp, pass;
  int rows;
};

/* A lane's share of a pass's column terms: every 32nd column. */
template <class Ends>
struct LaneTerms {
  static constexpr int EACH = PASS_COLS / 32;
  const covey_quantized_launch &launch;
  const covey_quantized_product &p;
  const Ends &ends;
  const Notice &notice;
  uint32_t pass;

  /* The epilogue would otherwise wait for main memory. */
  DEVICE void prefetch() const {
#pragma unroll
    for (int at = 0; at < EACH; ++at) {
      if (has_scales())
        prefetch_to_l1(covey_scale_address(&p.b.scales, notice.group, 0, col_of(at)));
      if (has_bias())
        prefetch_to_l1(covey_element_of(p.bias, launch.dtypes.bias,
                                        notice.group * launch.strides.bias, 0, col_of(at)));
    }
  }

  DEVICE void apply(WarpSums &sums, ColTerms &staged) const {
    f32 scales[EACH] = {1, 1, 1, 1};
    if (has_scales())
      load_grid(p.b.scales, notice.group, scales, [&](int at) { return int2{0, col_of(at)}; });
    const covey_input bias =
        has_bias() ? in_group(p.bias, notice.group * launch.strides.bias) : covey_input{};
#pragma unroll
    for (int at = 0; at < EACH; ++at) {
      staged.factors[32 * at + lane_index()] = p.alpha * scales[at];
      staged.addends[32 * at + lane_index()] =
          has_bias() ? read_element<f32>(bias, launch.dtypes.bias, 0, col_of(at)) : 0;
    }
    __syncwarp();
    sums.apply(staged);
    __syncwarp();
  }

private:
  DEVICE bool has_scales() const { return p.b.scales.data && !covey_has_scales_along_k(&p); }
  DEVICE bool has_bias() const { return p.bias.data && p.bias.row_stride == 0; }

  DEVICE int32_t col_of(int at) const {
    const int32_t first =
        ends.first_col_of_box(notice.col + PASS_COLS * pass, 32 * at / BAND, BAND);
    return min(first + 32 * at % BAND + lane_index(), p.n - 1);
  }
};

template <class Element, class Ends>
DEVICE void consume(const covey_quantized_launch &launch, const Ends &ends, uint32_t warp) {
  Multiplier multiplier(warp);
  typename Ends::Kept kept;
  for_each_pass<Ends>([&](const Notice &notice, uint32_t pass) {
    const int stages = warp_uniform(notice.stages), rows = warp_uniform(notice.rows);
    /* Tiles that share weights take equally long, even if a warpgroup then works for nothing. They
     * stay in step, and so find each other's operands in L2. */
    if (rows <= warp / 4 * GROUP_ROWS && warp_uniform(notice.is_read_once))
      return multiplier.skip(stages);
    const covey_quantized_product &p = covey_products_of(&launch)[Ends::product_of(notice)];
    const LaneTerms<Ends> terms = {launch, p, ends, notice, pass};
    /* An infinite alpha must not meet an empty sum. */
    const bool has_terms = stages > 0 && p.has_col_terms;
    if (has_terms) terms.prefetch();
    WarpSums sums = {};
    multiplier.multiply(stages, sums);
    const WarpPart part = {warp, pass, min(rows - static_cast<int>(WARP_ROWS * warp), WARP_ROWS)};
    if (part.rows <= 0) return;
    if (has_terms) terms.apply(sums, *reinterpret_cast<ColTerms *>(block_memory().staging[warp]));
    ends.template write<Element>(launch, p, notice, part, sums, kept);
  });
}

template <class Element, class Ends>
DEVICE void run_fp8_sm90(const covey_quantized_launch &launch, const Ends &ends) {
  constexpr int PRODUCER_REGISTERS = 56, CONSUMER_REGISTERS = 152;
  Shared &shared = block_memory();
  shared.init(LOADERS + CONSUMER_WARPS);
  if (threadIdx.x < STAGES) {
    ptx::mbarrier_init(&shared.full[threadIdx.x], LOADERS);
    ptx::mbarrier_init(&shared.empty[threadIdx.x], WARP_ARRIVALS * CONSUMER_WARPS);
    ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
  }
  if (threadIdx.x == 32) prefetch_tensor_map(covey_weights_map_of(&launch, 0));
  if (threadIdx.x == 64) prefetch_tensor_map(covey_rows_map_of(&launch, 0));
  __syncthreads();
  if (!may_start<COVEY_FP8_WIDE_THREADS>(launch)) return;

  const int warp = warp_index();
  if (warp > 0) begin_launch(false);
  if (warp < 4) {
    shrink_registers<PRODUCER_REGISTERS>();
    if (warp == 0) {
      Scheduler<Ends>{launch, ends}.run();
    } else {
      load(launch, ends, warp - 1);
    }
  } else {
    grow_registers<CONSUMER_REGISTERS>();
    consume<Element>(launch, ends, warp - 4);
  }
}
