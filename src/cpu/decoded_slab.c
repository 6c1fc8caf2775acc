#include "cpu/decoded_slab.h"

#include "cpu/element.h"

static void decode_one_by_one(const covey_cpu_quantized *b, int rows, int cols,
                              covey_cpu_matrix to) {
  for (int col = 0; col < cols; ++col) {
    for (int row = 0; row < rows; ++row) {
      covey_store_element(to.data, row + col * to.col_stride, to.dtype,
                          covey_weight_at(&b->stack, b->group, b->row + row, b->col + col));
    }
  }
}

static covey_cpu_matrix decode_slab(const covey_cpu_kernels *kernels, const covey_cpu_quantized *b,
                                    int depth, int cols, covey_dtype dtype, void *room,
                                    covey_cpu_scratch *scratch) {
  const int length = b->is_transposed ? cols : depth, lines = b->is_transposed ? depth : cols;
  const covey_cpu_matrix to = {room, 1, COVEY_CPU_DECODED_PITCH(length), dtype};
  if (covey_cpu_has_runs(b)) {
    kernels->decode(b, length, lines, to, scratch);
  } else {
    decode_one_by_one(b, length, lines, to);
  }
  return b->is_transposed ? covey_cpu_transposed(to) : to;
}

covey_cpu_matrix covey_cpu_decode_a(const covey_cpu_kernels *kernels,
                                    const covey_cpu_quantized *a_transposed,
                                    const covey_cpu_slab *slab, covey_cpu_scratch *scratch) {
  return covey_cpu_transposed(decode_slab(kernels, a_transposed, slab->depth, slab->rows, COVEY_F32,
                                          scratch->decoded_a, scratch));
}

covey_cpu_matrix covey_cpu_decode_b(const covey_cpu_kernels *kernels, const covey_cpu_quantized *b,
                                    const covey_cpu_slab *slab, covey_cpu_scratch *scratch) {
  return decode_slab(kernels, b, slab->depth, slab->cols, slab->a.dtype, &scratch->decoded_b,
                     scratch);
}

void covey_cpu_expect_quantized(covey_cpu_ahead *ahead, const covey_cpu_quantized *b, int depth,
                                int cols) {
  if (!covey_cpu_has_runs(b)) return;
  const int length = b->is_transposed ? cols : depth, lines = b->is_transposed ? depth : cols;
  covey_cpu_expect_region(
      ahead,
      (covey_cpu_region){.start = (uintptr_t)covey_byte_at(&b->stack, b->group, b->row, b->col),
                         .pitch = lines > 1 ? b->stack.col_bytes : 0,
                         .bytes = ((length - 1) >> b->stack.pairs_rows) + 1,
                         .runs = lines});
}
