/* Quantised weights in f32 vectors, each with the bits that covey_weight_at gives it.
 *
 * A step decodes one vector of a column's bytes. Neighbouring elements stay in the lane that they
 * were loaded into, and so come out in different vectors: the step's parts. */
#ifndef COVEY_CPU_KERNELS_DECODE_H
#define COVEY_CPU_KERNELS_DECODE_H

#include "cpu/kernels/convert.h"
#include "cpu/kernels/lanes.h"

/* ---- A step's layout, for elements of 4 or 8 bits -------------------------------------------- */

enum { MOST_PARTS = 8 };

INLINE int parts_in_step(int bits) { return 32 / bits; }

INLINE int step_length(int bits) { return parts_in_step(bits) * LANES; }

/* So many parts in a row hold a stretch of the column, with so many neighbours in each lane. */
INLINE int neighbours_in_lane(int bits) { return bits == 4 ? 8 : 2; }

static_assert(COVEY_CPU_DECODED_UNIT % (MOST_PARTS * LANES) == 0, "a unit must be whole steps");
static_assert(COVEY_CPU_LEAST_RUN % MOST_PARTS == 0, "a lane's neighbours must share a scale");

/* ---- Elements -------------------------------------------------------------------------------- */

/* Up to VECTOR_BYTES bytes, and zeros after them. No memory past them is touched. */
INLINE words load_bytes(const uint8_t *from, int count) {
  words bytes = {0};
  if (count == VECTOR_BYTES) {
    memcpy(&bytes, from, sizeof bytes);
    return bytes;
  }
  const int whole = count / 4;
  if (whole) bytes = (words)load_first((const real *)from, whole);
  if (count % 4 == 0) return bytes;
  word rest = 0;
  for (int at = count - 1; at >= 4 * whole; --at) rest = rest << 8 | from[at];
  return bytes | ((words)(lane_numbers() == (word)whole) & rest);
}

INLINE halves half_of(words x, int which) {
  const union {
    words whole;
    halves half[2];
  } both = {x};
  return both.half[which];
}

/* Of the high bytes of one half's 16-bit numbers. An e4m3's bits, one place lower, are those of an
 * f16 that is 256 times smaller, even if it is subnormal. Only a NaN carries into the free bit. */
INLINE vector e4m3_values(words pairs, int half) {
  const words magnitudes = pairs >> 1 & 0x3F803F80;
  const words f16s = magnitudes | ((magnitudes + 0x00800080) & 0x40004000) | (pairs & 0x80008000);
  return vector_of_f16(half_of(f16s, half)) * 256;
}

INLINE nibble_table nibble_table_of(covey_element element) {
  nibble_table table;
  for (uint32_t code = 0; code < 16; ++code) {
    table.values[code] = covey_element_value(element, code);
    const uint32_t bits = covey_bits_of_float(table.values[code]);
    table.high_bytes[code] = (uint8_t)(bits >> 24);
    table.low_bytes[code] = (uint8_t)(bits >> 16);
  }
  return table;
}

/* ---- Scales ---------------------------------------------------------------------------------- */

INLINE words widened_bytes(const char *from, int count) {
  if (count == LANES) return words_of_bytes((const uint8_t *)from);
  const words bytes = load_bytes((const uint8_t *)from, count);
  return words_of_bytes((const uint8_t *)&bytes);
}

/* For one code in each lane. */
INLINE vector e4m3_scales(words codes) {
  return e4m3_values((words)vector_of_pairs(__builtin_convertvector(codes << 8, halves)), 0);
}

INLINE vector e8m0_scales(words codes) {
  const words is_special = (words)(codes == 0) | (words)(codes == 0xFF);
  return (vector)(codes << 23 | (is_special & 1 << 22));
}

INLINE vector read_scales(covey_scale_type type, const char *from, int count) {
  switch (type) {
  case COVEY_SCALE_BF16: return read_dense(COVEY_BF16, from, count);
  case COVEY_SCALE_F16: return read_dense(COVEY_F16, from, count);
  case COVEY_SCALE_E4M3: return e4m3_scales(widened_bytes(from, count));
  case COVEY_SCALE_E8M0: return e8m0_scales(widened_bytes(from, count));
  case COVEY_SCALE_F32: break;
  }
  return read_dense(COVEY_F32, from, count);
}

/* Without a NaN's payload, which rounding to bf16 could carry into the sign. */
INLINE void store_scales(real *to, vector x) {
  /* NOLINTNEXTLINE(misc-redundant-expression) */
  store(to, choose((words)(x != x), splat(NAN), x));
}

