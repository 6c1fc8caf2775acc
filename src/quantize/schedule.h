/* The passes of covey_quantize, as the back ends know them. Shared by host and device. */
#ifndef COVEY_QUANTIZE_SCHEDULE_H
#define COVEY_QUANTIZE_SCHEDULE_H

#include "core/dtype.h"
#include "quantize/scales.h"

enum {
  COVEY_QUANTIZE_THREADS = 256,
  /* A tile has a slot for each run of neighbours in a row, and a thread holds a few of them. */
  COVEY_TILE_RUN = 16,
  COVEY_TILE_SLOTS = 4 * COVEY_QUANTIZE_THREADS
};

/* Those that a call needs run in this order. A survey leaves a largest magnitude for each of its
 * jobs in scratch, which therefore needs no clearing. */
typedef enum covey_quantize_pass {
  COVEY_SURVEY_BLOCKS,   /* Only for large blocks. A job is a part of one. */
  COVEY_SURVEY_MATRICES, /* A job is a part of a matrix's blocks, */
  COVEY_WRITE_SCALES,    /* as it is here. */
  COVEY_WRITE_ELEMENTS   /* A job is a part of a matrix's bytes, or a tile with its scales. */
} covey_quantize_pass;

/* How a GPU covers aligned rows with tiles, in each of which a block has neighbouring slots. */
typedef struct covey_tiling {
  uint32_t count, across;       /* In a matrix. The count is 0 if there are no tiles. */
  int32_t row_bits, block_bits; /* A tile's row has 2^row_bits slots, and a block 2^block_bits. */
  bool has_one_block;           /* A matrix is a single block, and larger than a tile. */
} covey_tiling;

typedef struct covey_quantize_work {
  covey_dtype dtype;
  int32_t groups, rows, cols;
  covey_stack_input x;
  covey_quantized to; /* Its arrays are written. */
  covey_scale_rule rule;
  int64_t blocks, blocks_across; /* In a matrix. */
  covey_tiling tiling;

  /* Each survey's jobs for a block or a matrix, or 0 if it is not needed; and its results. */
  uint32_t block_parts, matrix_parts;
  double *of_blocks, *of_matrices;

  covey_quantize_pass pass;
  uint32_t jobs, parts; /* Of this pass: in all, and for each block or matrix. */
} covey_quantize_work;

typedef struct covey_block_place {
  int32_t row, col, rows, cols;
} covey_block_place;

COVEY_INLINE covey_block_place covey_place_of_block(const covey_quantize_work *work,
                                                    int64_t block) {
  const int64_t height = work->to.scales.rows.length, width = work->to.scales.cols.length;
  const int64_t down = block / work->blocks_across;
  const int64_t row = down * height, col = (block - down * work->blocks_across) * width;
  const covey_block_place place = {(int32_t)row, (int32_t)col,
                                   (int32_t)covey_min(height, work->rows - row),
                                   (int32_t)covey_min(width, work->cols - col)};
  return place;
}

/* The start of one of several nearly equal parts, which is the end of the one before. */
COVEY_INLINE int64_t covey_part_start(int64_t count, int64_t parts, int64_t part) {
  return covey_min(covey_ceil_div(count, parts) * part, count);
}

/* In elements. */
COVEY_INLINE int64_t covey_place_in_input(const covey_quantize_work *work, int64_t group,
                                          int64_t row, int64_t col) {
  return group * work->x.expert_stride + row * work->x.row_stride + col * work->x.col_stride;
}

/* x / scale in the input's precision, as an f32 that has the same nearest element. Where it is NaN,
 * the scale alone says so, and the element is 0. */
COVEY_INLINE float covey_ratio(covey_dtype dtype, double x, float scale) {
  float ratio = (float)x / scale;
  if (dtype == COVEY_F64) {
    /* Rounding to odd makes no false tie. */
    const double exact = x / scale;
    ratio = (float)exact;
    if (ratio != exact && !isnan(ratio))
      ratio = covey_float_of_bits((covey_bits_of_float(ratio) - (fabsf(ratio) > fabs(exact))) | 1);
  }
  return isnan(ratio) ? 0 : ratio;
}

#endif
