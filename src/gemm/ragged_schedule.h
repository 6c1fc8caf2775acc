/* A ragged product as the GPU kernels know it, and how tiles cover its groups. Shared by host and
 * device.
 *
 * The sm90 kernel always has the cut side of an output as wgmma's N, which can be any multiple of
 * 16; so it computes a cut along M transposed. */
#ifndef COVEY_GEMM_RAGGED_SCHEDULE_H
#define COVEY_GEMM_RAGGED_SCHEDULE_H

#include "gemm/call.h"
#include "gemm/product.h"
#include "gemm/table.h"

enum {
  COVEY_CUT_STEP = 16, /* The sm90 tiles along a cut are multiples of this. */
  COVEY_TMA_STEP = 8,  /* TMA enters a line only at multiples of this. */
  COVEY_INDEX_THREADS = 1024,
  COVEY_TINY_BATCH_THREADS = 256
};

typedef struct covey_ragged {
  covey_product whole;
  covey_group_strides strides; /* In bytes. */
  covey_offsets offsets;
  covey_cut cut; /* Of `whole`, which may be the caller's problem transposed. */
  covey_shape shape;
  covey_dtype out_dtype, bias_dtype;
  int64_t most_jobs; /* Whatever the offsets are. */
  uint32_t blocks;
  uint32_t split_k; /* Above 1, a cluster of that many blocks has one job: one tile. */
  /* If split_parts is not 0, K is split through scratch: each group's into that many parts. Where
   * the cut is along K, split_parts counts places for parts instead. Each place stands for
   * split_steps steps of the whole K, and a group has a part for each place that it covers. */
  uint32_t split_parts, split_steps;
  uint32_t lanes_of_element; /* If not 0, the kernel for tiny batches runs, and has no tiles. */
  bool allow_tf32, accumulates;
  bool is_indexed, is_long; /* Only a long kernel splits K through scratch, or uses an index. */
  /* For the sm90 kernel alone: */
  uint32_t band;      /* As COVEY_BAND. */
  bool cuts_lines;    /* Groups may start inside a line of A or B. */
  bool packs_steps;   /* Thin tiles have several steps through K in a stage. */
  bool stores_by_map; /* D has a tensor map. */
  bool keeps_pace;    /* All tiles of a round are multiplied as wide as its widest. */
} covey_ragged;

/* The kernels' parameter. */
typedef struct __attribute__((aligned(COVEY_TABLE_ALIGNMENT))) covey_ragged_launch {
  unsigned char a_map[COVEY_TENSOR_MAP_BYTES], b_map[COVEY_TENSOR_MAP_BYTES];
  unsigned char d_map[COVEY_TENSOR_MAP_BYTES];
  covey_ragged product;
  uint64_t *error_flag;
  char *parts; /* The scratch of a split K. */
  /* Null, or the number of the first job of each window of 32 groups; then 1 if an offset is bad.
   */
  int64_t *window_jobs;
} covey_ragged_launch;

/* The rest of a cut output counts as a group. */
COVEY_INLINE int64_t covey_group_count(const covey_ragged *r) {
  return r->offsets.count + covey_cuts_output(r->cut);
}

COVEY_INLINE int64_t covey_window_count(const covey_ragged *r) {
  return (int64_t)((uint64_t)(covey_group_count(r) + 31) / 32);
}

COVEY_INLINE int64_t covey_group_k(const covey_ragged *r, covey_group group) {
  if (group.index == r->offsets.count || r->whole.k == 0) return 0;
  return r->cut == COVEY_CUT_K ? group.end - group.start : r->whole.k;
}

COVEY_INLINE bool covey_group_has_bias(const covey_ragged *r, covey_group group) {
  return r->whole.addends.bias.data && group.index < r->offsets.count;
}

/* A group as a product of its own. `size` is that of A's and B's elements. */
COVEY_INLINE covey_product covey_group_product(const covey_ragged *r, covey_group group, int size) {
  const int64_t g = group.index, length = group.end - group.start;
  const int64_t row = r->cut == COVEY_CUT_M ? group.start : 0;
  const int64_t col = r->cut == COVEY_CUT_N ? group.start : 0;
  const int64_t k = r->cut == COVEY_CUT_K ? group.start : 0;
  covey_product p = r->whole;
  if (r->cut == COVEY_CUT_M) p.m = length;
  if (r->cut == COVEY_CUT_N) p.n = length;
  p.k = covey_group_k(r, group);
  if (p.k == 0) p.alpha = 0;
  p.a = covey_operand_from(p.a, size, g * r->strides.a, row, k);
  p.b = covey_operand_from(p.b, size, g * r->strides.b, col, k);
  p.d.data =
      (void *)covey_element_of(covey_input_of(p.d), r->out_dtype, g * r->strides.d, row, col);
  p.addends.c.data = covey_element_of(p.addends.c, r->out_dtype, g * r->strides.c, row, col);
  p.addends.bias.data =
      covey_group_has_bias(r, group)
          ? covey_element_of(p.addends.bias, r->bias_dtype, g * r->strides.bias, row, col)
          : NULL;
  return p;
}

COVEY_INLINE bool covey_is_transposed(const covey_ragged *r) {
  return r->cut == COVEY_CUT_M && covey_is_sm90(r->shape);
}

/* Elements before the group's start that TMA loads with it. */
COVEY_INLINE int covey_group_head(const covey_ragged *r, covey_group group) {
  return r->cuts_lines ? (int)(group.start & (COVEY_TMA_STEP - 1)) : 0;
}

/* What a group's tiles cover, in the kernel's orientation and with the head. */
typedef struct covey_sides {
  int64_t m, n;
} covey_sides;

