/* Chooses a product's orientation, tiles and slabs. */
#include "cpu/tile.h"

enum {
  LEAST_TILE_ROWS = 24,
  LEAST_DOT_DEPTH = 64, /* A shorter dot product spends its time adding up lanes. */
  LEAST_STREAM = 256,   /* Columns. Fewer are read as fast by panels. */
  DEPTH_UNIT = 16       /* So that each slab starts as well aligned as the first. */
};

/* Vectors run along D's rows, unless its columns are dense instead, or are too few to fill one. */
static bool is_better_transposed(const covey_gemm_problem *p) {
  const bool few_rows = p->m <= COVEY_CPU_THIN_ROWS / 2, few_cols = p->n <= COVEY_CPU_THIN_ROWS / 2;
  if (few_rows != few_cols && p->k >= 4 * LEAST_DOT_DEPTH) return few_cols;
  return p->n == 1 ? p->m > 1 : p->d.col_stride != 1 && p->d.row_stride == 1 && p->m > 1;
}

/* The stride along a side of length 1 may be anything, so it is made what the kernels like best. */
static covey_cpu_matrix oriented(covey_input input, covey_dtype dtype, int64_t rows, int64_t cols,
                                 bool transposed) {
  covey_cpu_matrix x = covey_cpu_matrix_of(input, dtype);
  if (rows == 1) x.row_stride = transposed;
  if (cols == 1) x.col_stride = !transposed;
  return transposed ? covey_cpu_transposed(x) : x;
}

static void orient(const covey_gemm_problem *p, covey_dtypes dtypes, covey_cpu_product *product) {
  const bool transposed = is_better_transposed(p);
  const covey_input absent = {0}, d = covey_input_of(p->d);
  const covey_cpu_matrix a = oriented(p->a, dtypes.in, p->m, p->k, transposed);
  const covey_cpu_matrix b = oriented(p->b, dtypes.in, p->k, p->n, transposed);
  product->m = transposed ? p->n : p->m;
  product->n = transposed ? p->m : p->n;
  product->k = covey_has_product(p) ? p->k : 0;
  product->a = transposed ? b : a;
  product->b = transposed ? a : b;
  product->c = oriented(p->beta != 0 ? p->c : absent, dtypes.out, p->m, p->n, transposed);
  product->bias = oriented(p->bias, dtypes.bias, p->m, p->n, transposed);
  product->d = oriented(d, dtypes.out, p->m, p->n, transposed);
  product->alpha = p->alpha;
  product->beta = p->beta;
}

static covey_cpu_method method_for(const covey_cpu_product *p) {
  if (p->m > COVEY_CPU_THIN_ROWS) return COVEY_CPU_BLOCKS;
  if (p->b.row_stride == 1 && p->k >= LEAST_DOT_DEPTH) return COVEY_CPU_DOTS;
  return p->b.col_stride == 1 && p->n > LEAST_STREAM ? COVEY_CPU_STREAMS : COVEY_CPU_BLOCKS;
}

static int64_t parts_of(int64_t whole, int64_t most) {
  return whole <= most ? 1 : covey_ceil_div(whole, most);
}

/* The size that cuts `whole` into about this many parts, in whole units if there are several. */
static int part_size(int64_t whole, int64_t parts, int64_t unit, int64_t most) {
  if (parts == 1) return (int)whole;
  return (int)covey_min(most, covey_ceil_div(whole, parts * unit) * unit);
}

void covey_cpu_cut_product(const covey_gemm_problem *problem, covey_dtypes dtypes,
                           int64_t tiles_wanted, covey_cpu_product *product) {
  orient(problem, dtypes, product);
  const int64_t m = product->m, n = product->n, k = product->k;
  const bool is_f64 = dtypes.in == COVEY_F64;
  const int64_t panel = is_f64 ? COVEY_CPU_PANEL_BYTES / 8 : COVEY_CPU_PANEL_BYTES / 4;
  const covey_cpu_method method = product->method = method_for(product);
  /* Streams pass over their sums all the time, so those should fit the L1 cache. */
  const int64_t most_cols =
      method == COVEY_CPU_STREAMS ? COVEY_CPU_THIN_SIDE / m / panel * panel : COVEY_CPU_TILE_COLS;
  const int64_t least_cols = method == COVEY_CPU_DOTS ? 8 : panel;
  const int64_t block_depth = is_f64 ? COVEY_CPU_SLAB_BYTES / 8 : COVEY_CPU_SLAB_BYTES / 4;
  const int64_t most_depth = method == COVEY_CPU_BLOCKS ? block_depth : COVEY_CPU_THIN_SIDE;

  int64_t down = parts_of(m, COVEY_CPU_TILE_ROWS), across = parts_of(n, most_cols);
  while (down * across < tiles_wanted) {
    const bool may_cut_rows = m >= (down + 1) * LEAST_TILE_ROWS,
               may_cut_cols = n >= (across + 1) * least_cols;
    if (!may_cut_rows && !may_cut_cols) break;
    const bool cuts_rows = may_cut_rows && (!may_cut_cols || m * across >= n * down);
    down += cuts_rows;
    across += !cuts_rows;
  }
  product->tile_rows = part_size(m, down, 1, COVEY_CPU_TILE_ROWS);
  product->tile_cols = part_size(n, across, least_cols, most_cols);
  product->slab_depth = part_size(k, parts_of(k, most_depth), DEPTH_UNIT, most_depth);
  product->tiles_down = parts_of(m, product->tile_rows);
  product->tiles = product->tiles_down * parts_of(n, product->tile_cols);
}

covey_cpu_tile covey_cpu_tile_at(const covey_cpu_product *product, int64_t index) {
  const int64_t row = index ? index % product->tiles_down * product->tile_rows : 0;
  const int64_t col = index ? index / product->tiles_down * product->tile_cols : 0;
  return (covey_cpu_tile){product, row, col, (int)covey_min(product->tile_rows, product->m - row),
                          (int)covey_min(product->tile_cols, product->n - col)};
}
