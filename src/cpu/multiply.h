/* The one loop nest, on which products and attention are both built. */
#ifndef COVEY_CPU_MULTIPLY_H
#define COVEY_CPU_MULTIPLY_H

#include "cpu/block_kernel.h"
#include "cpu/element.h"

/* A larger tile converts each input less often; a smaller one stays in a nearer cache. */
enum { COVEY_CPU_TILE = 128, COVEY_CPU_DEPTH = 128 };

/* One thread's. Sized for f64; the other dtypes fill the first half of each array with f32. */
typedef struct covey_cpu_scratch {
  double a[COVEY_CPU_TILE * COVEY_CPU_DEPTH];
  double b[COVEY_CPU_TILE * COVEY_CPU_DEPTH];
  double tile[COVEY_CPU_TILE * COVEY_CPU_TILE];       /* A product's sums, or scores. */
  double values[COVEY_CPU_TILE * COVEY_MAX_HEAD_DIM]; /* Sums for out, or for d_v. */
  double d_scores[COVEY_CPU_TILE * COVEY_CPU_TILE];
  double gradients[COVEY_CPU_TILE * COVEY_MAX_HEAD_DIM]; /* Sums for d_q, or for d_k. */
} covey_cpu_scratch;

/* Step k of line i is data[first + i * line_stride + k * step_stride]. */
typedef struct covey_cpu_operand {
  const void *data;
  covey_dtype dtype;
  int64_t first, line_stride, step_stride;
} covey_cpu_operand;

/* A row-major matrix in the kernel's dtype, padded to whole blocks of that kernel. */
typedef struct covey_cpu_sums {
  void *data;
  const covey_block_kernel *kernel;
  int rows, cols, pitch;
} covey_cpu_sums;

/* Zeros in `memory`, to sum products of `dtype`. There are at most COVEY_CPU_TILE rows. */
covey_cpu_sums covey_cpu_zero_sums(void *memory, covey_dtype dtype, int rows, int cols);

/* Adds to each sum (i, j) the dot product of a's line i and b's line j, each `steps` long. */
void covey_cpu_multiply(const covey_cpu_operand *a, const covey_cpu_operand *b, int64_t steps,
                        const covey_cpu_sums *sums, covey_cpu_scratch *scratch);

static inline covey_cpu_operand covey_cpu_transposed(covey_cpu_operand a) {
  return (covey_cpu_operand){a.data, a.dtype, a.first, a.step_stride, a.line_stride};
}

/* Each row is a line. */
static inline covey_cpu_operand covey_cpu_operand_of(const covey_cpu_sums *sums) {
  return (covey_cpu_operand){sums->data, sums->kernel->dtype, 0, sums->pitch, 1};
}

static inline double covey_cpu_sum_at(const covey_cpu_sums *sums, int row, int col) {
  return covey_load_element(sums->data, row * sums->pitch + col, sums->kernel->dtype);
}

static inline void covey_cpu_set_sum(const covey_cpu_sums *sums, int row, int col, double value) {
  covey_store_element(sums->data, row * sums->pitch + col, sums->kernel->dtype, value);
}

/* The caller frees it. */
covey_status covey_cpu_new_scratch(covey_cpu_scratch **scratch);

#endif
