/* A few rows times a B with dense columns, as dot products: turning B round would cost more than
 * all the multiplications. */
#ifndef COVEY_CPU_KERNELS_DOTS_H
#define COVEY_CPU_KERNELS_DOTS_H

#include "cpu/kernels/lanes.h"
#include "cpu/kernels/operands.h"

enum {
  DOT_ROWS = 4,
  DOT_COLS = MOST_SUMS < 16 || LANES < 4 ? 2 : 4,
  DOT_STEP = TERMS_IN_WORD * LANES,
  DOT_RUN = 32 * LANES
};

typedef struct dots {
  const real *a;
  int64_t a_pitch;
  const char *b[DOT_COLS];
  int64_t bytes_to_next; /* From each column to what is read in its place next. */
  int depth;
  real *out; /* Columns past the slab's land in its padding. */
  int64_t out_pitch;
  bool adds;
} dots;

INLINE void add_to_dots(covey_dtype dtype, int rows, int cols, const dots *x, int k, int count,
                        vector sums[DOT_ROWS][DOT_COLS]) {
  vector a[DOT_ROWS];
  UNROLLED for (int row = 0; row < rows; ++row) a[row] =
      read_terms(REAL_DTYPE, (const char *)(x->a + row * x->a_pitch + k / TERMS_IN_WORD), count);
  UNROLLED for (int col = 0; col < cols; ++col) {
    const char *from = x->b[col] + k * size_of(dtype);
    __builtin_prefetch((const char *)((uintptr_t)from + (uintptr_t)x->bytes_to_next), 0, 2);
    const vector b = held(read_terms(dtype, from, count));
    UNROLLED for (int row = 0; row < rows; ++row) sums[row][col] =
        add_terms(a[row], b, sums[row][col]);
  }
}

INLINE void clear_dots(int rows, int cols, vector sums[DOT_ROWS][DOT_COLS]) {
  UNROLLED for (int row = 0; row < rows; ++row) {
    UNROLLED for (int col = 0; col < cols; ++col) sums[row][col] = splat(0);
  }
}

INLINE void add_dots(int rows, int cols, vector run[DOT_ROWS][DOT_COLS],
                     vector sums[DOT_ROWS][DOT_COLS]) {
  UNROLLED for (int row = 0; row < rows; ++row) {
    UNROLLED for (int col = 0; col < cols; ++col) sums[row][col] += run[row][col];
  }
}

INLINE void write_dots(int rows, int cols, const dots *x, vector sums[DOT_ROWS][DOT_COLS]) {
  UNROLLED for (int row = 0; row < rows; ++row) {
    const vector folded = sums_of_lanes(sums[row], cols);
    real *out = x->out + row * x->out_pitch;
    UNROLLED for (int col = 0; col < cols; ++col) out[col] =
        (x->adds ? out[col] : 0) + folded[col * LANES / cols];
  }
}

INLINE void take_run(covey_dtype dtype, int rows, int cols, const dots *x, int first,
                     vector sums[DOT_ROWS][DOT_COLS]) {
  clear_dots(rows, cols, sums);
  const int end = (int)covey_min(first + DOT_RUN, x->depth), whole = end / DOT_STEP * DOT_STEP;
  if (whole < end) add_to_dots(dtype, rows, cols, x, whole, end - whole, sums);
  for (int k = first; k < whole; k += DOT_STEP)
    add_to_dots(dtype, rows, cols, x, k, DOT_STEP, sums);
}

INLINE void take_dots(covey_dtype dtype, int rows, int cols, dots *x) {
  vector sums[DOT_ROWS][DOT_COLS], run[DOT_ROWS][DOT_COLS];
  clear_dots(rows, cols, sums);
  for (int k = 0; k < x->depth; k += DOT_RUN) {
    take_run(dtype, rows, cols, x, k, run);
    add_dots(rows, cols, run, sums);
  }
  write_dots(rows, cols, x, sums);
}

static void take_dots_of_shape(covey_dtype dtype, int rows, int cols, dots *x) {
  (void)dtype;
  if (rows == 1 && cols == 1) {
    WITH_OPERAND_DTYPE(dtype, take_dots, 1, 1, x);
    return;
  }
  switch (rows) {
  case 1: WITH_OPERAND_DTYPE(dtype, take_dots, 1, DOT_COLS, x); break;
  case 2: WITH_OPERAND_DTYPE(dtype, take_dots, 2, DOT_COLS, x); break;
  case 3: WITH_OPERAND_DTYPE(dtype, take_dots, 3, DOT_COLS, x); break;
  default: WITH_OPERAND_DTYPE(dtype, take_dots, DOT_ROWS, DOT_COLS, x); break;
  }
}

static void multiply_by_dots(const covey_cpu_slab *slab, covey_cpu_scratch *scratch) {
  /* Rows that are read many times are worth aligning. */
  const bool is_narrow = slab->cols <= DOT_COLS;
  const bool stays = is_narrow && slab->a.dtype == REAL_DTYPE && slab->a.col_stride == 1;
  const covey_cpu_matrix a = stays ? slab->a : packed_a(slab, scratch);
  dots x = {.a_pitch = a.row_stride,
            .depth = slab->depth,
            .out_pitch = slab->out.row_stride,
            .adds = slab->start.data != NULL};
  x.bytes_to_next =
      (is_narrow ? slab->depth : DOT_COLS * slab->b.col_stride) * size_of(slab->b.dtype);
  for (int col = 0; col < slab->cols; col += DOT_COLS) {
    const int cols = (int)covey_min(DOT_COLS, slab->cols - col);
    for (int j = 0; j < DOT_COLS; ++j) x.b[j] = address_of(&slab->b, 0, col + (j < cols ? j : 0));
    for (int row = 0; row < slab->rows; row += DOT_ROWS) {
      const int rows = (int)covey_min(DOT_ROWS, slab->rows - row);
      x.a = (const real *)address_of(&a, row, 0);
      x.out = (real *)address_of(&slab->out, row, col);
      take_dots_of_shape(slab->b.dtype, rows, cols, &x);
    }
  }
}

#endif
