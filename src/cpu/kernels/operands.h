/* The loop nest's operands: what a word of A or B is, and how words are packed. */
#ifndef COVEY_CPU_KERNELS_OPERANDS_H
#define COVEY_CPU_KERNELS_OPERANDS_H

#ifdef PAIR_DTYPE
#include "cpu/kernels/pairs.h"
#else
#include "cpu/kernels/pack.h"

/* A word is one element in the kernels' dtype. */
enum { TERMS_IN_WORD = 1, BLOCKS_MAY_PACK = true };
#define WITH_OPERAND_DTYPE WITH_CONSTANT

INLINE vector splat_word(const real *from) { return splat(*from); }

INLINE vector read_terms(covey_dtype dtype, const char *from, int count) {
  return read_dense(dtype, from, count);
}

/* A word of each of `count` columns, from `terms` rows that are `pitch` bytes apart. */
INLINE vector read_rows(covey_dtype dtype, const char *from, int64_t pitch, int terms, int count) {
  (void)pitch, (void)terms;
  return read_dense(dtype, from, count);
}

INLINE vector add_terms(vector a, vector b, vector sums) { return multiply_add(a, b, sums); }

INLINE int depth_in_words(const covey_cpu_slab *slab) { return slab->depth; }

static covey_cpu_matrix packed_a(const covey_cpu_slab *slab, covey_cpu_scratch *scratch) {
  const covey_cpu_matrix a = covey_cpu_padded(scratch->a, REAL_DTYPE, slab->depth);
  pack(&slab->a, slab->rows, slab->depth, (real *)a.data, a.row_stride);
  return a;
}

static bool is_crowded(const covey_cpu_matrix *x) {
  const int64_t most = COVEY_CPU_CROWDED_PITCH / sizeof(real);
  return x->row_stride > most || x->row_stride < -most || x->col_stride > most ||
         x->col_stride < -most;
}

INLINE covey_cpu_matrix a_for_blocks(const covey_cpu_slab *slab, int panels,
                                     covey_cpu_scratch *scratch) {
  const bool packs = slab->a.dtype != REAL_DTYPE || (panels > 1 && is_crowded(&slab->a));
  return packs ? packed_a(slab, scratch) : slab->a;
}

/* False if that is left to the panel's first block. */
INLINE bool fill_panel(const covey_cpu_slab *slab, const covey_cpu_matrix *b, int cols, real *panel,
                       int pitch, covey_cpu_ahead *ahead) {
  (void)ahead;
  if (b->dtype == REAL_DTYPE && b->col_stride == 1) return false;
  pack(b, slab->depth, cols, panel, pitch);
  return true;
}
#endif

#endif
