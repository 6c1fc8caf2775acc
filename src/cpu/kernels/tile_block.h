/* The innermost loop where an instruction multiplies whole tiles: a block of two by two tiles of
 * sums stays in them all through K. Each has TILE_SIDE rows of one vector. */
#ifndef COVEY_CPU_KERNELS_TILE_BLOCK_H
#define COVEY_CPU_KERNELS_TILE_BLOCK_H

enum {
  PANEL_VECTORS = 2,
  BLOCK_ROWS = 2 * TILE_SIDE,
  MOST_LINES_IN_STEP = 8 /* About what the L3 cache delivers meanwhile. */
};

enum { TOP_LEFT, TOP_RIGHT, BOTTOM_LEFT, BOTTOM_RIGHT, A_TOP, A_BOTTOM, B_LEFT, B_RIGHT };

/* A finished block's sums. Vector code writes them out while the tiles work on the next block. */
typedef struct spill {
  _Alignas(COVEY_CPU_LINE) real sums[BLOCK_ROWS][PANEL_VECTORS * LANES];
  int next_row, end_row; /* Of the panel. */
} spill;

INLINE void write_spilled_rows(covey_dtype dtype, int vectors, const block *x, const spill *s,
                               int end) {
  for (int row = s->next_row; row < end; ++row) {
    UNROLLED for (int at = 0; at < vectors; ++at) {
      const int count = at == vectors - 1 ? x->last_lanes : LANES;
      const int64_t skipped = at * LANES * size_of(dtype);
      vector sums = load(s->sums[row % BLOCK_ROWS] + at * LANES);
      if (x->start) sums += load_first(x->start + row * x->start_pitch + at * LANES, count);
      sums *= x->alpha;
      if (x->addend) {
        const vector addend = read_dense(dtype, x->addend + row * x->addend_bytes + skipped, count);
        sums = multiply_add(splat(x->factor), addend, sums);
      }
      write_dense(dtype, x->out + row * x->out_bytes + skipped, sums, count);
    }
  }
}

INLINE void drain(int vectors, const block *x, spill *s, int most_rows) {
  const int end = (int)covey_min(s->next_row + most_rows, s->end_row);
  if (x->is_narrow) {
    write_spilled_rows(PAIR_DTYPE, vectors, x, s, end);
  } else {
    write_spilled_rows(REAL_DTYPE, vectors, x, s, end);
  }
  s->next_row = end;
}

/* Tiles are not renamed, so each load comes as late as it can, after the last use of its tile. */
INLINE void take_step(bool is_tall, int vectors, const real *a, int64_t a_pitch, const real *b) {
  const int64_t a_bytes = a_pitch * (int64_t)sizeof(real), b_bytes = vectors * VECTOR_BYTES;
  TILE_STREAM(A_TOP, a, a_bytes);
  TILE_LOAD(B_LEFT, b, b_bytes);
  TILE_MULTIPLY(PAIR_DTYPE, TOP_LEFT, A_TOP, B_LEFT);
  if (vectors == 2) {
    TILE_LOAD(B_RIGHT, b + LANES, b_bytes);
    TILE_MULTIPLY(PAIR_DTYPE, TOP_RIGHT, A_TOP, B_RIGHT);
  }
  if (!is_tall) return;
  TILE_STREAM(A_BOTTOM, a + TILE_SIDE * a_pitch, a_bytes);
  TILE_MULTIPLY(PAIR_DTYPE, BOTTOM_LEFT, A_BOTTOM, B_LEFT);
  if (vectors == 2) TILE_MULTIPLY(PAIR_DTYPE, BOTTOM_RIGHT, A_BOTTOM, B_RIGHT);
}

INLINE void spill_sums(bool is_tall, int vectors, spill *s) {
  TILE_STORE(TOP_LEFT, s->sums[0], sizeof *s->sums);
  if (vectors == 2) TILE_STORE(TOP_RIGHT, s->sums[0] + LANES, sizeof *s->sums);
  if (!is_tall) return;
  TILE_STORE(BOTTOM_LEFT, s->sums[TILE_SIDE], sizeof *s->sums);
  if (vectors == 2) TILE_STORE(BOTTOM_RIGHT, s->sums[TILE_SIDE] + LANES, sizeof *s->sums);
}

/* A's last tile may have rows past the panel's end. They hold anything, and their sums are dropped.
 */
INLINE void multiply_blocks(int vectors, block x, int rows) {
  const int steps = x.depth / TILE_SIDE, rows_in_step = (BLOCK_ROWS + steps - 1) / steps;
  const int lines_in_step = ((1 << x.ahead->pace) + COVEY_CPU_LINE - 1) / COVEY_CPU_LINE;
  spill s;
  s.next_row = s.end_row = 0;
  for (int row = 0; row < rows; row += BLOCK_ROWS) {
    const bool is_tall = rows - row > TILE_SIDE;
    TILE_ZERO(TOP_LEFT);
    TILE_ZERO(TOP_RIGHT);
    TILE_ZERO(BOTTOM_LEFT);
    TILE_ZERO(BOTTOM_RIGHT);
    for (int k = 0; k < x.depth; k += TILE_SIDE) {
      take_step(is_tall, vectors, x.a + row * x.a_pitch + k, x.a_pitch,
                x.panel + k * vectors * LANES);
      covey_cpu_fetch(x.ahead, lines_in_step);
      drain(vectors, &x, &s, rows_in_step);
    }
    spill_sums(is_tall, vectors, &s);
    s.end_row = (int)covey_min(row + BLOCK_ROWS, rows);
  }
  drain(vectors, &x, &s, BLOCK_ROWS);
}

/* Of all the blocks in a panel. */
INLINE int64_t steps_in_panel(int rows, int vectors, int depth) {
  (void)vectors;
  return (int64_t)depth / TILE_SIDE * ((rows + BLOCK_ROWS - 1) / BLOCK_ROWS);
}

static void multiply_panel(const block *x, int rows, int vectors, bool packs) {
  (void)packs;
  if (vectors == 2) {
    multiply_blocks(2, *x, rows);
  } else {
    multiply_blocks(1, *x, rows);
  }
}

#endif
