/* The innermost loop: a block of sums that stays in registers all through K. */
#ifndef COVEY_CPU_KERNELS_BLOCK_H
#define COVEY_CPU_KERNELS_BLOCK_H

enum {
  MOST_ROWS = 8, /* Each row of A takes an integer register. */
  PANEL_VECTORS = MOST_VECTORS,
  MOST_LINES_IN_STEP = COVEY_CPU_PREFETCHES
};

/* A block reads B from the packed panel. One that `packs` reads B where it lies instead, and fills
 * the panel on its way. */
typedef struct block_shape {
  int rows, vectors;
  bool packs;
} block_shape;

typedef struct block_state {
  vector sums[MOST_ROWS][MOST_VECTORS];
  const real *a, *b;
  real *panel;
} block_state;

INLINE vector load_part(block_shape shape, const real *row, int at, int last_lanes) {
  return at == shape.vectors - 1 ? load_first(row + at * LANES, last_lanes)
                                 : load(row + at * LANES);
}

INLINE void take_step(block_shape shape, const block *x, block_state *s) {
  vector b[MOST_VECTORS];
  UNROLLED for (int at = 0; at < shape.vectors; ++at) {
    b[at] = shape.packs ? load_part(shape, s->b, at, x->last_lanes) : load(s->panel + at * LANES);
    if (shape.packs) store(s->panel + at * LANES, b[at]);
    if (COVEY_CPU_PANEL_LEAD > 0 && !shape.packs && at * VECTOR_BYTES % COVEY_CPU_LINE == 0)
      __builtin_prefetch(s->panel + (COVEY_CPU_PANEL_LEAD * shape.vectors + at) * LANES);
  }
  UNROLLED for (int row = 0; row < shape.rows; ++row) {
    const vector a = splat_word(s->a + row * x->a_pitch);
    UNROLLED for (int at = 0; at < shape.vectors; ++at) s->sums[row][at] =
        add_terms(a, b[at], s->sums[row][at]);
  }
  s->a += x->a_step;
  s->panel += shape.vectors * LANES;
  if (shape.packs) s->b += x->b_pitch;
}

INLINE void sum_through_k(block_shape shape, const block *given, block_state *s) {
  const block x = *given; /* A copy, which the stores to the panel cannot change. */
  int64_t left = x.depth;
  while (COVEY_CPU_PREFETCHES && left > 0 && x.ahead->count > 0) {
    int64_t steps = left;
    uintptr_t wanted = covey_cpu_take_stretch(x.ahead, x.ahead->pace, &steps);
    const uintptr_t stride = (uintptr_t)1 << x.ahead->pace;
    const real *end = s->panel + steps * shape.vectors * LANES;
    left -= steps;
    do {
      UNROLLED for (int at = 0; at < COVEY_CPU_PREFETCHES; ++at)
          __builtin_prefetch((const char *)wanted + at * COVEY_CPU_LINE, 0, 2);
      wanted += stride;
      take_step(shape, &x, s);
    } while (s->panel != end);
  }
  for (const real *end = s->panel + left * shape.vectors * LANES; s->panel != end;)
    take_step(shape, &x, s);
}

INLINE void write_block(block_shape shape, covey_dtype dtype, const block *x, block_state *s) {
  const int last = shape.vectors - 1, last_lanes = x->last_lanes;
  const int64_t vector_bytes = LANES * size_of(dtype), out_bytes = x->out_bytes;
  if (x->addend) {
    UNROLLED for (int row = 0; row < shape.rows; ++row) {
      UNROLLED for (int at = 0; at < shape.vectors; ++at) {
        const char *from = x->addend + row * x->addend_bytes + at * vector_bytes;
        const vector addend = read_dense(dtype, from, at == last ? last_lanes : LANES);
        s->sums[row][at] = multiply_add(splat(x->factor), addend, s->sums[row][at]);
      }
    }
  }
  char *const out = x->out;
  UNROLLED for (int row = 0; row < shape.rows; ++row) {
    UNROLLED for (int at = 0; at < shape.vectors; ++at)
        write_dense(dtype, out + row * out_bytes + at * vector_bytes, s->sums[row][at],
                    at == last ? last_lanes : LANES);
  }
}

