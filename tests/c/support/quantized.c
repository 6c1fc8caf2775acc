#include "support/quantized.h"

#include <inttypes.h>
#include <pthread.h>

enum { CODES = 256, NAN_CODE = 0xff, NANS_IN_A_MATRIX = 2 };

static double e4m3_value(unsigned code) {
  int exponent = (int)(code >> 3 & 15), fraction = (int)(code & 7);
  if (exponent == 15 && fraction == 7) return (double)NAN;
  double size = exponent ? ldexp(1 + fraction / 8.0, exponent - 7) : ldexp(fraction / 8.0, -6);
  return code & 128 ? -size : size;
}

double element_value(covey_element element, unsigned code) {
  static const double e2m1[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  if (element == COVEY_E4M3) return e4m3_value(code);
  if (element == COVEY_INT4) return (double)code - 8;
  return code < 8 ? e2m1[code] : -e2m1[code - 8];
}

/* Worked out once, since a tester spends its time on these. */
static struct {
  double values[CODES];
  uint8_t stocks[WEIGHTS_UNITS + 1][CODES]; /* Bytes to pick from. */
} tables[COVEY_INT4 + 1];

static bool suits(weight_kind kind, double value) {
  if (kind == WEIGHTS_UNITS) return value == 0 || fabs(value) == 1;
  if (kind == WEIGHTS_INTEGERS) return fabs(value) <= 4 && fmod(value, 1) == 0;
  return kind == WEIGHTS_HALVES ? fabs(value) <= 8 && fmod(value, 0.5) == 0 : !isnan(value);
}

static void make_tables(void) {
  for (covey_element element = COVEY_E4M3; element <= COVEY_INT4; element++) {
    double *values = tables[element].values;
    unsigned mask = element == COVEY_E4M3 ? 255 : 15, shift = element == COVEY_E4M3 ? 0 : 4;
    for (unsigned code = 0; code <= mask; code++) values[code] = element_value(element, code);
    for (weight_kind kind = WEIGHTS_REALS; kind <= WEIGHTS_UNITS; kind++) {
      for (unsigned byte = 0, count = 0; count < CODES; byte = (byte + 1) % CODES) {
        if (suits(kind, values[byte & mask]) && suits(kind, values[byte >> shift]))
          tables[element].stocks[kind][count++] = (uint8_t)byte;
      }
    }
  }
}

static void need_tables(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, make_tables);
}

static bool is_paired(const quantized *x, covey_pairing side) {
  return x->element != COVEY_E4M3 && x->pairing == side;
}

static stored_stack packed(covey_dtype dtype, int64_t rows, int64_t cols) {
  return (stored_stack){{dtype, rows, cols, cols, 1, .is_mask = dtype == COVEY_DTYPE_DEFAULT},
                        rows * cols};
}

void quantized_pack_bytes(quantized *x) {
  x->bytes = packed(COVEY_DTYPE_DEFAULT, is_paired(x, COVEY_PAIRED_ROWS) ? x->rows / 2 : x->rows,
                    is_paired(x, COVEY_PAIRED_COLS) ? x->cols / 2 : x->cols);
}

static int64_t block_of(int64_t index, int64_t block) { return block ? index / block : 0; }

scale_grid packed_scales(const quantized *x, covey_scale_type type, int64_t block_rows,
                         int64_t block_cols) {
  static const covey_dtype dtypes[COVEY_SCALE_E8M0 + 1] = {[COVEY_SCALE_F32] = COVEY_F32,
                                                           [COVEY_SCALE_BF16] = COVEY_BF16,
                                                           [COVEY_SCALE_F16] = COVEY_F16};
  return (scale_grid){packed(dtypes[type], x->rows ? block_of(x->rows - 1, block_rows) + 1 : 0,
                             x->cols ? block_of(x->cols - 1, block_cols) + 1 : 0),
                      type, block_rows, block_cols};
}

static void reserve(stored_stack *x, arena *memory, int64_t skew, int64_t groups, const char *role,
                    int64_t owner) {
  if (!matrix_exists(&x->first)) return;
  matrix_reserve_stack(&x->first, memory, skew, groups, x->stride, role);
  memory->buffers[x->first.buffer].owner = owner;
}

void quantized_reserve(quantized *x, arena *memory, int64_t skew, int64_t owner) {
  reserve(&x->bytes, memory, skew, x->groups, "quantised bytes", owner);
  reserve(&x->scales.at, memory, skew, x->groups, "scales", owner);
  reserve(&x->global_scales.at, memory, skew, x->groups, "global scales", owner);
}

