#include "gemm/choose_quantized_wide.h"

enum {
  /* Every block walks all the offsets. */
  MOST_CUT_GROUPS = 8192,
  /* Of one product. The kernel counts a whole launch's in 32 bits. */
  MOST_JOBS = 1 << 24,
  MOST_ROWS = 1 << 30,
  /* A stage of fewer rows takes as long, because decoding is then the bound. */
  DECODING_ROWS = 64
};

static int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }

static bool suits_tma(int64_t pitch) { return pitch % 16 == 0 && (uint64_t)pitch >> 40 == 0; }

bool covey_suits_wide(const covey_quantized_launch *launch, const covey_quantized_product *p,
                      covey_gpu_facts gpu) {
  const covey_quantized *b = &p->b;
  const int64_t groups = launch->offsets.count;
  const bool has_groups = launch->cut == COVEY_CUT_M ? groups > 0 && groups <= MOST_CUT_GROUPS
                                                     : launch->cut == COVEY_CUT_NONE;
  if (!gpu.has_sm90 || !has_groups || groups > MOST_JOBS || p->m > MOST_ROWS || p->k == 0)
    return false;
  const int64_t sixteens = covey_ceil_div(p->m, 16);
  const int64_t bands = launch->cut == COVEY_CUT_M ? sixteens + groups + 1 : sixteens * groups;
  const bool reads_a = p->a.col_stride == 1 && p->a.row_stride % 8 == 0 &&
                       ((uintptr_t)p->a.data | (uintptr_t)launch->strides.a) % 16 == 0;
  const bool maps_b = (uintptr_t)b->data % 16 == 0 && b->col_bytes >= p->k >> b->pairs_rows &&
                      suits_tma(b->col_bytes) && suits_tma(b->group_bytes);
  const bool has_scales = b->scales.data && b->scales.row_bytes == (int32_t)b->scales.row_bytes &&
                          covey_has_runs_down(b, 16) &&
                          b->global_scales.rows.length >= (uint32_t)p->k;
  return reads_a && maps_b && has_scales && p->k % 32 == 0 &&
         bands <= MOST_JOBS / covey_ceil_div(p->n, COVEY_BAND_COLS);
}

/* In the time that a row adds to a stage. A tile's start and end take about one stage. */
static double time_of(const covey_quantized_launch *launch, covey_wide_shape shape,
                      covey_gpu_facts gpu) {
  double all = 0, longest = 0;
  for (const covey_quantized_product *p = covey_products_of(launch);
       p < covey_products_of(launch) + launch->count; ++p) {
    int64_t groups = launch->offsets.count, rows = p->m;
    if (launch->cut == COVEY_CUT_M) { /* Groups are taken to be a little uneven. */
      groups = covey_min(groups, p->m);
      rows = covey_min(p->m, p->m / groups * 5 / 4 + 4);
    }
    const int64_t row_tiles = covey_ceil_div(rows, shape.rows);
    const int64_t tiles = groups * row_tiles * covey_ceil_div(p->n, covey_wide_tile_cols(&shape));
    const int64_t stages = covey_ceil_div(p->k, (int64_t)COVEY_WIDE_STEP * shape.k_parts);
    const int64_t loaded = covey_ceil_div(rows, row_tiles) * shape.k_parts;
    const double tile = (double)(stages + 1) * (double)larger(loaded, DECODING_ROWS);
    all += (double)tiles * tile;
    if (tile > longest) longest = tile;
  }
  /* The last round of tiles leaves half of the GPU idle, on average. */
  const double shared = all / gpu.multiprocessors;
  return shared <= longest ? longest : shared + longest / 2;
}

covey_wide_shape covey_choose_wide_shape(const covey_quantized_launch *launch,
                                         covey_gpu_facts gpu) {
  int64_t most_rows = 0, most_bits = 0;
  for (int at = 0; at < launch->count; ++at) {
    const covey_quantized_product *p = covey_products_of(launch) + at;
    most_rows = larger(most_rows, covey_ceil_div(p->m, 16) * 16);
    most_bits = larger(most_bits, covey_element_bits(p->b.element));
  }
  /* Of equals, the one with fewer parts and smaller stages is kept. */
  covey_wide_shape best = {0};
  double least = 0;
  for (int parts = 1; parts <= COVEY_WIDE_WARPGROUPS; parts *= 2) {
    for (int lines = DECODING_ROWS; lines <= COVEY_WIDE_ROWS; lines *= 2) {
      const covey_wide_shape shape = {(uint32_t)covey_min(lines / parts, most_rows), parts, 0, 0,
                                      0};
      const double time = time_of(launch, shape, gpu);
      if (best.rows == 0 || time < least) best = shape, least = time;
    }
  }
  if (tune && *tune)
    best.weights_bytes =
        (uint32_t)most_bits * COVEY_WIDE_WARPGROUPS * COVEY_BAND_COLS * COVEY_WIDE_STEP / 8;
  best.stage_bytes = best.weights_bytes + (uint32_t)best.k_parts * best.rows * COVEY_WIDE_STEP * 2;
  best.stages =
      (uint32_t)covey_min(COVEY_WIDE_STAGES_BYTES / best.stage_bytes, COVEY_MOST_WIDE_STAGES);
  if (tune && *tune && tune[2]) return best;
}
