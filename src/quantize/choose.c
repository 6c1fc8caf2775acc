#include "quantize/choose.h"

enum {
  /* A survey with this many jobs fills a GPU. With more, every later job has more to read. */
  SURVEY_JOBS = 1024,
  ELEMENTS_IN_A_PART = 1 << 14,
  BLOCKS_IN_A_PART = 8, /* One for each warp. */
  BYTES_IN_A_JOB = 4 * COVEY_QUANTIZE_THREADS,
  /* Where a block is one row high, a warp takes one stretch of a row. */
  WARP_BITS = 5
};

static covey_scale_rule rule_of(const covey_quantize_problem *p) {
  static const float tops[] = {
      [COVEY_E4M3] = COVEY_E4M3_MOST, [COVEY_E2M1] = 6, [COVEY_INT4] = COVEY_INT4_MOST};
  static const float overflows[COVEY_DTYPE_COUNT] = {[COVEY_F16] = 65520,
                                                     [COVEY_BF16] = 0x1.FFp127F,
                                                     [COVEY_F32] = INFINITY,
                                                     [COVEY_F64] = INFINITY};
  const float top = tops[p->quantization.element];
  return (covey_scale_rule){covey_scale_format_of(p->quantization.scales.type), top,
                            overflows[p->dtype], 1, 1.0 / top};
}

static int32_t bits_for(int64_t count) {
  int32_t bits = 0;
  while (INT64_C(1) << bits < count) ++bits;
  return bits;
}

/* A stride along a side of length 1 is never followed. */
static bool are_rows_aligned(const covey_quantize_work *work, const void *data,
                             uint64_t group_bytes, uint64_t row_bytes, uint64_t alignment) {
  const uint64_t starts =
      (uintptr_t)data | (work->groups > 1 ? group_bytes : 0) | (work->rows > 1 ? row_bytes : 0);
  return starts % alignment == 0;
}

static bool has_whole_runs(const covey_quantize_work *work) {
  const covey_stack_input x = work->x;
  const covey_quantized *to = &work->to;
  const uint64_t size = (uint64_t)covey_dtype_size(work->dtype);
  return work->dtype != COVEY_F64 && work->cols % COVEY_TILE_RUN == 0 && x.col_stride == 1 &&
         to->col_bytes == 1 && !to->pairs_rows &&
         are_rows_aligned(work, x.data, (uint64_t)x.expert_stride * size,
                          (uint64_t)x.row_stride * size, 16) &&
         are_rows_aligned(work, to->data, (uint64_t)to->group_bytes, (uint64_t)to->row_bytes,
                          (uint64_t)COVEY_TILE_RUN >> to->pairs_cols);
}

/* A block that spans a side is padded to a power of two. Any other must be one. */
static covey_tiling tiling_of(const covey_quantize_work *work) {
  if (!has_whole_runs(work)) return (covey_tiling){0};
  const int64_t height = covey_min(work->to.scales.rows.length, work->rows);
  const int64_t width = covey_min(work->to.scales.cols.length, work->cols);
  const int64_t runs = work->cols / COVEY_TILE_RUN;
  const int32_t down = bits_for(height), across = bits_for(width / COVEY_TILE_RUN);
  const int32_t stretch = (int32_t)covey_min(bits_for(runs), WARP_BITS);
  covey_tiling tiling = {.row_bits = down == 0 && across < stretch ? stretch : across,
                         .block_bits = down + across};
  const bool fits = (height == work->rows || height == INT64_C(1) << down) &&
                    (width == work->cols || width == (int64_t)COVEY_TILE_RUN << across) &&
                    tiling.block_bits <= bits_for(COVEY_TILE_SLOTS);
  if (!fits) {
    if (work->blocks > 1 || work->to.global_scales.data) return (covey_tiling){0};
    const int32_t long_row = (int32_t)covey_min(across, bits_for(COVEY_TILE_SLOTS));
    const bool is_tall = work->rows >= COVEY_TILE_SLOTS >> stretch;
    tiling = (covey_tiling){.row_bits = is_tall ? stretch : long_row, .has_one_block = true};
  }
  tiling.across = (uint32_t)covey_ceil_div(runs, INT64_C(1) << tiling.row_bits);
  tiling.count =
      tiling.across * (uint32_t)covey_ceil_div(work->rows, COVEY_TILE_SLOTS >> tiling.row_bits);
  return (int64_t)tiling.count * work->groups <= INT32_MAX ? tiling : (covey_tiling){0};
}

static uint32_t parts_of(int64_t wanted, int64_t wholes, int64_t most_jobs) {
  return (uint32_t)covey_min(wanted, covey_ceil_div(most_jobs, wholes));
}

static int64_t pieces_of_matrix(const covey_quantize_work *work) {
  return work->tiling.count ? work->tiling.count : covey_ceil_div(work->blocks, BLOCKS_IN_A_PART);
}

covey_quantize_work covey_choose_quantize(const covey_quantize_problem *p, bool has_tiles) {
  const covey_input bytes = {p->data.data, p->data.row_stride, p->data.col_stride};
  covey_quantize_work work = {
      .dtype = p->dtype,
      .groups = (int32_t)p->groups,
      .rows = (int32_t)p->rows,
      .cols = (int32_t)p->cols,
      .x = p->x,
      .to = covey_quantized_of(bytes, p->data.expert_stride, &p->quantization),
      .rule = rule_of(p)};
  work.blocks_across = covey_ceil_div(p->cols, work.to.scales.cols.length);
  work.blocks = covey_ceil_div(p->rows, work.to.scales.rows.length) * work.blocks_across;
  if (has_tiles) work.tiling = tiling_of(&work);

  const covey_block_place first = covey_place_of_block(&work, 0);
  const int64_t parts = covey_ceil_div((int64_t)first.rows * first.cols, ELEMENTS_IN_A_PART);
  if (!work.tiling.count && parts > 1)
    work.block_parts = parts_of(parts, p->groups * work.blocks, SURVEY_JOBS);
  if (work.to.global_scales.data || work.tiling.has_one_block)
    work.matrix_parts = parts_of(pieces_of_matrix(&work), p->groups, SURVEY_JOBS);
  return work;
}

void covey_choose_quantize_pass(covey_quantize_work *work, covey_quantize_pass pass) {
  const bool has_tiles = work->tiling.count > 0;
  const int64_t bytes = (int64_t)work->rows * work->cols * covey_element_bits(work->to.element) / 8;
  const int64_t pieces = has_tiles ? work->tiling.count : covey_ceil_div(bytes, BYTES_IN_A_JOB);
  const uint32_t parts[] = {
      [COVEY_SURVEY_BLOCKS] = work->block_parts,
      [COVEY_SURVEY_MATRICES] = work->matrix_parts,
      [COVEY_WRITE_SCALES] =
          has_tiles ? 0 : parts_of(pieces_of_matrix(work), work->groups, INT64_C(8) * SURVEY_JOBS),
      [COVEY_WRITE_ELEMENTS] = (uint32_t)pieces};
  work->pass = pass;
  work->parts = parts[pass];
  work->jobs =
      (uint32_t)(work->groups * (pass == COVEY_SURVEY_BLOCKS ? work->blocks : 1) * work->parts);
}
