/* The passes of covey_quantize for any dtype, strides and blocks, by single elements. */

#include "kernels/common/launch_order.cuh"
#include "kernels/quantize/largest.cuh"

DEVICE double load(const covey_quantize_work &work, int64_t group, int64_t row, int64_t col) {
  const int64_t at = covey_place_in_input(&work, group, row, col);
  return with_element_mostly_f32(work.dtype, [&](auto element) {
    using Element = decltype(element);
    return double{
        Accumulator<Element>(in_global_memory(static_cast<const Element *>(work.x.data))[at])};
  });
}

/* Of every `step`-th of the block's elements, counted along its rows. */
DEVICE double own_largest(const covey_quantize_work &work, int64_t group, covey_block_place place,
                          int64_t first, int64_t step) {
  double largest = 0;
#pragma unroll 1
  for (int64_t at = first; at < int64_t{place.rows} * place.cols; at += step) {
    const int64_t row = at / place.cols, col = at - row * place.cols;
    largest =
        covey_larger(largest, covey_size_of(load(work, group, place.row + row, place.col + col)));
  }
  return largest;
}

DEVICE double survey_block(const covey_quantize_work &work, int64_t block, uint32_t part) {
  return own_largest(work, block / work.blocks, covey_place_of_block(&work, block % work.blocks),
                     int64_t{part} * COVEY_QUANTIZE_THREADS + threadIdx.x,
                     int64_t{work.parts} * COVEY_QUANTIZE_THREADS);
}

DEVICE double largest_of_block(const covey_quantize_work &work, int64_t group, int64_t block,
                               covey_block_place place) {
  double largest = work.block_parts ? 0 : own_largest(work, group, place, lane_index(), 32);
  const int64_t first = (group * work.blocks + block) * work.block_parts;
#pragma unroll 1
  for (uint32_t at = lane_index(); at < work.block_parts; at += 32)
    largest = covey_larger(largest, in_global_memory(work.of_blocks)[first + at]);
  return largest_in_warp(largest);
}

/* A warp has a block at a time. It writes the scales unless the pass is a survey, and returns the
 * largest magnitude in the blocks that are not lost. */
DEVICE double visit_blocks(const covey_quantize_work &work, int64_t group, uint32_t part) {
  const bool writes = work.pass == COVEY_WRITE_SCALES;
  covey_scale_rule rule = work.rule;
  if (writes && work.matrix_parts)
    rule = rule_with_global_scale(work, group, part, largest_in_job(own_surveyed(work, group)));
  double of_all = 0;
  for (int64_t block = int64_t{part} * WARPS + warp_index(); block < work.blocks;
       block += int64_t{work.parts} * WARPS) {
    const covey_block_place place = covey_place_of_block(&work, block);
    const double largest = largest_of_block(work, group, block, place);
    if (!covey_is_lost(largest)) of_all = covey_larger(of_all, largest);
    if (writes && lane_index() == 0)
      store_block_scale(work, group, place.row, place.col, covey_block_scale_code(&rule, largest));
  }
  return of_all;
}

/* A thread has a byte at a time. */
DEVICE void write_elements(const covey_quantize_work &work, int64_t group, uint32_t part) {
  const covey_quantized &to = work.to;
  const int64_t width = work.cols >> to.pairs_cols, bytes = width * (work.rows >> to.pairs_rows);
  for (int64_t at = int64_t{part} * COVEY_QUANTIZE_THREADS + threadIdx.x; at < bytes;
       at += int64_t{work.parts} * COVEY_QUANTIZE_THREADS) {
    const int32_t first_row = static_cast<int32_t>(at / width) << to.pairs_rows;
    const int32_t first_col = static_cast<int32_t>(at % width) << to.pairs_cols;
    uint32_t byte = 0;
#pragma unroll 1
    for (int half = 0; half <= (to.pairs_rows | to.pairs_cols); ++half) {
      const int32_t row = first_row + (half & to.pairs_rows),
                    col = first_col + (half & to.pairs_cols);
      const f32 ratio = covey_ratio(work.dtype, load(work, group, row, col),
                                    covey_scale_at(&to, group, row, col));
      byte |= covey_element_code(to.element, ratio) << 4 * half;
    }
    *in_global_memory(const_cast<uint8_t *>(covey_byte_at(&to, group, first_row, first_col))) =
        byte;
  }
}

extern "C" __global__ void __launch_bounds__(COVEY_QUANTIZE_THREADS, 4)
    covey_quantize_strided(const __grid_constant__ covey_quantize_work work) {
  begin_launch(false);
  const uint32_t whole = blockIdx.x / work.parts, part = blockIdx.x % work.parts;
  if (work.pass == COVEY_WRITE_ELEMENTS) {
    write_elements(work, whole, part);
    return;
  }
  const bool is_of_blocks = work.pass == COVEY_SURVEY_BLOCKS;
  const double own =
      is_of_blocks ? survey_block(work, whole, part) : visit_blocks(work, whole, part);
  if (work.pass == COVEY_WRITE_SCALES) return;
  const double largest = largest_in_job(own);
  if (threadIdx.x == 0)
    in_global_memory(is_of_blocks ? work.of_blocks : work.of_matrices)[blockIdx.x] = largest;
}
