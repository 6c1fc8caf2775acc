#include "support/matrix.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "support/parallel.h"

enum { LINES_PER_TASK = 32, STOCK_SIZE = 2048 };

int64_t matrix_draw_strides(matrix *x, rng *r, layout_style style, bool is_output) {
  bool row_major = rng_percent(r, 50);
  int64_t length = row_major ? x->cols : x->rows;
  int64_t lines = row_major ? x->rows : x->cols;
  if (length == 0) length = 1;
  int64_t step = 1, pitch = length, skew = 0;
  int64_t aligned_pitch = (length + 7) / 8 * 8;
  switch (style) {
  case LAYOUT_ALIGNED:
    pitch = aligned_pitch + (rng_percent(r, 40) ? 8 * rng_between(r, 1, 4) : 0);
    if (!is_output && rng_percent(r, 2)) pitch = 8; /* Overlapping windows. */
    skew = rng_percent(r, 50) ? 8 * rng_between(r, 1, 7) : 0;
    break;
  case LAYOUT_PACKED: break;
  case LAYOUT_ODD:
    pitch = rng_percent(r, 30) ? aligned_pitch : length + rng_between(r, 0, 9);
    skew = rng_percent(r, 70) ? rng_between(r, 1, 7) : 0;
    break;
  case LAYOUT_GENERAL:
    step = rng_between(r, 1, 3);
    /* Half keep a fast path's alignment, so that only a sign or a zero rules it out. */
    skew = rng_percent(r, 50) ? rng_between(r, 1, 7) : 0;
    pitch = step * (skew ? length + rng_between(r, 0, 3) : aligned_pitch);
    if (rng_percent(r, 30)) step = -step;
    if (rng_percent(r, 40)) pitch = -pitch;
    if ((!is_output || length == 1) && rng_percent(r, 20)) step = 0;
    if ((!is_output || lines == 1) && rng_percent(r, 20)) pitch = 0;
    break;
  }
  x->row_stride = row_major ? pitch : step;
  x->col_stride = row_major ? step : pitch;
  return skew;
}

static int64_t reach(int64_t count, int64_t stride) { return count ? (count - 1) * stride : 0; }

int64_t matrix_span(const matrix *x) {
  return llabs(reach(x->rows, x->row_stride)) + llabs(reach(x->cols, x->col_stride)) + 1;
}

void matrix_reserve_stacks(matrix *x, arena *memory, int64_t skew, stacking inner, stacking outer,
                           const char *role) {
  const int64_t reaches[] = {reach(x->rows, x->row_stride), reach(x->cols, x->col_stride),
                             reach(inner.count, inner.stride), reach(outer.count, outer.stride)};
  int64_t below = 0, span = 1, size = facts_of(x->dtype)->size;
  for (int64_t i = 0; i < COUNT_OF(reaches); i++) {
    if (reaches[i] < 0) below -= reaches[i];
    span += llabs(reaches[i]);
  }
  x->buffer = arena_reserve(memory, (skew + span) * size, role, 0);
  x->origin = (skew + below) * size;
}

void matrix_reserve_stack(matrix *x, arena *memory, int64_t skew, int64_t count, int64_t stride,
                          const char *role) {
  matrix_reserve_stacks(x, memory, skew, (stacking){count, stride}, (stacking){1, 0}, role);
}

void matrix_reserve(matrix *x, arena *memory, int64_t skew, const char *role, int64_t owner) {
  matrix_reserve_stack(x, memory, skew, 1, 0, role);
  memory->buffers[x->buffer].owner = owner;
}

matrix matrix_of(arena *memory, covey_dtype dtype, int64_t rows, int64_t cols, int64_t row_stride,
                 int64_t col_stride, double value) {
  matrix x = {dtype, rows, cols, row_stride, col_stride, .constant = value};
  x.values = isnan(value) ? VALUES_PADDING : VALUES_CONSTANT;
  matrix_reserve(&x, memory, 0, "operand", 0);
  return x;
}

/* Values are picked from stocks that are already rounded, since rounding is what a fill would spend
 * its time on. Each is in the low bytes of its word. */
static uint64_t stocks[VALUES_CONSTANT + 1][COVEY_F64 + 1][STOCK_SIZE];

static void make_stocks(void) {
  for (const covey_dtype *dtype = all_dtypes; dtype < all_dtypes + COUNT_OF(all_dtypes); dtype++) {
    for (int i = 0; i < STOCK_SIZE; i++) {
      double real = (double)(int64_t)(rng_at(0, (uint64_t)i) >> 11) * 0x1p-52 - 1;
      element_store(*dtype, &stocks[VALUES_INTEGERS][*dtype][i], i % 17 - 8);
      element_store(*dtype, &stocks[VALUES_REALS][*dtype][i], real);
      element_store(*dtype, &stocks[VALUES_POSITIVE][*dtype][i], (2.5 + 1.5 * real) * 0x1p-8);
    }
  }
}

typedef struct filling {
  matrix x;
  const arena *memory;
} filling;

/* Problems may share an input, and rows may overlap, so two threads can fill one element. */
static void store_shared(void *element, int64_t size, uint64_t value) {
  switch (size) {
  case 2: __atomic_store_n((uint16_t *)element, (uint16_t)value, __ATOMIC_RELAXED); break;
  case 4: __atomic_store_n((uint32_t *)element, (uint32_t)value, __ATOMIC_RELAXED); break;
  default: __atomic_store_n((uint64_t *)element, value, __ATOMIC_RELAXED);
  }
}

