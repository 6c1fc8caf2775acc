/* The loop nest's operands, where a word is a pair of 16-bit numbers, and one instruction adds both
 * of their products to an f32 sum. Such an instruction set defines PAIR_DTYPE and, unless
 * it has tiles, that instruction as add_terms(a, b, sums). */
#ifndef COVEY_CPU_KERNELS_PAIRS_H
#define COVEY_CPU_KERNELS_PAIRS_H

#include "cpu/kernels/convert.h"
#include "cpu/kernels/lanes.h"

enum { TERMS_IN_WORD = 2, BLOCKS_MAY_PACK = false };
#define WITH_OPERAND_DTYPE(dtype, function, ...) function(PAIR_DTYPE, __VA_ARGS__)

#ifdef TILE_SIDE
enum { DEPTH_UNIT = TILE_SIDE, SPLITS_F32 = PAIR_DTYPE == COVEY_BF16 };
#else
enum { DEPTH_UNIT = 1, SPLITS_F32 = false };
#endif

typedef enum word_form {
  NEIGHBOURS, /* Two elements that follow each other along K. */
  SPLIT,      /* An f32 element, as a high and a low part. */
  DOUBLED     /* One element twice, to meet both of those parts. */
} word_form;

/* As an integer, since a pair's bits may look like a signalling NaN or a subnormal number. */
INLINE vector splat_word(const real *from) {
  word pair;
  memcpy(&pair, from, sizeof pair);
  return (vector)((words){0} + pair);
}

/* Up to 2 LANES neighbours. */
INLINE vector read_terms(covey_dtype dtype, const char *from, int count) {
  (void)dtype;
  if (count < 2 * LANES) return (vector)load_pairs(from, count);
  vector whole;
  memcpy(&whole, from, sizeof whole);
  return whole;
}

INLINE vector read_rows(covey_dtype dtype, const char *from, int64_t pitch, int terms, int count) {
  (void)dtype;
  const words even = words_of_halves(load_halves(from, count));
  return (vector)(terms == 1 ? even
                             : even | words_of_halves(load_halves(from + pitch, count)) << 16);
}

INLINE bool is_split(const covey_cpu_slab *slab) {
  return SPLITS_F32 && slab->a.dtype == COVEY_F32;
}

INLINE int words_for(word_form form, int depth) {
  const int filled = form == NEIGHBOURS ? (depth + 1) / 2 : depth;
  return (filled + DEPTH_UNIT - 1) / DEPTH_UNIT * DEPTH_UNIT;
}

INLINE int depth_in_words(const covey_cpu_slab *slab) {
  return words_for(is_split(slab) ? SPLIT : NEIGHBOURS, slab->depth);
}

/* The parts add up to within about 2^-16 of x. The low one is made a trifle larger, so that it has
 * x's sign and is not 0, which would turn an infinite product into NaN. */
INLINE words split(vector x) {
  const words high = (words)x & 0xFFFF0000;
  const vector low = multiply_add(x, splat(1 + 0x1p-23F), -(vector)high);
  return high | ((words)low + 0x8000) >> 16;
}

/* `count` elements, each in the low half of its word. */
INLINE words read_halves(const char *from, int64_t stride, int count) {
  if (stride == 1) return words_of_halves(load_halves(from, count));
  word few[LANES] = {0};
  for (int lane = 0; lane < count; ++lane) few[lane] = ((const uint16_t *)from)[lane * stride];
  return (words)load((const real *)few);
}

/* For a form whose words hold one element each. */
INLINE vector read_singles(word_form form, const char *from, int64_t stride, int count) {
  if (form == SPLIT) {
    return (vector)split(stride == 1 ? read_dense(COVEY_F32, from, count)
                                     : read_spread(COVEY_F32, from, stride, count));
  }
  const words x = read_halves(from, stride, count);
  return (vector)(x | x << 16);
}

/* A's rows or B's columns. Words past their ends read as 0. */
typedef struct lines {
  const char *data;
  int64_t line_stride, k_stride;
  int count, depth;
} lines;

INLINE const char *element_at(word_form form, lines x, int line, int k) {
  return x.data + (line * x.line_stride + k * x.k_stride) * (form == SPLIT ? 4 : 2);
}

/* One dense line's words, from `first` on. */
INLINE vector read_along(word_form form, lines x, int line, int first) {
  if (form != NEIGHBOURS)
    return read_singles(form, element_at(form, x, line, first), 1, lanes_within(x.depth - first));
  return read_terms(PAIR_DTYPE, element_at(form, x, line, 2 * first), x.depth - 2 * first);
}

/* One word of each line, from `first` on. */
INLINE vector read_across(word_form form, lines x, int first, int at) {
  const int k = form == NEIGHBOURS ? 2 * at : at, count = lanes_within(x.count - first);
  if (k >= x.depth) return splat(0);
  const char *from = element_at(form, x, first, k);
  if (form != NEIGHBOURS) return read_singles(form, from, x.line_stride, count);
  const words even = read_halves(from, x.line_stride, count);
  if (k + 1 == x.depth) return (vector)even;
  return (vector)(even | read_halves(element_at(form, x, first, k + 1), x.line_stride, count)
                             << 16);
}

INLINE int terms_in(word_form form) { return form == NEIGHBOURS ? 2 : 1; }

/* The square of words that starts at `line` and `at`, if it is whole. Its sizes are constants, so
 * reading it takes no tests. */
INLINE lines whole_square(word_form form, lines x, int line, int at) {
  return (lines){element_at(form, x, line, at * terms_in(form)), x.line_stride, x.k_stride, LANES,
                 LANES * terms_in(form)};
}

