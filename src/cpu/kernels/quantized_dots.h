/* A few rows times a quantised B with dense columns. The weights never leave the registers. */
#ifndef COVEY_CPU_KERNELS_QUANTIZED_DOTS_H
#define COVEY_CPU_KERNELS_QUANTIZED_DOTS_H

#include "cpu/kernels/decode.h"
#include "cpu/kernels/dots.h"

static_assert(COVEY_CPU_SCALED_COLS % DOT_COLS == 0 && DOT_RUN % (MOST_PARTS * LANES) == 0,
              "only the last columns and the last step may be partial");
static_assert(COVEY_CPU_THIN_SIDE % COVEY_CPU_DECODED_UNIT == 0,
              "A's rows, filled up to whole steps, must fit the scratch");

/* Puts each step's elements of A where the weights that they meet come out. */
INLINE void deal_row(int bits, real *row, int depth) {
  const int count = neighbours_in_lane(bits);
  const int end = (depth + step_length(bits) - 1) / step_length(bits) * step_length(bits);
  for (int k = 0; k < end; k += count * LANES) {
    vector x[MOST_PARTS];
    UNROLLED for (int at = 0; at < count; ++at) x[at] =
        k + at * LANES < depth ? load(row + k + at * LANES) : splat(0);
    UNROLLED for (int round = 0; round < __builtin_ctz(LANES); ++round) interleave_all(x, count);
    UNROLLED for (int at = 0; at < count; ++at) store(row + k + at * LANES, x[at]);
  }
}

static covey_cpu_matrix dealt_a(const covey_cpu_slab *slab, int bits, covey_cpu_scratch *scratch) {
  const covey_cpu_matrix a =
      covey_cpu_padded(scratch->a, REAL_DTYPE, COVEY_CPU_IN_DECODED_UNITS(slab->depth));
  pack(&slab->a, slab->rows, slab->depth, (real *)a.data, a.row_stride);
  for (int row = 0; row < slab->rows; ++row) {
    real *line = (real *)address_of(&a, row, 0);
    bits == 4 ? deal_row(4, line, slab->depth) : deal_row(8, line, slab->depth);
  }
  return a;
}

typedef struct quantized_dots {
  decoder with;
  words tails[DOT_COLS]; /* Each column's last step, if that is partial. */
  const column *b;
  dots plain; /* Its `b` is not used. */
} quantized_dots;

/* All the bits of a step's first `count` elements. */
static words bits_of_first(int bits, int count) {
  uint8_t mask[VECTOR_BYTES] = {0};
  memset(mask, 0xFF, (size_t)(count * bits / 8));
  if (count * bits % 8) mask[count / 2] = 0x0F;
  return load_bytes(mask, VECTOR_BYTES);
}

INLINE void add_step(int bits, int rows, const quantized_dots *x, int k,
                     vector sums[DOT_ROWS][DOT_COLS]) {
  const bool is_whole = __builtin_expect(k + step_length(bits) <= x->plain.depth, true);
  words codes[DOT_COLS];
  UNROLLED for (int col = 0; col < DOT_COLS; ++col) {
    const uint8_t *from = step_at(bits, x->b[col], k);
    __builtin_prefetch((const char *)((uintptr_t)from + (uintptr_t)x->plain.bytes_to_next), 0, 2);
    codes[col] = is_whole ? load_bytes(from, VECTOR_BYTES) : x->tails[col];
  }
  UNROLLED for (int part = 0; part < parts_in_step(bits); ++part) {
    vector a[DOT_ROWS];
    UNROLLED for (int row = 0; row < rows; ++row) a[row] =
        held(load(x->plain.a + row * x->plain.a_pitch + k + part * LANES));
    UNROLLED for (int col = 0; col < DOT_COLS; ++col) {
      const vector b = weights_of(bits, &x->with, x->b[col], k, codes[col], part);
      UNROLLED for (int row = 0; row < rows; ++row) sums[row][col] =
          multiply_add(a[row], b, sums[row][col]);
    }
  }
}

INLINE void take_quantized_dots(int bits, int rows, const quantized_dots *x) {
  vector sums[DOT_ROWS][DOT_COLS], run[DOT_ROWS][DOT_COLS];
  clear_dots(rows, DOT_COLS, sums);
  for (int first = 0; first < x->plain.depth; first += DOT_RUN) {
    clear_dots(rows, DOT_COLS, run);
    const int end = (int)covey_min(first + DOT_RUN, x->plain.depth);
    NOT_UNROLLED for (int k = first; k < end; k += step_length(bits))
        add_step(bits, rows, x, k, run);
    add_dots(rows, DOT_COLS, run, sums);
  }
  write_dots(rows, DOT_COLS, &x->plain, sums);
}

INLINE void take_quantized_rows(int bits, int rows, const quantized_dots *x) {
  switch (rows) {
  case 1: take_quantized_dots(bits, 1, x); break;
  case 2: take_quantized_dots(bits, 2, x); break;
  case 3: take_quantized_dots(bits, 3, x); break;
  default: take_quantized_dots(bits, DOT_ROWS, x); break;
  }
}

static void multiply_by_quantized_dots(const covey_cpu_slab *slab, const covey_cpu_quantized *b,
                                       covey_cpu_scratch *scratch) {
  const int bits = covey_element_bits(b->stack.element);
  const covey_cpu_matrix a = dealt_a(slab, bits, scratch);
  quantized_dots x = {.plain = {.a_pitch = a.row_stride,
                                .depth = slab->depth,
                                .out_pitch = slab->out.row_stride,
                                .adds = slab->start.data != NULL},
                      .with = decoder_for(b)};
  /* Short columns are over too soon for the next ones to arrive. */
  const int lead = DOT_COLS * (1 + COVEY_CPU_LEAST_LEAD * 8 / (DOT_COLS * slab->depth * bits));
  x.plain.bytes_to_next = (int64_t)((uint64_t)b->stack.col_bytes * (uint64_t)lead);
  const int rest = slab->depth % step_length(bits);
  /* A's zeros would not cancel an element that its scale makes infinite, so the last step is filled
   * up with zeros too. Of 4 bits, the code 8 always is one. */
  const words kept = bits_of_first(bits, rest), padding = ~kept & (bits == 4 ? 0x88888888 : 0);
  column columns[COVEY_CPU_SCALED_COLS];
  for (int col = 0; col < slab->cols; col += DOT_COLS) {
    if (col % COVEY_CPU_SCALED_COLS == 0) {
      const int count = (int)covey_min(COVEY_CPU_SCALED_COLS, slab->cols - col);
      find_columns(b, x.with.run_shift, slab->depth, col, count, scratch, columns);
      for (int at = count; at % DOT_COLS; ++at) columns[at] = columns[0];
    }
    x.b = columns + col % COVEY_CPU_SCALED_COLS;
    for (int at = 0; rest && at < DOT_COLS; ++at)
      x.tails[at] = (load_step(bits, x.b[at], slab->depth - rest, rest) & kept) | padding;
    for (int row = 0; row < slab->rows; row += DOT_ROWS) {
      x.plain.a = (const real *)address_of(&a, row, 0);
      x.plain.out = (real *)address_of(&slab->out, row, col);
      bits == 4 ? take_quantized_rows(4, slab->rows - row, &x)
                : take_quantized_rows(8, slab->rows - row, &x);
    }
  }
}

#endif