static void fill_rows(void *argument, int64_t task) {
  const filling *job = argument;
  const matrix x = job->x;
  char *image = job->memory->before;
  int64_t size = facts_of(x.dtype)->size, step = x.col_stride * size;
  uint64_t constant = 0, nan = UINT64_MAX, last = STOCK_SIZE - 1;
  const uint64_t *stock = stocks[x.values][x.dtype];
  if (x.values == VALUES_CONSTANT) {
    element_store(x.dtype, &constant, x.constant);
    stock = &constant;
    last = 0;
  }
  for (int64_t i = task * LINES_PER_TASK; i < x.rows && i < (task + 1) * LINES_PER_TASK; i++) {
    int64_t offset = matrix_offset(&x, job->memory, i, 0);
    for (int64_t j = 0; j < x.cols; j++, offset += step) {
      /* A function of the address, so that elements that overlap agree. */
      uint64_t bits = rng_at(x.seed, (uint64_t)offset);
      uint64_t value = stock[bits >> 32 & last];
      if (x.nan_period && last && (uint32_t)bits % x.nan_period == 0) value = nan;
      store_shared(image + offset, size, value);
    }
  }
}

void matrix_fill(const matrix *x, const arena *memory) {
  if (!matrix_exists(x) || x->values == VALUES_PADDING) return;
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, make_stocks);
  filling job = {*x, memory};
  if (llabs(x->row_stride) < llabs(x->col_stride)) { /* Walk along memory. */
    job.x.rows = x->cols;
    job.x.cols = x->rows;
    job.x.row_stride = x->col_stride;
    job.x.col_stride = x->row_stride;
  }
  if (job.x.col_stride == 0 && job.x.cols > 1) job.x.cols = 1;
  if (job.x.row_stride == 0 && job.x.rows > 1) job.x.rows = 1;
  parallel_for((job.x.rows + LINES_PER_TASK - 1) / LINES_PER_TASK, fill_rows, &job);
}

void matrix_print(const matrix *x, const char *role) {
  if (!matrix_exists(x)) return;
  static const char *const values[] = {"NaN", "integers", "reals", "positive reals", "a constant"};
  printf("    %-4s %s, strides (%" PRId64 ", %" PRId64 "), byte %" PRId64 " of buffer %" PRId64
         ", holds %s%s\n",
         role, facts_of(x->dtype)->name, x->row_stride, x->col_stride, x->origin, x->buffer,
         values[x->values], x->nan_period ? " and some NaN" : "");
}

static inline void load_line(covey_dtype dtype, const char *from, int64_t stride, int64_t count,
                             double *values) {
  int64_t size = facts_of(dtype)->size;
  if (stride == 1)
    for (int64_t j = 0; j < count; j++) values[j] = element_load(dtype, from + j * size);
  else
    for (int64_t j = 0; j < count; j++) values[j] = element_load(dtype, from + j * stride * size);
}

void matrix_load_row(const matrix *x, const arena *memory, const char *image, int64_t i,
                     double *values) {
  if (x->cols == 0) return;
  const char *from = image + matrix_offset(x, memory, i, 0);
  switch (x->dtype) { /* With the dtype a constant, each loop is vectorised. */
  case COVEY_F16: load_line(COVEY_F16, from, x->col_stride, x->cols, values); break;
  case COVEY_BF16: load_line(COVEY_BF16, from, x->col_stride, x->cols, values); break;
  case COVEY_F32: load_line(COVEY_F32, from, x->col_stride, x->cols, values); break;
  default: load_line(COVEY_F64, from, x->col_stride, x->cols, values);
  }
}

void matrix_undo(const matrix *x, const arena *memory, int64_t i, int64_t j, int64_t count) {
  int64_t run = x->col_stride == 1 ? count : 1;
  for (int64_t done = 0; done < count; done += run) {
    int64_t offset = matrix_offset(x, memory, i, j + done);
    memcpy(memory->after + offset, memory->before + offset,
           (size_t)(run * facts_of(x->dtype)->size));
  }
}

bool matrix_undo_spoiled(const matrix *x, const arena *memory) {
  size_t size = (size_t)facts_of(x->dtype)->size;
  bool is_spoiled = true;
  for (int64_t i = 0; i < x->rows && x->cols > 0; i++) {
    for (int64_t j = 0; j < x->cols; j++) {
      int64_t at = matrix_offset(x, memory, i, j);
      is_spoiled &= isnan(element_load(x->dtype, memory->after + at)) &&
                    memcmp(memory->after + at, memory->before + at, size) != 0;
    }
    matrix_undo(x, memory, i, 0, x->cols);
  }
  return is_spoiled;
}

bool matrix_is_full_of(const matrix *x, const arena *memory, const char *image, double value) {
  for (int64_t i = 0; i < x->rows; i++) {
    for (int64_t j = 0; j < x->cols; j++) {
      double got = element_load(x->dtype, image + matrix_offset(x, memory, i, j));
      if (got == value) continue;
      printf("  (%" PRId64 ", %" PRId64 ") of %" PRId64 " by %" PRId64 " is %.9g, not %.9g\n", i, j,
             x->rows, x->cols, got, value);
      return false;
    }
  }
  return true;
}

covey_output matrix_output(const matrix *x, const arena *memory) {
  char *data = matrix_exists(x) ? memory->buffers[x->buffer].on_device + x->origin : NULL;
  return (covey_output){data, x->row_stride, x->col_stride};
}

covey_input matrix_input(const matrix *x, const arena *memory) {
  covey_output view = matrix_output(x, memory);
  return (covey_input){view.data, view.row_stride, view.col_stride};
}
