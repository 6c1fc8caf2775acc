/* The passes of covey_quantize on the CPU. */
#include "cpu/calls.h"
#include "cpu/element.h"
#include "cpu/parallel.h"

enum { ELEMENT_COST = 2 /* Rough nanoseconds. */ };

static inline double load(const covey_quantize_work *work, int64_t group, int64_t row,
                          int64_t col) {
  return covey_load_element(work->x.data, covey_place_in_input(work, group, row, col), work->dtype);
}

static double largest_among(const double *values, int64_t count) {
  double largest = 0;
  for (int64_t at = 0; at < count; ++at) largest = covey_larger(largest, values[at]);
  return largest;
}

/* Of a range of the block's elements, counted along its rows. */
static double largest_in(const covey_quantize_work *work, int64_t group, covey_block_place place,
                         int64_t first, int64_t end) {
  double largest = 0;
  for (int64_t row = first / place.cols; row * place.cols < end; ++row) {
    const int64_t before = row * place.cols, stop = covey_min(end - before, place.cols);
    for (int64_t col = first > before ? first - before : 0; col < stop; ++col) {
      const double value = load(work, group, place.row + row, place.col + col);
      largest = covey_larger(largest, covey_size_of(value));
    }
  }
  return largest;
}

static void survey_block(const covey_quantize_work *work, int64_t block, int64_t part) {
  const covey_block_place place = covey_place_of_block(work, block % work->blocks);
  const int64_t size = (int64_t)place.rows * place.cols;
  work->of_blocks[block * work->parts + part] =
      largest_in(work, block / work->blocks, place, covey_part_start(size, work->parts, part),
                 covey_part_start(size, work->parts, part + 1));
}

static double largest_of_block(const covey_quantize_work *work, int64_t group, int64_t block,
                               covey_block_place place) {
  const int64_t parts = work->block_parts;
  if (parts) return largest_among(work->of_blocks + (group * work->blocks + block) * parts, parts);
  return largest_in(work, group, place, 0, (int64_t)place.rows * place.cols);
}

static void survey_matrix(const covey_quantize_work *work, int64_t group, int64_t part) {
  const int64_t end = covey_part_start(work->blocks, work->parts, part + 1);
  double largest = 0;
  for (int64_t block = covey_part_start(work->blocks, work->parts, part); block < end; ++block) {
    const double own = largest_of_block(work, group, block, covey_place_of_block(work, block));
    if (!covey_is_lost(own)) largest = covey_larger(largest, own);
  }
  work->of_matrices[group * work->parts + part] = largest;
}

static void write_scales(const covey_quantize_work *work, int64_t group, int64_t part) {
  const covey_scale_grid *scales = &work->to.scales;
  const int64_t end = covey_part_start(work->blocks, work->parts, part + 1);
  covey_scale_rule rule = work->rule;
  if (work->matrix_parts) {
    rule = covey_rule_for_matrix(
        rule, largest_among(work->of_matrices + group * work->matrix_parts, work->matrix_parts));
    if (part == 0)
      *(float *)covey_scale_address(&work->to.global_scales, group, 0, 0) = rule.global;
  }
  for (int64_t block = covey_part_start(work->blocks, work->parts, part); block < end; ++block) {
    const covey_block_place place = covey_place_of_block(work, block);
    covey_store_scale(scales->type,
                      (void *)covey_scale_address(scales, group, place.row, place.col),
                      covey_block_scale_code(&rule, largest_of_block(work, group, block, place)));
  }
}

/* The first of a byte's two elements clears it. */
static void write_stretch(const covey_quantize_work *given, int64_t group, int32_t row, int32_t col,
                          int32_t end) {
  const covey_quantize_work work = *given; /* Which the bytes then cannot alias. */
  const covey_quantized *to = &work.to;
  while (col < end) {
    const float scale = covey_scale_at(to, group, row, col);
    const int64_t next =
        (int64_t)(covey_block_of(to->scales.cols, col) + 1) * to->scales.cols.length;
    for (const int64_t stop = covey_min(next, end); col < stop; ++col) {
      const float ratio = covey_ratio(work.dtype, load(&work, group, row, col), scale);
      const uint32_t code = covey_element_code(to->element, ratio);
      uint8_t *byte = (uint8_t *)covey_byte_at(to, group, row, col);
      *byte = (uint8_t)((row & to->pairs_rows) | (col & to->pairs_cols) ? *byte | code << 4 : code);
    }
  }
}

static void write_elements(const covey_quantize_work *work, int64_t group, int64_t part) {
  const int down = work->to.pairs_rows, across = work->to.pairs_cols;
  const int64_t width = work->cols >> across, bytes = width * (work->rows >> down);
  const int64_t first = covey_part_start(bytes, work->parts, part);
  const int64_t end = covey_part_start(bytes, work->parts, part + 1);
  for (int64_t line = first / width; line * width < end; ++line) {
    const int64_t before = line * width, start = first > before ? first - before : 0;
    for (int64_t row = line << down; row < (line + 1) << down; ++row) {
      write_stretch(work, group, (int32_t)row, (int32_t)(start << across),
                    (int32_t)(covey_min(end - before, width) << across));
    }
  }
}

static void run_jobs(void *given, int64_t first, int64_t end) {
  static void (*const passes[])(const covey_quantize_work *, int64_t,
                                int64_t) = {[COVEY_SURVEY_BLOCKS] = survey_block,
                                            [COVEY_SURVEY_MATRICES] = survey_matrix,
                                            [COVEY_WRITE_SCALES] = write_scales,
                                            [COVEY_WRITE_ELEMENTS] = write_elements};
  const covey_quantize_work *work = given;
  for (int64_t job = first; job < end; ++job)
    passes[work->pass](work, job / work->parts, job % work->parts);
}

static covey_status run_pass(covey_context *context, covey_quantize_work *work,
                             covey_stream stream) {
  (void)stream;
  const int64_t elements = (int64_t)work->groups * work->rows * work->cols;
  covey_cpu_for_ranges(context, work->jobs, ELEMENT_COST * covey_ceil_div(elements, work->jobs),
                       run_jobs, work);
  return COVEY_OK;
}

const covey_quantize_backend covey_cpu_quantize = {.run_pass = run_pass};
