/* Which tile shape a product gets: a pure function of the product and a summary of its list.
 * Shared by host and device. */
#ifndef COVEY_SCHEDULE_CHOOSE_H
#define COVEY_SCHEDULE_CHOOSE_H

#include "base/dtype.h"
#include "schedule/product.h"
#include "schedule/shape.h"

typedef struct covey_gpu_facts {
  int multiprocessors;
  bool has_wide;
} covey_gpu_facts;

/* What all choices of one call share. Zero the totals, then add every product. */
typedef struct covey_survey {
  covey_gpu_facts gpu;
  covey_dtype dtype;
  covey_shape forced; /* COVEY_SHAPE_COUNT for none. */
  int64_t fitting;    /* Products that the wide kernel can run. */
  float heavy_cycles; /* The time of those that are worth it, on one cluster. */
  float light_tiles;  /* 64 by 64 tiles of all the others. */
} covey_survey;

enum {
  /* Below this m n k, the wide kernel's slower start and larger records outweigh its speed. */
  COVEY_HEAVY_VOLUME = 1 << 25,
  /* Up to this many products fit one wide launch, so light ones ride along and save a launch. */
  COVEY_RIDERS = 64
};

COVEY_INLINE bool covey_has_shape(covey_gpu_facts gpu, covey_dtype dtype, covey_shape shape) {
  if (covey_dtype_size(dtype) != 2) return shape >= COVEY_GENERAL_64X64;
  return gpu.has_wide || !covey_is_wide(shape);
}

/* TMA's rules, for 16-bit elements. */
COVEY_INLINE bool covey_has_tensor_map(covey_operand operand, int64_t side, int64_t k) {
  const int64_t lines = operand.k_major ? side : k, length = operand.k_major ? k : side;
  return operand.step == 1 && (uintptr_t)operand.data % 16 == 0 && operand.pitch % 8 == 0 &&
         (lines == 1 || operand.pitch >= length) && operand.pitch < INT64_C(1) << 39;
}

COVEY_INLINE bool covey_fits_wide(const covey_survey *survey, const covey_product *p) {
  const int64_t coordinate_limit = INT64_C(1)
                                   << 30; /* TMA's are 32 bits, tile overhang included. */
  return covey_has_shape(survey->gpu, survey->dtype, COVEY_WIDE_128X256) && p->k > 0 &&
         (p->m | p->n | p->k) < coordinate_limit && covey_has_tensor_map(p->a, p->m, p->k) &&
         covey_has_tensor_map(p->b, p->n, p->k);
}

/* A thin side costs a kernel as much as one of 64. */
COVEY_INLINE bool covey_is_heavy(const covey_product *p) {
  const float m = (float)(p->m < 64 ? 64 : p->m), n = (float)(p->n < 64 ? 64 : p->n);
  return m * n * (float)p->k >= (float)COVEY_HEAVY_VOLUME;
}

/* Roughly the clock cycles of a tile that has `cols` columns. Only ratios matter: they order and
 * share out the work. A narrow tile saves less than its width, since it still loads all of A. */
COVEY_INLINE int64_t covey_tile_cycles(int64_t cols, int64_t k) {
  const int64_t boxes = covey_ceil_div(cols, COVEY_WIDE_BOX);
  return covey_ceil_div(k, COVEY_WIDE_BOX) * (320 + 176 * boxes) + 500 + 400 * boxes;
}

COVEY_INLINE int64_t covey_longest_tile_cycles(const covey_product *p, covey_shape shape) {
  return covey_tile_cycles(covey_min(p->n, covey_shape_cols(shape)), p->k);
}

COVEY_INLINE void covey_survey_add(covey_survey *survey, const covey_product *p) {
  const bool fits = covey_fits_wide(survey, p);
  survey->fitting += fits;
  if (fits && covey_is_heavy(p)) {
    const covey_shape shape = COVEY_WIDE_128X256;
    survey->heavy_cycles += (float)covey_job_count(shape, covey_grid_of(shape, p->m, p->n)) *
                            (float)covey_longest_tile_cycles(p, shape);
  } else {
    const covey_grid grid = covey_grid_of(COVEY_GENERAL_64X64, p->m, p->n);
    survey->light_tiles += (float)(grid.down * grid.across);
  }
}

/* The widest tile loads least. A narrower one pays only while clusters would otherwise be idle. */
COVEY_INLINE covey_shape covey_choose_wide(const covey_survey *survey, const covey_product *p) {
  const float widest_across = (float)covey_tiles_along(p->n, covey_shape_cols(COVEY_WIDE_128X256));
  const float busy_multiprocessors = COVEY_WIDE_CLUSTER * survey->heavy_cycles /
                                     (float)covey_longest_tile_cycles(p, COVEY_WIDE_128X256);
  covey_shape shape = COVEY_WIDE_128X64;
  for (; shape != COVEY_WIDE_128X256; shape = (covey_shape)(shape - 1)) {
    const float across = (float)covey_tiles_along(p->n, covey_shape_cols(shape));
    if (busy_multiprocessors * across <= (float)survey->gpu.multiprocessors * widest_across) break;
  }
  return shape;
}

/* While every block is resident at once, only a tile's latency counts, and four warps on 64 by 64
 * have the least. Beyond that, small products waste less as warps' tiles, and others load less as
 * 64 by 128. */
COVEY_INLINE covey_shape covey_choose_general(const covey_survey *survey, const covey_product *p) {
  const int resident = survey->gpu.multiprocessors * COVEY_GENERAL_BLOCKS_PER_SM;
  if (survey->light_tiles <= (float)resident) return COVEY_GENERAL_64X64;
  if (p->k <= 64 && (p->m <= 32 || p->n <= 32)) return COVEY_GENERAL_32X32;
  const bool has_128 = covey_has_shape(survey->gpu, survey->dtype, COVEY_GENERAL_64X128);
  return has_128 && p->n > 64 ? COVEY_GENERAL_64X128 : COVEY_GENERAL_64X64;
}

COVEY_INLINE covey_shape covey_choose_shape(const covey_survey *survey, const covey_product *p) {
  if (survey->forced != COVEY_SHAPE_COUNT) {
    if (!covey_is_wide(survey->forced) || covey_fits_wide(survey, p)) return survey->forced;
  } else if (survey->heavy_cycles > 0 && covey_fits_wide(survey, p) &&
             (survey->fitting <= COVEY_RIDERS || covey_is_heavy(p))) {
    return covey_choose_wide(survey, p);
  }
  return covey_choose_general(survey, p);
}

#endif
