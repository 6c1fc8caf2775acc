#include "gemm/choose_quantized_wide.h"

enum {
  /* Every block walks all the offsets. */
  MOST_CUT_GROUPS = 8192,
  /* Of one product. The kernel counts a whole launch's in 32 bits. */
  MOST_JOBS = 1 << 24,
  MOST_ROWS = 1 << 30,
  MOST_PITCH = 1 << 30,
  TMA_PITCH_BITS = 40,
  MOST_FP8_TERMS = 1 << 20, /* The sums of its stages are added up in one level. */
  /* Times, in what one more row adds to a stage: decoding each bit of its weights; the rows that
   * are then free; and a tile's start and end. */
  BIT_TIME = 22,
  FREE_ROWS = 32,
  TILE_TIME = 90
};

static int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }

/* Of elements of 1 or 2 bytes, with a pitch whose bytes fit an int32_t. */
static bool has_aligned_rows(covey_input matrix, int size, int64_t group_bytes) {
  return matrix.col_stride == 1 && matrix.row_stride % (16 / size) == 0 &&
         matrix.row_stride > -MOST_PITCH && matrix.row_stride < MOST_PITCH &&
         ((uintptr_t)matrix.data | (uintptr_t)group_bytes) % 16 == 0;
}

static bool spans_steps(covey_block_side side, int32_t length) {
  return side.length % COVEY_WIDE_STEP == 0 || side.length >= (uint32_t)length;
}

/* A stage has one scale for each row of A, and at most one for each 128 columns of B. */
static bool suits_fp8(const covey_quantized_launch *launch, const covey_quantized_product *p) {
  const covey_quantized *b = &p->b;
  const bool maps_a = p->a.row_stride >= p->k && (uint64_t)launch->strides.a >> TMA_PITCH_BITS == 0;
  const uintptr_t starts = (uintptr_t)b->data | (uintptr_t)b->group_bytes | (uintptr_t)b->col_bytes;
  const int64_t scales_pitch = p->a_scales.data ? p->a_scales.row_bytes : 0;
  return maps_a && scales_pitch == (int32_t)scales_pitch && b->row_bytes == 1 && starts % 16 == 0 &&
         p->k % 16 == 0 && p->k <= MOST_FP8_TERMS && spans_steps(p->a_scales.cols, p->k) &&
         spans_steps(b->scales.rows, p->k) &&
         (!covey_has_scales_along_k(p) || spans_steps(b->scales.cols, p->n));
}

bool covey_suits_wide(const covey_quantized_launch *launch, const covey_quantized_product *p,
                      covey_gpu_facts gpu) {
  const covey_quantized *b = &p->b;
  const int64_t groups = launch->offsets.count;
  const bool has_groups = launch->cut == COVEY_CUT_M ? groups > 0 && groups <= MOST_CUT_GROUPS
                                                     : launch->cut == COVEY_CUT_NONE;
  if (!gpu.has_sm90 || !has_groups || groups > MOST_JOBS || p->m > MOST_ROWS || p->k == 0)
    return false;
  const int64_t sixteens = covey_ceil_div(p->m, 16);
  const int64_t row_tiles = launch->cut == COVEY_CUT_M ? sixteens + groups + 1 : sixteens * groups;
  const bool maps_b = b->col_bytes >= p->k >> b->pairs_rows &&
                      (uint64_t)(b->col_bytes | b->group_bytes) >> TMA_PITCH_BITS == 0;
  return has_aligned_rows(p->a, launch->has_fp8_a ? 1 : 2, launch->strides.a) && maps_b &&
         (launch->has_fp8_a ? suits_fp8(launch, p) : covey_has_tidy_lines(b, p->k, p->n)) &&
         row_tiles <= MOST_JOBS / covey_ceil_div(p->n, COVEY_BAND_COLS);
}

void covey_describe_wide(const covey_quantized_launch *launch, covey_quantized_product *p) {
  p->format = covey_line_format_of(&p->b, launch->dtypes.in);
  const bool has_late_factor = p->alpha != 1 || (p->b.scales.data && !covey_has_scales_along_k(p));
  p->has_col_terms =
      p->bias.data || p->b.global_scales.data || (launch->has_fp8_a && has_late_factor);
  p->has_whole_runs = launch->dtypes.out == launch->dtypes.in && !p->c.data &&
                      p->bias.row_stride == 0 && p->n % 8 == 0 &&
                      has_aligned_rows(covey_input_of(p->d), 2, launch->strides.d);
}

static int64_t busy_groups(const covey_quantized_launch *launch, const covey_quantized_product *p) {
  return launch->cut == COVEY_CUT_M ? covey_min(launch->offsets.count, p->m)
                                    : launch->offsets.count;
}

