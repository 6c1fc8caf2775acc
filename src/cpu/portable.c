/* Block kernels in plain C. Their sums fill eight 128-bit registers, which any 64-bit CPU has. */
#include <string.h>

#include "cpu/block_kernel.h"

enum { ROWS = 4, F32_COLS = 8, F64_COLS = 4 };
typedef float f32_vector __attribute__((vector_size(16)));
typedef double f64_vector __attribute__((vector_size(16)));

static void accumulate_f32(int depth, const void *a_block, const void *b_block, void *sums_block,
                           int pitch) {
  const float *a = a_block;
  const float *b = b_block;
  f32_vector sums[ROWS][2];
  for (int row = 0; row < ROWS; ++row)
    memcpy(sums[row], (float *)sums_block + row * pitch, sizeof sums[row]);
  for (int step = 0; step < depth; ++step, a += ROWS, b += F32_COLS) {
    const f32_vector left = {b[0], b[1], b[2], b[3]}, right = {b[4], b[5], b[6], b[7]};
    for (int row = 0; row < ROWS; ++row) {
      sums[row][0] += a[row] * left;
      sums[row][1] += a[row] * right;
    }
  }
  for (int row = 0; row < ROWS; ++row)
    memcpy((float *)sums_block + row * pitch, sums[row], sizeof sums[row]);
}

static void accumulate_f64(int depth, const void *a_block, const void *b_block, void *sums_block,
                           int pitch) {
  const double *a = a_block;
  const double *b = b_block;
  f64_vector sums[ROWS][2];
  for (int row = 0; row < ROWS; ++row)
    memcpy(sums[row], (double *)sums_block + row * pitch, sizeof sums[row]);
  for (int step = 0; step < depth; ++step, a += ROWS, b += F64_COLS) {
    const f64_vector left = {b[0], b[1]}, right = {b[2], b[3]};
    for (int row = 0; row < ROWS; ++row) {
      sums[row][0] += a[row] * left;
      sums[row][1] += a[row] * right;
    }
  }
  for (int row = 0; row < ROWS; ++row)
    memcpy((double *)sums_block + row * pitch, sums[row], sizeof sums[row]);
}

const covey_block_kernel covey_portable_f32 = {COVEY_F32, ROWS, F32_COLS, accumulate_f32};
const covey_block_kernel covey_portable_f64 = {COVEY_F64, ROWS, F64_COLS, accumulate_f64};