static int64_t offset_of(const stored_stack *x, const arena *memory, int64_t group, int64_t i,
                         int64_t j) {
  return matrix_offset(&x->first, memory, i, j) +
         group * x->stride * facts_of(x->first.dtype)->size;
}

void scale_store(const scale_grid *grid, const arena *memory, int64_t group, int64_t i, int64_t j,
                 double value) {
  uint8_t *to = (uint8_t *)memory->before + offset_of(&grid->at, memory, group, i, j);
  if (!grid->at.first.is_mask) {
    element_store(grid->at.first.dtype, to, value);
  } else if (isnan(value)) {
    *to = NAN_CODE;
  } else if (grid->type == COVEY_SCALE_E8M0) {
    *to = (uint8_t)(ilogb(value) + 127);
  } else {
    int exponent = ilogb(value), eighths = (int)ldexp(fabs(value), 3 - exponent);
    *to = (uint8_t)((value < 0 ? 128 : 0) + 8 * (exponent + 7) + eighths - 8);
  }
}

static double scale_load(const scale_grid *grid, const arena *memory, weight_place at) {
  if (!matrix_exists(&grid->at.first)) return 1;
  const uint8_t *from = (uint8_t *)memory->before + offset_of(&grid->at, memory, at.group,
                                                              block_of(at.row, grid->block_rows),
                                                              block_of(at.col, grid->block_cols));
  if (grid->type == COVEY_SCALE_E4M3) return tables[COVEY_E4M3].values[*from];
  if (grid->type == COVEY_SCALE_E8M0)
    return *from == NAN_CODE ? (double)NAN : ldexp(1, *from - 127);
  return element_load(grid->at.first.dtype, from);
}

static bool is_nan_at(const quantized *x, const matrix *array, uint64_t bits) {
  return x->has_nans && (bits >> 40) % (uint64_t)(array->rows * array->cols + 8) < NANS_IN_A_MATRIX;
}

/* The last grid that exists brings the elements down to the amplitude. */
static double draw_scale_value(const quantized *x, const scale_grid *grid, uint64_t bits) {
  bool is_global = grid == &x->global_scales;
  if (x->values != WEIGHTS_REALS)
    return (double)(1 << bits % (x->values != WEIGHTS_UNITS && !is_global ? 3 : 2));
  double most = 2;
  if (is_global || !matrix_exists(&x->global_scales.at.first))
    most = x->amplitude / (x->element == COVEY_E4M3 ? 448 : 8);
  if (grid->type == COVEY_SCALE_E4M3) most = fmax(most, 0x1p-4);
  bool is_negative = grid->type != COVEY_SCALE_E8M0 && bits % 8 == 0;
  return (is_negative ? -most : most) * (0.25 + 0.75 * (double)(bits >> 8 & 0xffffff) * 0x1p-24);
}

static int64_t distinct_groups(const quantized *x, const stored_stack *stack) {
  return stack->stride == 0 && x->groups > 1 ? 1 : x->groups;
}

static void fill_scales(const quantized *x, const scale_grid *grid, const arena *memory, rng *r) {
  const matrix *first = &grid->at.first;
  for (int64_t g = 0; g < distinct_groups(x, &grid->at) && matrix_exists(first); g++) {
    for (int64_t i = 0; i < first->rows; i++) {
      for (int64_t j = 0; j < first->cols; j++) {
        uint64_t bits = rng_next(r);
        bool is_nan = grid == &x->scales && is_nan_at(x, first, bits);
        scale_store(grid, memory, g, i, j, is_nan ? (double)NAN : draw_scale_value(x, grid, bits));
      }
    }
  }
}

void quantized_fill(const quantized *x, const arena *memory) {
  if (!x->element || x->values == WEIGHTS_PADDING) return;
  need_tables();
  const matrix *first = &x->bytes.first;
  const uint8_t *stock = tables[x->element].stocks[x->values];
  for (int64_t g = 0; g < distinct_groups(x, &x->bytes); g++) {
    for (int64_t i = 0; i < first->rows; i++) {
      int64_t at = offset_of(&x->bytes, memory, g, i, 0);
      for (int64_t j = 0; j < first->cols; j++, at += first->col_stride) {
        uint64_t bits = rng_at(x->seed, (uint64_t)at);
        bool is_nan = x->element == COVEY_E4M3 && is_nan_at(x, first, bits);
        ((uint8_t *)memory->before)[at] = is_nan ? (uint8_t)(bits | 127) : stock[bits % CODES];
      }
    }
  }
  rng r = {x->seed};
  fill_scales(x, &x->scales, memory, &r);
  fill_scales(x, &x->global_scales, memory, &r);
}

