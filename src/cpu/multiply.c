/* Packs slices of both operands into strips, and multiplies strip by strip. */
#include "cpu/multiply.h"

#include <stdlib.h>

#include "base/dtype.h"
#include "base/error.h"

/* Converts `lines` lines from `line` on, and `depth` steps from `k` on, into strips laid out
 * [depth][width]. The last strip is filled up with zeros. */
static void pack(covey_cpu_operand source, int line, int lines, int64_t k, int depth, int width,
                 covey_dtype dtype, void *strips) {
  int64_t to = 0;
  for (int strip = 0; strip < lines; strip += width) {
    for (int step = 0; step < depth; ++step) {
      const int64_t first = source.first + (k + step) * source.step_stride;
      for (int at = strip; at < strip + width; ++at) {
        double value = 0;
        if (at < lines)
          value = covey_load_element(source.data, first + (line + at) * source.line_stride,
                                     source.dtype);
        covey_store_element(strips, to++, dtype, value);
      }
    }
  }
}

/* Adds the packed strips' product to `cols` columns of the sums, from `col` on. */
static void multiply_strips(const covey_cpu_scratch *scratch, int depth, const covey_cpu_sums *sums,
                            int col, int cols) {
  const covey_block_kernel *kernel = sums->kernel;
  const int64_t size = covey_dtype_size(kernel->dtype);
  for (int i = 0; i < sums->rows; i += kernel->rows) {
    for (int j = 0; j < cols; j += kernel->cols) {
      kernel->accumulate(depth, (const char *)scratch->a + size * i * depth,
                         (const char *)scratch->b + size * j * depth,
                         (char *)sums->data + size * (i * sums->pitch + col + j), sums->pitch);
    }
  }
}

void covey_cpu_multiply(const covey_cpu_operand *a, const covey_cpu_operand *b, int64_t steps,
                        const covey_cpu_sums *sums, covey_cpu_scratch *scratch) {
  const covey_block_kernel *kernel = sums->kernel;
  for (int64_t k = 0; k < steps; k += COVEY_CPU_DEPTH) {
    const int depth = (int)covey_min(COVEY_CPU_DEPTH, steps - k);
    pack(*a, 0, sums->rows, k, depth, kernel->rows, kernel->dtype, scratch->a);
    for (int col = 0; col < sums->cols; col += COVEY_CPU_TILE) {
      const int cols = (int)covey_min(COVEY_CPU_TILE, sums->cols - col);
      pack(*b, col, cols, k, depth, kernel->cols, kernel->dtype, scratch->b);
      multiply_strips(scratch, depth, sums, col, cols);
    }
  }
}

covey_cpu_sums covey_cpu_zero_sums(void *memory, covey_dtype dtype, int rows, int cols) {
  const covey_block_kernel *kernel = dtype == COVEY_F64 ? &covey_portable_f64 : &covey_portable_f32;
  const int64_t padded_rows = covey_ceil_div(rows, kernel->rows) * kernel->rows;
  const int pitch = (int)covey_ceil_div(cols, kernel->cols) * kernel->cols;
  memset(memory, 0, (size_t)(padded_rows * pitch * covey_dtype_size(kernel->dtype)));
  return (covey_cpu_sums){memory, kernel, rows, cols, pitch};
}

covey_status covey_cpu_new_scratch(covey_cpu_scratch **scratch) {
  *scratch = malloc(sizeof **scratch);
  if (*scratch) return COVEY_OK;
  return COVEY_FAIL(COVEY_OUT_OF_MEMORY, "no memory for %zu bytes of scratch", sizeof **scratch);
}