INLINE void store_turned(vector square[LANES], real *to, int64_t pitch) {
  transpose(square);
  UNROLLED for (int row = 0; row < LANES; ++row) store(to + row * pitch, square[row]);
}

INLINE void copy_lines(word_form form, lines x, real *to, int64_t pitch) {
  const int whole = x.depth / terms_in(form) / LANES * LANES;
  const bool has_rest = whole * terms_in(form) < x.depth;
  for (int line = 0; line < x.count; ++line, to += pitch) {
    for (int at = 0; at < whole; at += LANES)
      store(to + at, read_along(form, whole_square(form, x, line, at), 0, 0));
    if (has_rest) store(to + whole, read_along(form, x, line, whole));
  }
}

/* This and turn_lines write whole squares, for which scratch has room. */
INLINE void gather_lines(word_form form, lines x, real *to, int64_t pitch) {
  for (int at = 0; at < words_for(form, x.depth); at += LANES) {
    /* A whole vector is read faster than part of one, if later elements are there to fill it. */
    const int later = x.depth - (at + LANES) * terms_in(form);
    const bool may_read_on = x.k_stride == x.count && later * x.count >= LANES;
    for (int line = 0; line < x.count; line += LANES) {
      vector square[LANES];
      if (later >= 0 && x.line_stride == 1 && (may_read_on || line + LANES <= x.count)) {
        UNROLLED for (int row = 0; row < LANES; ++row) square[row] =
            read_across(form, whole_square(form, x, line, at), 0, row);
        store_turned(square, to + line * pitch + at, pitch);
      } else {
        for (int row = 0; row < LANES; ++row) square[row] = read_across(form, x, line, at + row);
        store_turned(square, to + line * pitch + at, pitch);
      }
    }
  }
}

INLINE void turn_lines(word_form form, lines x, real *to, int64_t pitch, covey_cpu_ahead *ahead) {
  for (int line = 0; line < x.count; line += LANES) {
    for (int at = 0; at < words_for(form, x.depth); at += LANES) {
      covey_cpu_fetch_spare(ahead, LANES * VECTOR_BYTES / COVEY_CPU_LINE);
      vector square[LANES];
      if (line + LANES <= x.count && (at + LANES) * terms_in(form) <= x.depth) {
        UNROLLED for (int row = 0; row < LANES; ++row) square[row] =
            read_along(form, whole_square(form, x, line, at), row, 0);
        store_turned(square, to + at * pitch + line, pitch);
      } else {
        for (int row = 0; row < LANES; ++row)
          square[row] = line + row < x.count ? read_along(form, x, line + row, at) : splat(0);
        store_turned(square, to + at * pitch + line, pitch);
      }
    }
  }
}

INLINE void weave_lines(word_form form, lines x, real *to, int64_t pitch, covey_cpu_ahead *ahead) {
  const int depth = words_for(form, x.depth);
  for (int at = 0; at < depth; at += LANES) {
    const int rows = lanes_within(depth - at);
    covey_cpu_fetch_spare(ahead, rows * pitch * (int64_t)sizeof(real) / COVEY_CPU_LINE);
    for (int line = 0; line < x.count; line += LANES) {
      real *square = to + at * pitch + line;
      if (x.line_stride == 1 && line + LANES <= x.count &&
          (at + LANES) * terms_in(form) <= x.depth) {
        UNROLLED for (int row = 0; row < LANES; ++row)
            store(square + row * pitch, read_across(form, whole_square(form, x, line, at), 0, row));
      } else {
        for (int row = 0; row < rows; ++row)
          store(square + row * pitch, read_across(form, x, line, at + row));
      }
    }
  }
}

INLINE void pack_as_rows(word_form form, lines x, real *to, int64_t pitch) {
  if (x.k_stride == 1) {
    copy_lines(form, x, to, pitch);
  } else {
    gather_lines(form, x, to, pitch);
  }
}

INLINE void pack_as_columns(word_form form, lines x, real *to, int64_t pitch,
                            covey_cpu_ahead *ahead) {
  if (x.k_stride == 1) {
    turn_lines(form, x, to, pitch, ahead);
  } else {
    weave_lines(form, x, to, pitch, ahead);
  }
}

static covey_cpu_matrix packed_a(const covey_cpu_slab *slab, covey_cpu_scratch *scratch) {
  const lines rows = {slab->a.data, slab->a.row_stride, slab->a.col_stride, slab->rows,
                      slab->depth};
  const covey_cpu_matrix a = covey_cpu_padded(scratch->a, REAL_DTYPE, depth_in_words(slab));
  if (is_split(slab)) {
    pack_as_rows(SPLIT, rows, (real *)a.data, a.row_stride);
  } else {
    pack_as_rows(NEIGHBOURS, rows, (real *)a.data, a.row_stride);
  }
  return a;
}

INLINE covey_cpu_matrix a_for_blocks(const covey_cpu_slab *slab, int panels,
                                     covey_cpu_scratch *scratch) {
  (void)panels;
  return packed_a(slab, scratch);
}

static bool fill_panel(const covey_cpu_slab *slab, const covey_cpu_matrix *b, int cols, real *panel,
                       int pitch, covey_cpu_ahead *ahead) {
  const lines columns = {b->data, b->col_stride, b->row_stride, cols, slab->depth};
  if (is_split(slab)) {
    pack_as_columns(DOUBLED, columns, panel, pitch, ahead);
  } else {
    pack_as_columns(NEIGHBOURS, columns, panel, pitch, ahead);
  }
  return true;
}

#endif
