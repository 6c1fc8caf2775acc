#include "support/gemm/checkpoint.h"

static void make_column_major(matrix *x) {
  x->row_stride = 1;
  x->col_stride = x->rows;
}

void product_use_checkpoint(product *p, arena *memory, checkpoint_format format, int64_t groups) {
  quantized *x = &p->weights;
  *x = (quantized){format.element, COVEY_PAIRED_ROWS, groups, p->k, .cols = p->n};
  quantized_pack_bytes(x);
  x->scales = packed_scales(x, format.scale_type, format.block_k, format.block_n);
  if (format.has_global_scales) x->global_scales = packed_scales(x, COVEY_SCALE_F32, 0, 1);
  make_column_major(&x->bytes.first);
  make_column_major(&x->scales.at.first);
  quantized_reserve(x, memory, 0, 0);
  p->b = x->bytes.first;
}

void product_use_quantized_a(product *p, arena *memory, checkpoint_format format, int64_t groups) {
  quantized *x = &p->quantized_a;
  *x = (quantized){format.element, COVEY_PAIRED_COLS, groups, p->m, .cols = p->k};
  quantized_pack_bytes(x);
  x->scales = packed_scales(x, format.scale_type, format.block_n, format.block_k);
  quantized_reserve(x, memory, 0, 0);
  p->a = x->bytes.first;
}

void checkpoint_set_bytes(const quantized *x, const arena *memory, int64_t first, int64_t end,
                          int byte) {
  const matrix *bytes = &x->bytes.first;
  memset(memory->before + matrix_offset(bytes, memory, 0, first), byte,
         (size_t)((end - first) * bytes->rows));
}

static void set_scales(const quantized *x, const scale_grid *grid, const arena *memory,
                       double value) {
  for (int64_t g = 0; g < x->groups; g++)
    for (int64_t i = 0; i < grid->at.first.rows; i++)
      for (int64_t j = 0; j < grid->at.first.cols; j++) scale_store(grid, memory, g, i, j, value);
}

void checkpoint_set_all(const quantized *x, const arena *memory, int byte, double scale) {
  checkpoint_set_bytes(x, memory, 0, x->groups * x->cols, byte);
  set_scales(x, &x->scales, memory, scale);
  set_scales(x, &x->global_scales, memory, 1);
}
