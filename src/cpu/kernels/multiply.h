/* The loop nest: a slab is cut into panels of columns, and each panel into blocks of rows. */
#ifndef COVEY_CPU_KERNELS_MULTIPLY_H
#define COVEY_CPU_KERNELS_MULTIPLY_H

#include "cpu/kernels/operands.h"

/* The slab's formula, for a panel or one of its blocks. Pitches and the depth count words, which
 * are elements unless the kernel takes pairs. */
typedef struct block {
  const real *a, *b, *start;
  real *panel;
  const char *addend;
  char *out;
  int64_t a_pitch, a_step, b_pitch, start_pitch;
  int64_t addend_bytes, out_bytes; /* From row to row. */
  bool is_narrow;                  /* Whether those two are in PAIR_DTYPE, and not f32. */
  int depth, last_lanes;           /* Of the last vector in a row. */
  real alpha, factor;
  covey_cpu_ahead *ahead;
} block;

/* Parts that differ by at most 1, so that none is too small to keep the multipliers busy. */
typedef struct even_cut {
  int parts, size, larger; /* The first `larger` parts have size + 1. */
} even_cut;

INLINE even_cut cut_evenly(int whole, int most) {
  const int parts = (whole + most - 1) / most;
  return (even_cut){parts, whole / parts, whole % parts};
}

INLINE int part_size(even_cut cut, int part) { return cut.size + (part < cut.larger); }

/* The blocks, which take those two types. */
#ifdef TILE_SIDE
#include "cpu/kernels/tile_block.h"
#else
#include "cpu/kernels/block.h"
#endif

static_assert(PANEL_VECTORS * VECTOR_BYTES <= COVEY_CPU_PANEL_BYTES,
              "a panel must fit the scratch");

INLINE char *column_of(const covey_cpu_matrix *x, int col, int64_t size) {
  return x->data ? x->data + col * size : NULL;
}

static void multiply(const covey_cpu_slab *slab, covey_cpu_ahead *ahead,
                     covey_cpu_scratch *scratch) {
  const even_cut panels = cut_evenly((slab->cols + LANES - 1) / LANES, PANEL_VECTORS);
  const covey_cpu_matrix a = a_for_blocks(slab, panels.parts, scratch);
  const int depth = depth_in_words(slab);
  covey_cpu_set_pace(ahead, panels.parts * steps_in_panel(slab->rows, panels.size, depth),
                     MOST_LINES_IN_STEP);

  const int64_t out_size = size_of(slab->out.dtype);
  /* A block steps once past K's end, and along a side of 1 a stride may point anywhere. */
  block x = {.panel = (real *)scratch->b,
             .a_pitch = a.row_stride,
             .a_step = depth > 1 ? a.col_stride : 0,
             .b_pitch = depth > 1 ? slab->b.row_stride : 0,
             .start_pitch = slab->start.row_stride,
             .addend_bytes = slab->addend.row_stride * out_size,
             .out_bytes = slab->out.row_stride * out_size,
             .is_narrow = slab->out.dtype != REAL_DTYPE,
             .depth = depth,
             .alpha = (real)slab->alpha,
             .factor = (real)slab->factor,
             .ahead = ahead};
  for (int part = 0, col = 0; part < panels.parts; ++part) {
    const int vectors = part_size(panels, part);
    const int cols = (int)covey_min(vectors * LANES, slab->cols - col);
    const covey_cpu_matrix b = covey_cpu_from(slab->b, 0, col);
    const bool is_filled = fill_panel(slab, &b, cols, x.panel, vectors * LANES, ahead);
    x.a = (const real *)a.data;
    x.b = (const real *)b.data;
    x.start = (const real *)column_of(&slab->start, col, sizeof(real));
    x.addend = column_of(&slab->addend, col, out_size);
    x.out = slab->out.data + col * out_size;
    x.last_lanes = cols - (vectors - 1) * LANES;
    multiply_panel(&x, slab->rows, vectors, !is_filled);
    col += cols;
  }
}

#endif
