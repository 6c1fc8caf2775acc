/* Split K: where tiles are few and K is long, several jobs share each tile. Each takes a part of K
 * and leaves its sums in scratch, and the parts are added up in a fixed order. Shared by host and
 * device. */
#ifndef COVEY_GEMM_SPLIT_K_H
#define COVEY_GEMM_SPLIT_K_H

#include "core/dtype.h"
#include "gemm/shape.h"

enum { COVEY_ADD_THREADS = 256 };

/* The parts' sums are dense m by n matrices, one after the other, in the accumulator's dtype. */
typedef struct covey_split {
  uint32_t parts;
  uint32_t at; /* The bytes of scratch before them. */
} covey_split;

/* The K from which a tile takes long enough to be worth a second launch. */
COVEY_INLINE int64_t covey_long_k(covey_dtype dtype) {
  return covey_dtype_is_half(dtype) ? 2048 : 512;
}

/* Shorter parts would spend their time on starting and on storing. */
COVEY_INLINE int64_t covey_most_parts(covey_dtype dtype, int64_t k) {
  return k >> (covey_dtype_is_half(dtype) ? 9 : 7);
}

/* The terms that go into one first-level sum. Fewer are more exact, and cost more handovers.
 * Inputs that are narrower than f32 hide more of the error in their own. */
COVEY_CONSTANT int covey_generic_span(int element_bytes) { return element_bytes < 4 ? 4096 : 1024; }

/* Up to this K, the generic kernel may sum in one level, in its faster short variant. An output
 * that fills the GPU many times over gets a longer one, as torch hardly splits its K either. */
COVEY_INLINE int covey_most_short_k(int element_bytes, int64_t elements) {
  return elements < 1 << 23 ? covey_generic_span(element_bytes) : 8192;
}

/* Tensor cores lose about 6e-9 of a sum for each term, which a 16-bit result hides for long. A
 * handover stalls the sm90 kernel's multiprocessor, so an output that fills the GPU, and whose K
 * nobody would split, has fewer. Spans end on whole stages under any packing. */
COVEY_INLINE int covey_sm90_span(covey_dtype out_dtype, int64_t elements) {
  const int unit = 6 * COVEY_SM90_BOX;
  if (out_dtype != COVEY_F32) return 171 * unit;
  return elements < 1 << 21 ? 11 * unit : 43 * unit;
}

typedef struct covey_k_range {
  int64_t first, length;
} covey_k_range;

/* Parts start on the kernels' steps, and differ by at most one. There are no more than steps. */
COVEY_INLINE covey_k_range covey_range_of_part(int64_t k, uint32_t parts, uint32_t part) {
  const uint32_t steps = (uint32_t)((uint64_t)(k + COVEY_SM90_BOX - 1) / COVEY_SM90_BOX);
  const uint32_t each = steps / parts, longer = steps - each * parts;
  const int64_t first = COVEY_SM90_BOX * (int64_t)(part * each + (part < longer ? part : longer));
  const covey_k_range range = {
      first, covey_min(COVEY_SM90_BOX * (int64_t)(each + (part < longer)), k - first)};
  return range;
}

/* A device table's parts are added up in a tree, whose nodes have this many children. Each node
 * counts their arrivals in a word, and those words follow the product's sums. */
enum { COVEY_TREE_WIDTH = 16 };

COVEY_INLINE uint32_t covey_parents_of(uint32_t children) {
  return (children + COVEY_TREE_WIDTH - 1) / COVEY_TREE_WIDTH;
}

/* For each tile. */
COVEY_INLINE uint32_t covey_tree_nodes(uint32_t parts) {
  uint32_t nodes = 0;
  for (; parts > 1; nodes += parts) parts = covey_parents_of(parts);
  return nodes;
}

/* For each job of a split product, this many warps help to add up. None has over 8 KB to read. */
COVEY_INLINE uint32_t covey_adders_of_job(covey_shape shape) {
  if (!covey_is_generic(shape)) return 32;
  return shape == COVEY_GENERIC_32X32 ? 1 : COVEY_GENERIC_WARPS;
}

COVEY_INLINE uint32_t covey_adding_blocks(int64_t adders) {
  return (uint32_t)covey_ceil_div(adders, COVEY_ADD_THREADS / 32);
}

/* Where tiles are few and long, a cluster of blocks shares each one. */
enum { COVEY_MOST_PARTS = 8 }; /* The largest cluster that every Hopper GPU runs. */

/* The blocks for each tile: a power of two, and at most `worthwhile` if above 1. A cluster needs
 * its blocks' places side by side, so large ones leave some of `places` unused. */
static inline uint32_t covey_parts_for(int64_t tiles, int64_t places, int64_t worthwhile) {
  uint32_t parts = COVEY_MOST_PARTS;
  while (parts > 1 && (parts > worthwhile || tiles * parts > (parts > 2 ? places * 7 / 8 : places)))
    parts /= 2;
  return parts;
}

#endif