COVEY_INLINE covey_sides covey_group_sides(const covey_ragged *r, covey_group group) {
  const int64_t length = group.end - group.start + covey_group_head(r, group);
  covey_sides sides = {covey_is_transposed(r) ? r->whole.n : r->whole.m, r->whole.n};
  if (r->cut == COVEY_CUT_N || covey_is_transposed(r)) {
    sides.n = length;
  } else if (r->cut == COVEY_CUT_M) {
    sides.m = length;
  }
  return sides;
}

/* covey_grid_of. A scheduler has little time for each sm90 tile, so those take no division. */
COVEY_INLINE covey_grid covey_group_grid(const covey_ragged *r, covey_sides sides) {
  if (!covey_is_sm90(r->shape)) return covey_grid_of(r->shape, sides.m, sides.n);
  const uint32_t each = (uint32_t)covey_shape_cols(r->shape) / COVEY_SM90_BOX;
  const uint32_t boxes = ((uint32_t)sides.n - 1) / COVEY_SM90_BOX + each;
  const covey_grid grid = {covey_tiles_along(sides.m, covey_shape_rows(COVEY_SM90_128X256)),
                           each == 3 ? boxes / 3 : boxes >> each / 2};
  return grid;
}

/* How many of a cut K's places `length` covers. */
COVEY_INLINE uint32_t covey_places_in(const covey_ragged *r, int64_t length) {
  return (uint32_t)((uint64_t)length / COVEY_SM90_BOX) / r->split_steps;
}

COVEY_INLINE uint32_t covey_first_place(const covey_ragged *r, covey_group group) {
  return covey_places_in(r, group.start);
}

COVEY_INLINE uint32_t covey_group_parts(const covey_ragged *r, covey_group group) {
  if (r->split_parts == 0 || group.index == r->offsets.count) return 1;
  if (r->split_steps == 0) return r->split_parts;
  const uint32_t places = covey_places_in(r, group.end - group.start);
  return places > 1 ? places : 1;
}

COVEY_INLINE covey_split covey_group_split(const covey_ragged *r, covey_group group) {
  covey_split split = {covey_group_parts(r, group), 0};
  if (split.parts == 1) return split;
  const uint32_t m = (uint32_t)r->whole.m, n = (uint32_t)r->whole.n;
  if (r->cut == COVEY_CUT_K) {
    split.at = covey_first_place(r, group) * m * n;
  } else if (r->cut == COVEY_CUT_NONE) {
    split.at = (uint32_t)group.index * split.parts * m * n;
  } else {
    split.at = (uint32_t)group.start * split.parts * (r->cut == COVEY_CUT_M ? n : m);
  }
  split.at *= (uint32_t)covey_accumulator_size(r->out_dtype);
  return split;
}

/* For a group that has an output. */
COVEY_INLINE uint32_t covey_jobs_of_part(const covey_ragged *r, covey_group group) {
  const covey_grid grid = covey_group_grid(r, covey_group_sides(r, group));
  return r->split_k > 1 ? grid.down * grid.across : covey_job_count(r->shape, grid);
}

/* If its K is not split through scratch. */
COVEY_INLINE uint32_t covey_unsplit_jobs(const covey_ragged *r, covey_group group) {
  if (covey_cuts_output(r->cut) && group.start == group.end) return 0;
  if (r->accumulates && covey_group_k(r, group) == 0 && !covey_group_has_bias(r, group)) return 0;
  return covey_jobs_of_part(r, group);
}

/* They go through all its tiles for one part of K, then for the next. */
COVEY_INLINE uint32_t covey_group_jobs(const covey_ragged *r, covey_group group) {
  return covey_unsplit_jobs(r, group) * covey_group_parts(r, group);
}

/* The sm90 kernel's tile `member` of a group's job, in that kernel's orientation. Along a cut it
 * counts from the start of the whole, and may begin with the group's head. There a group's tiles
 * are equally wide, since a narrow last one would wait for its loads. */
COVEY_INLINE covey_extent covey_sm90_group_extent(const covey_ragged *r, covey_group group,
                                                  uint32_t job, uint32_t member) {
  const covey_sides sides = covey_group_sides(r, group);
  const covey_grid grid = covey_group_grid(r, sides);
  const uint32_t tile = r->split_k > 1 ? job : job * COVEY_SM90_CLUSTER + member;
  const covey_extent none = {-1, -1, 0, 0};
  if (tile == grid.down * grid.across) return none;
  const covey_place place = covey_tile_place(grid, r->band, tile);
  covey_extent extent = covey_extent_at(r->shape, sides.m, sides.n, place);
  if (!covey_cuts_output(r->cut)) return extent;

  const uint32_t steps = (uint32_t)(sides.n + COVEY_CUT_STEP - 1) / COVEY_CUT_STEP;
  const uint32_t each = steps / grid.across, wider = steps - each * grid.across;
  const bool is_wider = place.across < wider;
  const int64_t first =
      COVEY_CUT_STEP * (int64_t)(place.across * each + (is_wider ? place.across : wider));
  extent.cols = (int)covey_min(COVEY_CUT_STEP * (int64_t)(each + is_wider), sides.n - first);
  extent.col = group.start - covey_group_head(r, group) + first;
  return extent;
}

/* How much of `k` each block of a cluster takes. Parts start on the kernels' steps. */
COVEY_INLINE int64_t covey_k_of_part(const covey_ragged *r, int64_t k) {
  const uint32_t steps = (uint32_t)((uint64_t)(k + COVEY_SM90_BOX - 1) / COVEY_SM90_BOX);
  return (int64_t)((steps + r->split_k - 1) / r->split_k) * COVEY_SM90_BOX;
}

#endif
