/* Chooses a product's orientation, parts of K, slabs and tiles. */
#include "cpu/tile.h"

enum {
  LEAST_TILE_ROWS = 24,
  LEAST_DOT_DEPTH = 32, /* A shorter dot product spends its time adding up lanes. */
  LEAST_STREAM = 256,   /* Columns or rows. Fewer of both are read as fast by panels. */
  STREAM_DEPTH = 8 * COVEY_CPU_RUNS_IN_CARRY, /* A run of streams has 8 rows or more. */
  THIN_RUN = 32, /* A thin product often stands for a plain sum, which torch takes in short runs. */
  LEAST_PART_DEPTH = 4096, /* A shorter part of K spends too much on its partial sums. */
  MOST_PARTS = 128,
  DEPTH_UNIT = 16 /* So that each slab starts as well aligned as the first. */
};

/* Vectors run along D's rows, unless its columns are dense instead, or are too few to fill one. */
static bool is_better_transposed(const covey_gemm_problem *p) {
  const bool is_thin = covey_min(p->m, p->n) <= COVEY_CPU_THIN_ROWS;
  if (is_thin && p->k >= LEAST_STREAM) return p->n < p->m;
  if (is_thin && p->m > LEAST_STREAM && p->k >= LEAST_DOT_DEPTH * p->n) return true;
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

void covey_cpu_orient(const covey_gemm_problem *p, covey_dtypes dtypes,
                      covey_cpu_product *product) {
  const bool is_quantized = covey_cpu_is_quantized(product);
  if (is_quantized) covey_cpu_orient_quantized(&product->quantized.b, p->k, p->n);
  const bool has_quantized_a = covey_cpu_has_quantized_a(product);
  if (has_quantized_a) covey_cpu_orient_a(&product->quantized.a_transposed, p->k, p->m);
  const bool transposed = !is_quantized && is_better_transposed(p);
  const covey_input absent = {0}, d = covey_input_of(p->d);
  const covey_cpu_matrix a =
      oriented(has_quantized_a ? absent : p->a, dtypes.in, p->m, p->k, transposed);
  const covey_cpu_matrix b =
      oriented(is_quantized ? absent : p->b, dtypes.in, p->k, p->n, transposed);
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

static bool has_dense_rows_of(const covey_cpu_matrix *x, covey_dtype dtype) {
  return !x->data || (x->dtype == dtype && x->col_stride == 1);
}

/* Whether D and at most one addend are all that a kernel that writes this dtype has to deal with.
 */
static bool has_simple_epilogue(const covey_cpu_product *p, covey_dtype dtype) {
  return !(p->c.data && p->bias.data) && has_dense_rows_of(&p->d, dtype) &&
         has_dense_rows_of(&p->c, dtype) && has_dense_rows_of(&p->bias, dtype);
}

static bool is_outer(const covey_cpu_product *p) {
  /* Blocks cannot write 16 bits, so there even short rows are worth it. */
  const bool is_worthwhile = p->n > LEAST_STREAM || covey_dtype_is_half(p->d.dtype);
  return p->k > 0 && p->k <= COVEY_CPU_THIN_ROWS && is_worthwhile &&
         has_simple_epilogue(p, p->d.dtype);
}

static covey_cpu_method method_for(const covey_cpu_product *p) {
  const bool may_pair = p->pairs && p->k >= COVEY_CPU_LEAST_PAIRED;
  if (covey_cpu_is_quantized(p)) {
    const bool is_thin = p->m <= COVEY_CPU_THIN_ROWS && p->k >= LEAST_DOT_DEPTH;
    if (is_thin && !p->quantized.b.is_transposed && covey_cpu_has_runs(&p->quantized.b))
      return COVEY_CPU_DOTS;
    return may_pair ? COVEY_CPU_PAIRS : COVEY_CPU_BLOCKS;
  }
  if (is_outer(p)) return COVEY_CPU_OUTER;
  if (p->m > COVEY_CPU_THIN_ROWS) return may_pair ? COVEY_CPU_PAIRS : COVEY_CPU_BLOCKS;
  /* Pairs halve the time to turn B round, so dots of several rows gain only on a longer K. */
  if (p->b.row_stride == 1 && p->k >= LEAST_DOT_DEPTH * (may_pair ? p->m : covey_min(p->m, 2)))
    return COVEY_CPU_DOTS;
  const bool is_large = p->n > LEAST_STREAM || p->k >= LEAST_STREAM;
  if (p->b.col_stride == 1 && is_large) return COVEY_CPU_STREAMS;
  return may_pair && p->b.row_stride == 1 && p->k < LEAST_STREAM ? COVEY_CPU_PAIRS
                                                                 : COVEY_CPU_BLOCKS;
}

static int64_t parts_of(int64_t whole, int64_t most) {
  return whole <= most ? 1 : covey_ceil_div(whole, most);
}

/* The size that cuts `whole` into about this many parts, in whole units if there are several. */
static int part_size(int64_t whole, int64_t parts, int64_t unit, int64_t most) {
  if (parts == 1) return (int)whole;
  return (int)covey_min(most, covey_ceil_div(whole, parts * unit) * unit);
}

static int64_t sums_in(int bytes, covey_dtypes dtypes) {
  return covey_cpu_elements_in(bytes, covey_accumulator_dtype(dtypes.in));
}

static int64_t most_slab_depth(const covey_cpu_product *p, covey_dtypes dtypes) {
  if (p->method == COVEY_CPU_PAIRS) return p->pairs->slab_depth;
  if (p->method == COVEY_CPU_DOTS) return COVEY_CPU_THIN_SIDE;
  if (p->method == COVEY_CPU_STREAMS) return STREAM_DEPTH;
  if (p->m <= COVEY_CPU_THIN_ROWS && p->k >= LEAST_STREAM) return THIN_RUN;
  return p->k <= COVEY_CPU_WHOLE_DEPTH ? COVEY_CPU_WHOLE_DEPTH
                                       : sums_in(COVEY_CPU_SLAB_BYTES, dtypes);
}

/* Vectors decode a quantised B fastest in whole units. */
static bool is_decoded_along_k(const covey_cpu_product *p) {
  return covey_cpu_is_quantized(p) && !p->quantized.b.is_transposed;
}

/* This decides the result's bits, so it may depend on nothing but the problem. */
static void cut_k(covey_cpu_product *p, covey_dtypes dtypes, const covey_cpu_pair_kernel *pairs) {
  p->pairs = covey_cpu_has_quantized_a(p) ? NULL : pairs; /* Pairs would round both factors. */
  p->method = method_for(p);
  p->parts = 1;
  p->part_depth = p->k;
  if (p->k >= 2 * LEAST_PART_DEPTH) {
    const int64_t fitting = sums_in(COVEY_CPU_PARTIAL_BYTES, dtypes) / p->m / p->n;
    const int64_t parts = covey_min(covey_min(fitting, MOST_PARTS), p->k / LEAST_PART_DEPTH);
    const int64_t unit = is_decoded_along_k(p) ? COVEY_CPU_DECODED_UNIT : DEPTH_UNIT;
    if (parts > 1) p->part_depth = covey_ceil_div(p->k, parts * unit) * unit;
    p->parts = covey_ceil_div(p->k, p->part_depth);
  }
  int64_t most = most_slab_depth(p, dtypes);
  int64_t unit = p->method == COVEY_CPU_PAIRS ? 2 * DEPTH_UNIT : DEPTH_UNIT;
  if (is_decoded_along_k(p) && most >= COVEY_CPU_DECODED_UNIT) {
    unit = COVEY_CPU_DECODED_UNIT;
    most -= most % unit;
  }
  p->slab_depth = part_size(p->part_depth, parts_of(p->part_depth, most), unit, most);
  p->slabs_in_carry = covey_cpu_takes_blocks(p) ? COVEY_CPU_RUNS_IN_CARRY : 1;
}

size_t covey_cpu_partial_bytes(covey_cpu_product *p, covey_dtypes dtypes,
                               const covey_cpu_pair_kernel *pairs) {
  cut_k(p, dtypes, pairs);
  return p->parts > 1 ? (size_t)(p->parts * p->m * p->n * covey_accumulator_size(dtypes.in)) : 0;
}

static bool can_write_from_registers(const covey_cpu_product *p, covey_dtypes dtypes) {
  if (!covey_cpu_takes_blocks(p)) return p->method == COVEY_CPU_OUTER;
  const covey_dtype accumulator = covey_accumulator_dtype(dtypes.in);
  const bool is_short = p->parts == 1 && p->k <= (int64_t)p->slab_depth * p->slabs_in_carry;
  return p->k > 0 && is_short &&
         has_simple_epilogue(p, p->method == COVEY_CPU_PAIRS ? p->d.dtype : accumulator);
}

static int64_t most_tile_cols(const covey_cpu_product *p, int64_t panel) {
  /* Streams pass over their sums all the time, and outer products over B. Those should fit the L1
   * cache. */
  if (p->method == COVEY_CPU_STREAMS) return COVEY_CPU_THIN_SIDE / p->m / panel * panel;
  if (p->method == COVEY_CPU_OUTER) return COVEY_CPU_THIN_SIDE / p->k / panel * panel;
  return p->method == COVEY_CPU_PAIRS ? p->pairs->tile_cols : COVEY_CPU_TILE_COLS;
}

void covey_cpu_cut_product(covey_cpu_product *product, covey_dtypes dtypes,
                           const covey_cpu_pair_kernel *pairs, int64_t jobs_wanted,
                           covey_cpu_split *split) {
  cut_k(product, dtypes, pairs);
  product->writes_from_registers = can_write_from_registers(product, dtypes);
  product->split = split;
  const int64_t tiles_wanted = split ? covey_ceil_div(jobs_wanted, product->parts) : jobs_wanted;
  const int64_t m = product->m, n = product->n, panel = sums_in(COVEY_CPU_PANEL_BYTES, dtypes);
  const covey_cpu_method method = product->method;
  const int64_t most_rows = method == COVEY_CPU_PAIRS ? pairs->tile_rows : COVEY_CPU_TILE_ROWS;
  const int64_t most_cols = most_tile_cols(product, panel);
  int64_t least_cols = method == COVEY_CPU_DOTS ? 8 : panel;
  if (covey_cpu_is_quantized(product) && !is_decoded_along_k(product))
    least_cols = COVEY_CPU_DECODED_UNIT;

  int64_t down = parts_of(m, most_rows), across = parts_of(n, most_cols);
  while (down * across < tiles_wanted) {
    const bool may_cut_rows = m >= (down + 1) * LEAST_TILE_ROWS,
               may_cut_cols = n >= (across + 1) * least_cols;
    if (!may_cut_rows && !may_cut_cols) break;
    const bool cuts_rows = may_cut_rows && (!may_cut_cols || m * across >= n * down);
    down += cuts_rows;
    across += !cuts_rows;
  }
  product->tile_rows =
      part_size(m, down, method == COVEY_CPU_PAIRS ? pairs->row_unit : 1, most_rows);
  product->tile_cols = part_size(n, across, least_cols, most_cols);
  product->tiles_down = parts_of(m, product->tile_rows);
  product->tiles = product->tiles_down * parts_of(n, product->tile_cols);
}

covey_cpu_tile covey_cpu_tile_at(const covey_cpu_product *product, int64_t job) {
  const int64_t part = product->split ? job / product->tiles : 0,
                index = job - part * product->tiles;
  const int64_t row = index ? index % product->tiles_down * product->tile_rows : 0;
  const int64_t col = index ? index / product->tiles_down * product->tile_cols : 0;
  return (covey_cpu_tile){product,
                          row,
                          col,
                          (int)covey_min(product->tile_rows, product->m - row),
                          (int)covey_min(product->tile_cols, product->n - col),
                          part};
}
