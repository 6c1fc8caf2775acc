/* The loop nest: a slab is cut into panels of columns, and each panel into blocks of rows. */
#ifndef COVEY_CPU_KERNELS_MULTIPLY_H
#define COVEY_CPU_KERNELS_MULTIPLY_H

#include "cpu/kernels/block.h"
#include "cpu/kernels/pack.h"

static_assert(MOST_VECTORS * VECTOR_BYTES <= COVEY_CPU_PANEL_BYTES, "a panel must fit the scratch");

/* Parts that differ by at most 1, so that none is too small to keep the multipliers busy. */
typedef struct even_cut {
  int parts, size, larger; /* The first `larger` parts have size + 1. */
} even_cut;

INLINE even_cut cut_evenly(int whole, int most) {
  const int parts = (whole + most - 1) / most;
  return (even_cut){parts, whole / parts, whole % parts};
}

INLINE int part_size(even_cut cut, int part) { return cut.size + (part < cut.larger); }

INLINE int most_rows(int vectors) { return (int)covey_min(MOST_ROWS, MOST_SUMS / vectors); }

INLINE real *column_of(const covey_cpu_matrix *x, int col) {
  return x->data ? (real *)x->data + col : NULL;
}

static void multiply_panel(block *x, int rows, int vectors, bool packs) {
  const even_cut blocks = cut_evenly(rows, most_rows(vectors));
  for (int part = 0;; packs = false) {
    const int height = part_size(blocks, part);
    block_kernels[packs][vectors - 1][height - 1](x);
    if (++part == blocks.parts) return;
    x->a += height * x->a_pitch;
    x->out += height * x->out_pitch;
    if (x->start) x->start += height * x->start_pitch;
    if (x->addend) x->addend += height * x->addend_pitch;
  }
}

static bool is_crowded(const covey_cpu_matrix *x) {
  const int64_t most = COVEY_CPU_CROWDED_PITCH / sizeof(real);
  return x->row_stride > most || x->row_stride < -most || x->col_stride > most ||
         x->col_stride < -most;
}

static void multiply(const covey_cpu_slab *slab, covey_cpu_ahead *ahead,
                     covey_cpu_scratch *scratch) {
  const even_cut panels = cut_evenly((slab->cols + LANES - 1) / LANES, MOST_VECTORS);
  const bool packs_a = slab->a.dtype != REAL_DTYPE || (panels.parts > 1 && is_crowded(&slab->a));
  const bool reads_b_in_place = slab->b.dtype == REAL_DTYPE && slab->b.col_stride == 1;
  const covey_cpu_matrix a = packs_a ? packed_a(slab, scratch) : slab->a;
  const int height = most_rows(panels.size);
  covey_cpu_set_pace(ahead,
                     (int64_t)slab->depth * panels.parts * ((slab->rows + height - 1) / height));

  block x = {.panel = (real *)scratch->b,
             .a_pitch = a.row_stride,
             .a_step = a.col_stride,
             .b_pitch = slab->b.row_stride,
             .start_pitch = slab->start.row_stride,
             .addend_pitch = slab->addend.row_stride,
             .out_pitch = slab->out.row_stride,
             .depth = slab->depth,
             .alpha = (real)slab->alpha,
             .factor = (real)slab->factor,
             .ahead = ahead};
  for (int part = 0, col = 0; part < panels.parts; ++part) {
    const int vectors = part_size(panels, part);
    const int cols = (int)covey_min(vectors * LANES, slab->cols - col);
    const covey_cpu_matrix b = covey_cpu_from(slab->b, 0, col);
    if (!reads_b_in_place) pack(&b, slab->depth, cols, x.panel, vectors * LANES);
    x.a = (const real *)a.data;
    x.b = (const real *)b.data;
    x.start = column_of(&slab->start, col);
    x.addend = column_of(&slab->addend, col);
    x.out = (real *)slab->out.data + col;
    x.last_lanes = cols - (vectors - 1) * LANES;
    multiply_panel(&x, slab->rows, vectors, reads_b_in_place);
    col += cols;
  }
}

#endif
