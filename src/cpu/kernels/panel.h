/* What the loop nest hands to an instruction set's blocks. */
#ifndef COVEY_CPU_KERNELS_PANEL_H
#define COVEY_CPU_KERNELS_PANEL_H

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

#endif
