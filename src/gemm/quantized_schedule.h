/* Products by a quantised B as their GPU kernels know them, and how tiles cover them. Shared by
 * host and device. */
#ifndef COVEY_GEMM_QUANTIZED_SCHEDULE_H
#define COVEY_GEMM_QUANTIZED_SCHEDULE_H

#include <stddef.h>

#include "core/quantized.h"
#include "gemm/table.h"

/* The generic kernel. */
enum {
  COVEY_QUANTIZED_WARPS = 4,
  COVEY_QUANTIZED_THREADS = 32 * COVEY_QUANTIZED_WARPS,
  /* A warp's tile. A taller one decodes each weight less often; a thinner one leaves the registers
   * for more warps, which keep more loads in flight. */
  COVEY_QUANTIZED_COLS = 32,
  COVEY_THIN_ROWS = 16,
  COVEY_TALL_ROWS = 64,
  COVEY_QUANTIZED_STEP = 64 /* Of K. */
};

/* Hopper's kernel. */
enum {
  COVEY_WIDE_WARPGROUPS = 4,
  COVEY_WIDE_THREADS = 128 * (1 + COVEY_WIDE_WARPGROUPS),
  COVEY_BAND_COLS = 64,  /* A warpgroup's. */
  COVEY_WIDE_ROWS = 128, /* The most of a tile, which the registers limit. */
  COVEY_WIDE_STEP = 128, /* Of K, for a warpgroup. */
  COVEY_MOST_WIDE_STAGES = 8,
  COVEY_WIDE_STAGES_BYTES = 192 * 1024,
  COVEY_MAP_ALIGNMENT = 64
};

/* Those for two FP8 operands. Hopper's takes two bands at a time. */
enum {
  COVEY_FP8_ROWS = 32,       /* Of a warp of the generic kernel. */
  COVEY_FP8_GROUP_ROWS = 64, /* A warpgroup's. */
  COVEY_FP8_WARPGROUPS = 3,
  COVEY_FP8_WIDE_ROWS = COVEY_FP8_WARPGROUPS * COVEY_FP8_GROUP_ROWS,
  COVEY_FP8_WIDE_THREADS = 128 * (1 + COVEY_FP8_WARPGROUPS)
};

/* The tiles and stages of one launch of either of Hopper's. */
typedef struct covey_wide_shape {
  uint32_t rows;        /* The most of a tile: a multiple of 16. */
  uint32_t k_shift;     /* 2^k_shift warpgroups share a band's K: 1, 2 or 4. */
  uint32_t likely_rows; /* Of a tile. */
  /* In the last round, up to 2^most_sharing_shift blocks may share out a tile's bands. */
  uint32_t most_sharing_shift;
  uint32_t stages, stage_bytes, weights_bytes;
  uint32_t
      narrow_shift; /* 1 if a tile has only the two bands that a product of FP8 takes at once. */
} covey_wide_shape;

COVEY_INLINE uint32_t covey_wide_tile_cols(const covey_wide_shape *shape) {
  return COVEY_BAND_COLS * COVEY_WIDE_WARPGROUPS >> (shape->k_shift + shape->narrow_shift);
}

typedef struct covey_quantized_product {
  int64_t m;
  int32_t n, k;           /* k is 0 if A and B are not read. */
  covey_input a, c, bias; /* C and bias are null if they are not read. */
  covey_output d;
  covey_quantized b;
  covey_scale_grid a_scales; /* If A is FP8. Its strides then count bytes. */
  float alpha, beta;
  /* A job is a slot along m and one along n. Along a side that is not cut, a slot is a tile. */
  int64_t first_job, row_slots;
  int64_t col_slots;
  /* The rest is for Hopper's kernels. */
  covey_line_format format;
  bool has_col_terms;  /* A column's finished sums may have a factor or a bias. */
  bool has_whole_runs; /* D can be written 16 bytes at a time, from the sums and those alone. */
} covey_quantized_product;

/* Otherwise a column's scale can wait for its finished sums. */
COVEY_INLINE bool covey_has_scales_along_k(const covey_quantized_product *p) {
  return p->b.scales.rows.length < (uint32_t)p->k;
}

/* The start of the kernel's parameter, which its products follow, and then for Hopper's kernel
 * a tensor map of B for each, and one of A if that is FP8. A list's products are each one
 * group with no cut, and a ragged call has one product. */
typedef struct covey_quantized_launch {
  covey_offsets offsets;
  covey_group_strides strides; /* In bytes. */
  uint64_t *error_flag;
  int64_t jobs;
  int32_t count;
  covey_cut cut;
  covey_offsets_state offsets_are;
  covey_dtypes dtypes;
  bool accumulates, has_fp8_a, is_gated;
  covey_wide_shape wide;
  /* The rest is for the generic kernel. */
  bool splits_k; /* A block's warps share one tile's K. Otherwise each has columns of its own. */
  bool slots_are_fine; /* See covey_first_slot. */
} covey_quantized_launch;

COVEY_INLINE const covey_quantized_product *
covey_products_of(const covey_quantized_launch *launch) {
  return (const covey_quantized_product *)(launch + 1);
}

/* Of the weights that TMA loads at once. A stage has two such boxes. */
COVEY_INLINE uint32_t covey_wide_box_cols(const covey_quantized_launch *launch) {
  return launch->has_fp8_a ? (uint32_t)COVEY_BAND_COLS : covey_wide_tile_cols(&launch->wide) / 2;
}

/* Of an FP8 A that TMA loads at once. Short groups would otherwise load mostly their neighbours. */
COVEY_INLINE int covey_fp8_box_rows(const covey_wide_shape *shape) {
  return shape->likely_rows <= 16 ? 16 : COVEY_FP8_GROUP_ROWS;
}

COVEY_INLINE const void *covey_weights_map_of(const covey_quantized_launch *launch, int product) {
  const size_t end = sizeof *launch + (size_t)launch->count * sizeof(covey_quantized_product);
  const size_t first = (end + COVEY_MAP_ALIGNMENT - 1) / COVEY_MAP_ALIGNMENT * COVEY_MAP_ALIGNMENT;
  return (const char *)launch + first + (size_t)product * COVEY_TENSOR_MAP_BYTES;
}

COVEY_INLINE const void *covey_rows_map_of(const covey_quantized_launch *launch, int product) {
  return covey_weights_map_of(launch, launch->count + product);
}

/* The maps end where the parameter does at the latest, and that is aligned as they are. */
COVEY_CONSTANT int covey_quantized_capacity(size_t parameter_bytes, int maps_of_each) {
  return (int)((parameter_bytes - sizeof(covey_quantized_launch)) /
               (sizeof(covey_quantized_product) + (size_t)maps_of_each * COVEY_TENSOR_MAP_BYTES));
}

COVEY_INLINE int covey_quantized_tile_cols(const covey_quantized_launch *launch) {
  return launch->splits_k ? COVEY_QUANTIZED_COLS : COVEY_QUANTIZED_COLS * COVEY_QUANTIZED_WARPS;
}

/* The first slot of a group along a cut output, whose rest counts as the last group. It follows
 * from the group's own offset and leaves room for all its tiles, so a block finds its tile by a
 * search. Some slots stay empty. Fine slots, one for each row or column, are fewer where most
 * groups are idle. */
COVEY_INLINE int64_t covey_first_slot(bool are_fine, int64_t group, int64_t start, int tile_shift) {
  return are_fine ? start : (start >> tile_shift) + group;
}

#endif