/* Of a group. Those of a cut are taken to be a little uneven. */
static int64_t likely_rows(const covey_quantized_launch *launch, const covey_quantized_product *p) {
  return launch->cut == COVEY_CUT_M ? covey_min(p->m, p->m / busy_groups(launch, p) * 5 / 4 + 4)
                                    : p->m;
}

static double time_of(const covey_quantized_launch *launch, covey_wide_shape shape,
                      covey_gpu_facts gpu) {
  double all = 0, longest = 0;
  for (const covey_quantized_product *p = covey_products_of(launch);
       p < covey_products_of(launch) + launch->count; ++p) {
    const int64_t groups = busy_groups(launch, p), rows = likely_rows(launch, p);
    const int64_t row_tiles = covey_ceil_div(rows, shape.rows);
    const int64_t tiles = groups * row_tiles * covey_ceil_div(p->n, covey_wide_tile_cols(&shape));
    const int64_t stages = covey_ceil_div(p->k, (int64_t)COVEY_WIDE_STEP << shape.k_shift);
    const int64_t loaded = covey_ceil_div(rows, row_tiles) << shape.k_shift;
    const double tile =
        (double)(TILE_TIME + stages * ((int64_t)BIT_TIME * covey_element_bits(p->b.element) +
                                       larger(loaded, FREE_ROWS)));
    all += (double)tiles * tile;
    if (tile > longest) longest = tile;
  }
  /* The last round of tiles leaves half of the GPU idle, on average. */
  const double shared = all / gpu.multiprocessors;
  return shared <= longest ? longest : shared + longest / 2;
}

covey_wide_shape covey_choose_wide_shape(const covey_quantized_launch *launch,
                                         covey_gpu_facts gpu) {
  int64_t most_rows = 16, most_bits = 0;
  for (int at = 0; at < launch->count; ++at) {
    const covey_quantized_product *p = covey_products_of(launch) + at;
    most_rows = larger(most_rows, covey_ceil_div(p->m, 16) * 16);
    most_bits = larger(most_bits, covey_element_bits(p->b.element));
  }
  /* Of equals, the one with fewer parts and smaller stages is kept. */
  covey_wide_shape best = {0};
  double least = 0;
  for (uint32_t shift = 0; 1U << shift <= COVEY_WIDE_WARPGROUPS; ++shift) {
    for (int lines = COVEY_WIDE_ROWS / 2; lines <= COVEY_WIDE_ROWS; lines *= 2) {
      const covey_wide_shape shape = {.rows = (uint32_t)covey_min(lines >> shift, most_rows),
                                      .k_shift = shift};
      const double time = time_of(launch, shape, gpu);
      if (best.rows == 0 || time < least) best = shape, least = time;
    }
  }
  best.most_sharing_shift = 2 - best.k_shift;
  best.likely_rows = (uint32_t)covey_min(likely_rows(launch, covey_products_of(launch)), best.rows);
  best.weights_bytes =
      (uint32_t)most_bits * COVEY_WIDE_WARPGROUPS * COVEY_BAND_COLS * COVEY_WIDE_STEP / 8;
  best.stage_bytes = best.weights_bytes + (best.rows << best.k_shift) * COVEY_WIDE_STEP * 2;
  best.stages =
      (uint32_t)covey_min(COVEY_WIDE_STAGES_BYTES / best.stage_bytes, COVEY_MOST_WIDE_STAGES);
  return best;
}

static int64_t likely_tiles(const covey_quantized_launch *launch, covey_wide_shape shape) {
  int64_t tiles = 0;
  for (const covey_quantized_product *p = covey_products_of(launch);
       p < covey_products_of(launch) + launch->count; ++p) {
    tiles += busy_groups(launch, p) * covey_ceil_div(likely_rows(launch, p), shape.rows) *
             covey_ceil_div(p->n, covey_wide_tile_cols(&shape));
  }
  return tiles;
}

/* A taller tile takes little longer, so it is only as short as spreads the work over the GPU. */
covey_wide_shape covey_choose_fp8_shape(const covey_quantized_launch *launch, covey_gpu_facts gpu) {
  /* Narrow tiles that share rows of A read them at the same time. But a block of activations needs
   * all of its gates and ups in one tile. */
  covey_wide_shape shape = {.rows = COVEY_FP8_GROUP_ROWS, .narrow_shift = !launch->is_gated};
  while (shape.rows < COVEY_FP8_WIDE_ROWS && likely_tiles(launch, shape) > gpu.multiprocessors)
    shape.rows += COVEY_FP8_GROUP_ROWS;
  shape.likely_rows =
      (uint32_t)covey_min(likely_rows(launch, covey_products_of(launch)), shape.rows);
  return shape;
}