INLINE void multiply_block(block_shape shape, const block *x) {
  if (shape.vectors > MOST_VECTORS || shape.rows * shape.vectors > MOST_SUMS) return;
  if (shape.packs && !BLOCKS_MAY_PACK) return;
  const int last_lanes = x->last_lanes;
  block_state s;
  s.a = x->a, s.b = x->b, s.panel = x->panel;
  UNROLLED for (int row = 0; row < shape.rows; ++row) {
    UNROLLED for (int at = 0; at < shape.vectors; ++at) s.sums[row][at] = splat(0);
  }

  sum_through_k(shape, x, &s);

  if (x->start) { /* Last, so that the terms are not rounded to the size of all before them. */
    UNROLLED for (int row = 0; row < shape.rows; ++row) {
      UNROLLED for (int at = 0; at < shape.vectors; ++at) s.sums[row][at] +=
          load_part(shape, x->start + row * x->start_pitch, at, last_lanes);
    }
  }
  if (x->alpha != 1) {
    UNROLLED for (int row = 0; row < shape.rows; ++row) {
      UNROLLED for (int at = 0; at < shape.vectors; ++at) s.sums[row][at] *= x->alpha;
    }
  }
#ifdef PAIR_DTYPE
  if (x->is_narrow) {
    write_block(shape, PAIR_DTYPE, x, &s);
    return;
  }
#endif
  write_block(shape, REAL_DTYPE, x, &s);
}

/* One function for each shape, so that each gets the registers to itself. */
/* clang-format off */
#define FOR_ROWS(X, vectors, packs)                                                                \
  X(1, vectors, packs) X(2, vectors, packs) X(3, vectors, packs) X(4, vectors, packs)              \
  X(5, vectors, packs) X(6, vectors, packs) X(7, vectors, packs) X(8, vectors, packs)
/* clang-format on */
#define FOR_WIDTHS(X, packs)                                                                       \
  FOR_ROWS(X, 1, packs) FOR_ROWS(X, 2, packs) FOR_ROWS(X, 3, packs) FOR_ROWS(X, 4, packs)
#define FOR_SHAPES(X) FOR_WIDTHS(X, 0) FOR_WIDTHS(X, 1)

#define DEFINE_BLOCK(rows, vectors, packs)                                                         \
  static void block_##rows##_##vectors##_##packs(const block *x) {                                 \
    multiply_block((block_shape){rows, vectors, packs}, x);                                        \
  }
FOR_SHAPES(DEFINE_BLOCK)

#define LIST_BLOCK(rows, vectors, packs)                                                           \
  [packs][(vectors) - 1][(rows) - 1] = block_##rows##_##vectors##_##packs,
static void (*const block_kernels[2][4][MOST_ROWS])(const block *) = {FOR_SHAPES(LIST_BLOCK)};

INLINE int most_rows(int vectors) { return (int)covey_min(MOST_ROWS, MOST_SUMS / vectors); }

/* Of all the blocks in a panel. */
INLINE int64_t steps_in_panel(int rows, int vectors, int depth) {
  const int height = most_rows(vectors);
  return (int64_t)depth * ((rows + height - 1) / height);
}

static void multiply_panel(block *x, int rows, int vectors, bool packs) {
  const even_cut blocks = cut_evenly(rows, most_rows(vectors));
  for (int part = 0;; packs = false) {
    const int height = part_size(blocks, part);
    block_kernels[packs][vectors - 1][height - 1](x);
    if (++part == blocks.parts) return;
    x->a += height * x->a_pitch;
    x->out += height * x->out_bytes;
    if (x->start) x->start += height * x->start_pitch;
    if (x->addend) x->addend += height * x->addend_bytes;
  }
}

#endif