INLINE void convert_scales(covey_scale_type type, const char *from, real global, int count,
                           real *to) {
  const int size = covey_scale_size(type);
  if (count < LANES) {
    store_scales(to, read_scales(type, from, count) * global);
    return;
  }
  /* The last vector overlaps the one before, which is faster than reading part of one. */
  for (int next = 0; next < count; next += LANES) {
    const int at = (int)covey_min(next, count - LANES);
    store_scales(to + at, read_scales(type, from + at * size, LANES) * global);
  }
}

static void gather_scales(const covey_cpu_quantized *b, int run_shift, int32_t col, int runs,
                          real *to) {
  for (int run = 0; run < runs; ++run) {
    const real scale = covey_scale_at(&b->stack, b->group, b->row + (run << run_shift), col);
    to[run] = isnan(scale) ? NAN : scale;
  }
}

/* ---- Columns --------------------------------------------------------------------------------- */

typedef struct column {
  const uint8_t *bytes;
  const real *scales; /* One for each run, and then some zeros. */
} column;

typedef struct decoder {
  words lane_runs; /* Each lane's run, counted from that of a part's first lane. */
  nibble_table table;
  int run_shift; /* A run's 2^run_shift elements share a scale. */
} decoder;

/* For a `b` that covey_cpu_has_runs. */
static decoder decoder_for(const covey_cpu_quantized *b) {
  const covey_quantized *x = &b->stack;
  const int shift =
      __builtin_ctz(x->scales.rows.length | x->global_scales.rows.length | (uint32_t)b->row);
  const word neighbours = (word)neighbours_in_lane(covey_element_bits(x->element));
  return (decoder){lane_numbers() * neighbours >> shift, nibble_table_of(x->element), shift};
}

/* The scales of b's first row, from a grid that may be absent. */
INLINE const char *first_scales(const covey_scale_grid *grid, const covey_cpu_quantized *b) {
  if (!grid->data) return NULL;
  return grid->data + b->group * grid->group_bytes +
         covey_block_of(grid->rows, b->row) * grid->row_bytes;
}

INLINE void find_columns_with(covey_scale_type type, const covey_cpu_quantized *b, int run_shift,
                              int rows, int first, int cols, real *room, column *columns) {
  const covey_scale_grid own = b->stack.scales, global = b->stack.global_scales;
  const char *const own_row = first_scales(&own, b), *const global_row = first_scales(&global, b);
  const int runs = ((rows - 1) >> run_shift) + 1;
  const bool has_one_global =
      covey_block_of(global.rows, b->row) == covey_block_of(global.rows, b->row + rows - 1);
  const bool are_dense =
      own.rows.length == 1U << run_shift && own.row_bytes == covey_scale_size(type);
  const bool takes_vectors = own_row && has_one_global && (are_dense || runs == 1);
  const uint8_t *bytes = covey_byte_at(&b->stack, b->group, b->row, 0);
  int32_t last_own = -1, last_global = -1;
  real factor = 1, *scales = room;
  for (int at = 0; at < cols; ++at) {
    const int32_t col = b->col + first + at;
    const int32_t own_block = covey_block_of(own.cols, col);
    const int32_t global_block = covey_block_of(global.cols, col);
    if (global_row && global_block != last_global)
      factor = covey_load_scale(global.type, global_row + global_block * global.col_bytes);
    if (own_block != last_own || global_block != last_global) {
      scales = room;
      room += (runs + LANES - 1) / LANES * LANES + LANES;
      if (takes_vectors) {
        const char *from = own_row + own_block * own.col_bytes;
        __builtin_prefetch(
            (const char *)((uintptr_t)from + (uintptr_t)own.col_bytes * COVEY_CPU_SCALED_COLS));
        convert_scales(type, from, factor, runs, scales);
      } else {
        gather_scales(b, run_shift, col, runs, scales);
      }
      store(scales + runs, splat(0));
    }
    last_own = own_block, last_global = global_block;
    columns[at] = (column){bytes + col * b->stack.col_bytes, scales};
  }
}

/* Up to COVEY_CPU_SCALED_COLS columns from `first` on, with the scales of their first `rows` rows.
 */
static void find_columns(const covey_cpu_quantized *b, int run_shift, int rows, int first, int cols,
                         covey_cpu_scratch *scratch, column *columns) {
  /* An absent grid's type has not been checked. */
  const covey_scale_type type = b->stack.scales.data ? b->stack.scales.type : COVEY_SCALE_F32;
#define FIND_WITH(type)                                                                            \
  case type:                                                                                       \
    find_columns_with(type, b, run_shift, rows, first, cols, scratch->scales, columns);            \
    break
  switch (type) {
    FIND_WITH(COVEY_SCALE_F32);
    FIND_WITH(COVEY_SCALE_BF16);
    FIND_WITH(COVEY_SCALE_F16);
    FIND_WITH(COVEY_SCALE_E4M3);
    FIND_WITH(COVEY_SCALE_E8M0);
  }
#undef FIND_WITH
}

