/* The three warps of Hopper's kernel for two FP8 operands that fill its stages. Each brings one
 * warpgroup's rows with their scales, from any layout and type. Two of them also bring a box of
 * weights, and the third the scales of both boxes.
 *
 * A warp's instructions take their time from the consumers that share its scheduler, and all wait
 * for the slowest of those. So the work is spread evenly, and kept small. */
#pragma once

#include "kernels/gemm/fp8_sm90_shared.cuh"
#include "kernels/gemm/line_decoder.cuh"

constexpr int LOADERS = CONSUMERS;
/* Scales come for so many stages at once, since they are often neighbours in memory. */
constexpr int BATCH_STAGES = 4;
static_assert(LOADERS == BOXES + 1 && BATCH_STAGES <= STAGES + 1);

/* It stands in for scales that are null, or that wait for the epilogue. */
__device__ const f32 scale_of_one = 1;

/* A lane's COUNT scales in each batch. They lie `pitch` bytes times `blocks` from `first`. */
template <int COUNT>
struct LaneScales {
  const char *first = reinterpret_cast<const char *>(&scale_of_one);
  int32_t pitch = 0, blocks[COUNT] = {};
  covey_scale_type type = COVEY_SCALE_F32;

  /* `to` gets them 32 bytes apart. Only those in f32 can arrive without a wait. */
  DEVICE void bring(int64_t offset, f32 *to) const {
    const char *from = opaque(first + offset);
    if (__builtin_expect(type == COVEY_SCALE_F32, true)) {
#pragma unroll
      for (int at = 0; at < COUNT; ++at)
        copy_async_if<4>(true, shared_address(to + 8 * at), stepped(from, pitch, blocks[at]));
      return;
    }
    uint32_t bits[COUNT];
#pragma unroll
    for (int at = 0; at < COUNT; ++at) {
      const char *own = in_global_memory(stepped(from, pitch, blocks[at]));
      bits[at] = covey_scale_size(type) == 2 ? *reinterpret_cast<const uint16_t *>(own)
                                             : static_cast<uint8_t>(*own);
    }
    with_conversion(type, [&](auto value_of) {
#pragma unroll
      for (int at = 0; at < COUNT; ++at) to[8 * at] = value_of(bits[at]);
    });
  }
};

template <class Ends>
DEVICE void load(const covey_quantized_launch &launch, const Ends &ends, uint32_t warp) {
  Shared &shared = block_memory();
  /* Of a batch, a lane has one stage, and every eighth row or one of the boxes. */
  const uint32_t own_stage = lane_index() % BATCH_STAGES, line = lane_index() / BATCH_STAGES;
  const bool loads_box = warp < BOXES;
  StagePlace place;
  for_each_pass<Ends>([&](const Notice &notice, uint32_t pass) {
    const int end = warp_uniform(notice.k), group = warp_uniform(notice.group);
    if (end == 0) return;
    const int product = Ends::product_of(notice);
    const covey_quantized_product &p = covey_products_of(&launch)[product];
    const covey_scale_grid &a = p.a_scales, &b = p.b.scales;
    const int skipped = static_cast<int>(GROUP_ROWS * warp),
              rows = warp_uniform(notice.rows) - skipped;
    const int first_row = warp_uniform(notice.first_row) + skipped;
    const uint32_t first_col = warp_uniform(notice.col) + PASS_COLS * pass;
    const int col = ends.first_col_of_box(first_col, warp, BAND);
    const uint64_t of_weights = cache_policy(notice.is_read_once), of_rows = cache_policy(false);

    const int box_rows = covey_fp8_box_rows(&launch.wide);
    const int loaded_rows = min(max(rows + box_rows - 1, 0) & -box_rows, GROUP_ROWS);

    LaneScales<GROUP_ROWS / 8> rows_scales;
    if (a.data && rows > 0) {
      rows_scales = {a.data + group * a.group_bytes, static_cast<int32_t>(a.row_bytes), {}, a.type};
#pragma unroll
      for (int at = 0; at < GROUP_ROWS / 8; ++at)
        rows_scales.blocks[at] =
            block_of(a.rows, first_row + min(static_cast<int>(line) + 8 * at, rows - 1));
    }
    LaneScales<1> box_scale;
    const bool has_b = covey_has_scales_along_k(&p);
    if (has_b && !loads_box) {
      const int32_t own = min(ends.first_col_of_box(first_col, line % BOXES, BAND), p.n - 1);
      box_scale = {covey_scale_address(&b, group, 0, own), 0, {}, b.type};
    }

#pragma unroll 1
    for (int k = 0; k < end; k += STEP, place.advance()) {
      wait(&shared.empty[place.stage], place.phase ^ 1);
      uint64_t *full = &shared.full[place.stage];
      if (k % (BATCH_STAGES * STEP) == 0) {
        if (const uint32_t own_k = k + STEP * own_stage; own_k < end) {
          const uint32_t slot = place.of_scales() + own_stage;
          StageScales &to = shared.scales[slot < 2 * STAGES ? slot : slot - 2 * STAGES];
          if (rows > 0)
            rows_scales.bring(a.data ? block_of(a.cols, own_k) * a.col_bytes : 0,
                              to.of_rows + skipped + line);
          if (!loads_box && line < BOXES)
            box_scale.bring(has_b ? block_of(b.rows, own_k) * b.row_bytes : 0, to.of_boxes + line);
        }
        /* This keeps the stage from being full until the copies have landed. */
        ptx::cp_async_mbarrier_arrive(full);
        __syncwarp();
      }
      if (!elect_one_lane()) continue;
      Stage &stage = shared.stages[place.stage];
      expect_bytes(full, loads_box * sizeof stage.weights[0] + loaded_rows * STEP);
      if (loads_box)
        load_box(shared_address(stage.weights[warp]), covey_weights_map_of(&launch, product),
                 {k, col, launch.strides.b ? group : 0}, full, of_weights);
      /* Past the tile's last row come other groups' rows, whose results are dropped. */
#pragma unroll 1
      for (int row = 0; row < loaded_rows; row += box_rows)
        /* NOLINTNEXTLINE(*ArrayBound): there are as many loaders as warpgroups */
        load_box(shared_address(stage.rows[warp]) + row * STEP, covey_rows_map_of(&launch, product),
                 {k, first_row + row, launch.strides.a ? group : 0}, full, of_rows);
    }
  });
  commit_copies();
  wait_for_copies<0>(); /* This thread must outlive its copies. */
}