void quantized_spoil_group(const quantized *x, const arena *memory, int64_t group) {
  const scale_grid *grid = &x->scales;
  if (!matrix_exists(&grid->at.first) || grid->at.stride == 0) return;
  for (int64_t i = 0; i < grid->at.first.rows; i++)
    for (int64_t j = 0; j < grid->at.first.cols; j++)
      scale_store(grid, memory, group, i, j, (double)NAN);
}

static int64_t first_block_from(int64_t index, int64_t block) {
  return index ? block_of(index - 1, block) + 1 : 0;
}

void quantized_spoil_from(const quantized *x, const arena *memory, int64_t row, int64_t col) {
  for (int64_t g = 0; g < distinct_groups(x, &x->bytes); g++)
    for (int64_t i = row; i < x->rows; i++)
      for (int64_t j = col; j < x->cols; j++)
        ((uint8_t *)memory->before)[offset_of(&x->bytes, memory, g, i, j)] = NAN_CODE;
  const scale_grid *grid = &x->scales;
  for (int64_t g = 0; g < distinct_groups(x, &grid->at); g++)
    for (int64_t i = first_block_from(row, grid->block_rows); i < grid->at.first.rows; i++)
      for (int64_t j = first_block_from(col, grid->block_cols); j < grid->at.first.cols; j++)
        scale_store(grid, memory, g, i, j, (double)NAN);
}

static void scale_row(const scale_grid *grid, const arena *memory, weight_place at, int64_t count,
                      double *values) {
  int64_t block = grid->block_cols;
  for (int64_t j = 0; j < count && matrix_exists(&grid->at.first);) {
    double scale = scale_load(grid, memory, at);
    int64_t run = block ? block - at.col % block : count;
    for (; run > 0 && j < count; run--, at.col++) values[j++] *= scale;
  }
}

void quantized_load_row(const quantized *x, const arena *memory, weight_place from, int64_t count,
                        double *values) {
  need_tables();
  bool pairs_rows = is_paired(x, COVEY_PAIRED_ROWS), pairs_cols = is_paired(x, COVEY_PAIRED_COLS);
  int64_t line = offset_of(&x->bytes, memory, from.group, pairs_rows ? from.row / 2 : from.row, 0);
  for (int64_t j = 0; j < count; j++) {
    int64_t col = from.col + j;
    unsigned code =
        (uint8_t)memory->before[line + (pairs_cols ? col / 2 : col) * x->bytes.first.col_stride];
    if (pairs_rows || pairs_cols) code = (pairs_rows ? from.row : col) % 2 ? code / 16 : code % 16;
    values[j] = tables[x->element].values[code];
  }
  scale_row(&x->scales, memory, from, count, values);
  scale_row(&x->global_scales, memory, from, count, values);
}

static covey_scales scales_record(const scale_grid *grid, const arena *memory) {
  covey_input first = matrix_input(&grid->at.first, memory);
  return (covey_scales){first.data,       grid->at.stride,  first.row_stride,  first.col_stride,
                        grid->block_rows, grid->block_cols, .type = grid->type};
}

covey_quantization quantized_record(const quantized *x, const arena *memory) {
  return (covey_quantization){x->element, x->pairing, scales_record(&x->scales, memory),
                              .global_scales = scales_record(&x->global_scales, memory)};
}

static void describe_strides(const stored_stack *x, FILE *line) {
  fprintf(line, " (%" PRId64 ",%" PRId64 ")%+" PRId64, x->first.row_stride, x->first.col_stride,
          x->stride);
}

static void describe_grid(const scale_grid *grid, const char *prefix, FILE *line) {
  static const char *const types[] = {"f32", "bf16", "f16", "e4m3", "e8m0"};
  if (!matrix_exists(&grid->at.first)) return;
  fprintf(line, ", %s%s %" PRId64 "x%" PRId64, prefix, types[grid->type], grid->block_rows,
          grid->block_cols);
  describe_strides(&grid->at, line);
}

void quantized_describe(const quantized *x, FILE *line) {
  static const char *const elements[] = {"plain", "e4m3", "e2m1", "int4"};
  fprintf(line, "%s", elements[x->element]);
  if (x->element != COVEY_E4M3)
    fprintf(line, " paired %s", x->pairing == COVEY_PAIRED_ROWS ? "rows" : "columns");
  describe_strides(&x->bytes, line);
  fprintf(line, " @%" PRId64, x->bytes.first.origin % 16);
  describe_grid(&x->scales, "", line);
  describe_grid(&x->global_scales, "global ", line);
  if (x->has_nans) fprintf(line, ", some NaN");
}