INLINE const uint8_t *step_at(int bits, column x, int row) {
  return x.bytes + (bits == 4 ? row >> 1 : row);
}

/* The bytes that hold a step's first `count` elements. */
INLINE words load_step(int bits, column x, int row, int count) {
  return load_bytes(step_at(bits, x, row), bits == 4 ? (count + 1) >> 1 : count);
}

/* One part of the step that starts at `row`, from that step's bytes. */
INLINE vector weights_of(int bits, const decoder *with, column x, int row, words codes, int part) {
  const int stretch = row + part / neighbours_in_lane(bits) * neighbours_in_lane(bits) * LANES;
  const vector scales = load_lanes(x.scales + (stretch >> with->run_shift), with->lane_runs);
  if (bits == 4) return nibble_values(&with->table, codes, part) * scales;
  return e4m3_values(part % 2 ? codes : codes << 8, part / 2) * scales;
}

/* ---- Into memory ----------------------------------------------------------------------------- */

/* The result is in the high half. A NaN's low half must be 0. */
INLINE words rounded_to_bf16(vector x) { return (words)x + 0x7FFF + ((words)x >> 16 & 1); }

INLINE vector paired(covey_dtype dtype, vector even, vector odd) {
  if (dtype == COVEY_BF16)
    return (vector)(rounded_to_bf16(even) >> 16 | (rounded_to_bf16(odd) & 0xFFFF0000));
  return (vector)(words_of_halves(f16_of_vector(even)) | words_of_halves(f16_of_vector(odd)) << 16);
}

INLINE void decode_column(covey_dtype dtype, int bits, const decoder *with, column x, int rows,
                          real *to) {
  for (int row = 0; row < rows; row += step_length(bits), to += step_length(bits) / 2) {
    const words codes = load_step(bits, x, row, (int)covey_min(step_length(bits), rows - row));
    vector pairs[MOST_PARTS / 2];
    UNROLLED for (int at = 0; at < parts_in_step(bits) / 2; ++at) pairs[at] =
        paired(dtype, weights_of(bits, with, x, row, codes, 2 * at),
               weights_of(bits, with, x, row, codes, 2 * at + 1));
    if (bits == 4) UNROLLED for (int round = 0; round < 2; ++round) interleave_all(pairs, 4);
    UNROLLED for (int at = 0; at < parts_in_step(bits) / 2; ++at) store(to + at * LANES, pairs[at]);
  }
}

INLINE void decode_e4m3_to_f32(const decoder *with, column x, int rows, real *to) {
  for (int row = 0; row < rows; row += step_length(8)) {
    const words codes = load_step(8, x, row, (int)covey_min(step_length(8), rows - row));
    UNROLLED for (int part = 0; part < parts_in_step(8); part += 2, to += 2 * LANES) {
      vector in_order[2];
      interleave(weights_of(8, with, x, row, codes, part),
                 weights_of(8, with, x, row, codes, part + 1), in_order);
      store(to, in_order[0]);
      store(to + LANES, in_order[1]);
    }
  }
}

static void decode(const covey_cpu_quantized *b, int rows, int cols, covey_cpu_matrix to,
                   covey_cpu_scratch *scratch) {
  const decoder with = decoder_for(b);
  const bool is_narrow = covey_element_bits(b->stack.element) == 4;
  for (int first = 0; first < cols; first += COVEY_CPU_SCALED_COLS) {
    const int count = (int)covey_min(COVEY_CPU_SCALED_COLS, cols - first);
    column columns[COVEY_CPU_SCALED_COLS];
    find_columns(b, with.run_shift, rows, first, count, scratch, columns);
    for (int at = 0; at < count; ++at) {
      real *line = (real *)address_of(&to, 0, first + at);
      if (to.dtype == COVEY_F32) {
        decode_e4m3_to_f32(&with, columns[at], rows, line);
      } else if (to.dtype == COVEY_BF16) {
        is_narrow ? decode_column(COVEY_BF16, 4, &with, columns[at], rows, line)
                  : decode_column(COVEY_BF16, 8, &with, columns[at], rows, line);
      } else {
        is_narrow ? decode_column(COVEY_F16, 4, &with, columns[at], rows, line)
                  : decode_column(COVEY_F16, 8, &with, columns[at], rows, line);
      }
    }
  }
}

#endif
