/* Which tile shape a product gets: a pure function of the product and a summary of its list.
 * Shared by host and device. */
#ifndef COVEY_GEMM_CHOOSE_H
#define COVEY_GEMM_CHOOSE_H

#include <string.h>

#include "core/dtype.h"
#include "gemm/choose_staged.h"
#include "gemm/record.h"

typedef struct covey_gpu_facts {
  int multiprocessors;
  bool has_sm90;
} covey_gpu_facts;

/* The kernels, in the order of launch. */
typedef enum covey_family {
  COVEY_FAMILY_SM90,
  COVEY_FAMILY_STAGED,
  COVEY_FAMILY_GENERIC,
  COVEY_FAMILY_COUNT
} covey_family;

COVEY_INLINE covey_family covey_family_of(covey_shape shape) {
  return (covey_family)(!covey_is_sm90(shape) + covey_is_generic(shape));
}

/* What the choice knows of a product. */
typedef struct covey_traits {
  int64_t m, n, k;
  covey_family family; /* Unless generic: it can go there, and is heavy, a rider or forced. */
  bool has_large_fields;
} covey_traits;

/* Sums over a list's products. */
typedef struct covey_totals {
  float heavy_cycles; /* The time on one cluster of those that are worth the sm90 kernel. */
  float light_tiles;  /* 64 by 64 tiles of all the others. */
  covey_loads staged; /* Of those that may go to the staged kernel. */
  float work;         /* Of all: see covey_work_of. */
} covey_totals;

/* What all choices of one call share. */
typedef struct covey_survey {
  covey_gpu_facts gpu;
  covey_dtype dtype;
  covey_shape forced; /* COVEY_SHAPE_COUNT for none. */
  bool allow_tf32, is_table;
  int64_t count; /* Of problems. */
  covey_totals totals;
  covey_shape staged; /* What covey_conclude makes of the totals. COVEY_SHAPE_COUNT for none. */
} covey_survey;

enum {
  /* Below this m n k, the sm90 kernel's slower start and larger records outweigh its speed. */
  COVEY_HEAVY_VOLUME = 1 << 25,
  COVEY_HEAVY_TF32_VOLUME = 1 << 22,
  /* Up to this many products fit one sm90 launch, so light ones ride along and save a launch. */
  COVEY_RIDERS = 64,
  /* A list may waste this many microseconds of one multiprocessor on products that suit the staged
   * kernel badly, since a second launch for them would cost as much. */
  COVEY_STAGED_WASTE = 1000
};

COVEY_INLINE bool covey_has_shape(covey_gpu_facts gpu, covey_dtype dtype, covey_shape shape) {
  if (covey_is_sm90(shape)) return gpu.has_sm90 && dtype != COVEY_F64; /* f32 only as TF32. */
  if (covey_is_staged(shape))
    return gpu.has_sm90 &&
           shape != (covey_dtype_is_half(dtype) ? COVEY_STAGED_128X64 : COVEY_STAGED_128X256);
  /* Accumulators of f64 would not fit the registers. */
  return shape != COVEY_GENERIC_64X128 || covey_accumulator_dtype(dtype) != COVEY_F64;
}

/* A device table's launches are chosen before its records are known, and it has only one beside the
 * generic kernel's. */
COVEY_INLINE covey_family covey_heavy_family_of_table(const covey_survey *survey) {
  if (!survey->gpu.has_sm90) return COVEY_FAMILY_GENERIC;
  return covey_dtype_is_half(survey->dtype) ? COVEY_FAMILY_SM90 : COVEY_FAMILY_STAGED;
}

COVEY_INLINE bool covey_has_family(const covey_survey *survey, covey_family family) {
  if (survey->is_table) return family == covey_heavy_family_of_table(survey);
  return survey->gpu.has_sm90 &&
         (family == COVEY_FAMILY_STAGED || covey_dtype_is_half(survey->dtype) ||
          (survey->dtype == COVEY_F32 && survey->allow_tf32));
}

/* An operand as a tensor map describes it, in elements. They have 16 bits, unless they are TF32. */
typedef struct covey_map_layout {
  int64_t length, lines, pitch;
  bool is_tf32;
} covey_map_layout;

COVEY_INLINE covey_map_layout covey_map_layout_of(covey_operand operand, int64_t side, int64_t k,
                                                  covey_dtype dtype) {
  covey_map_layout layout = {operand.k_major ? k : side, operand.k_major ? side : k, operand.pitch,
                             dtype == COVEY_F32};
  if (layout.lines == 1) layout.pitch = (layout.length + 7) & -8;
  return layout;
}

/* TMA's rules. */
COVEY_INLINE bool covey_has_tensor_map(covey_operand operand, int64_t side, int64_t k,
                                       covey_dtype dtype) {
  const covey_map_layout layout = covey_map_layout_of(operand, side, k, dtype);
  return operand.step == 1 && (uintptr_t)operand.data % 16 == 0 &&
         (layout.pitch & (7 >> layout.is_tf32)) == 0 && layout.pitch >= layout.length &&
         layout.pitch < INT64_C(1) << (39 - layout.is_tf32);
}

COVEY_INLINE bool covey_fits_sm90(const covey_product *p, covey_dtype dtype) {
  const int64_t coordinate_limit = INT64_C(1) << 30; /* TMA's have 32 bits, overhang included. */
  return p->k > 0 && (p->m | p->n | p->k) < coordinate_limit &&
         covey_has_tensor_map(p->a, p->m, p->k, dtype) &&
         covey_has_tensor_map(p->b, p->n, p->k, dtype);
}

/* A thin side costs a kernel as much as one of 64. */
COVEY_INLINE bool covey_is_heavy(covey_dtype dtype, const covey_traits *p) {
  if ((p->m | p->n | p->k) < 256) return false; /* A short cut for the longest lists. */
  const float m = (float)(p->m < 64 ? 64 : p->m), n = (float)(p->n < 64 ? 64 : p->n);
  return m * n * (float)p->k >=
         (float)(dtype == COVEY_F32 ? COVEY_HEAVY_TF32_VOLUME : COVEY_HEAVY_VOLUME);
}

/* Such a product is bound by memory, and an sm90 tile of it would keep few bytes in flight. */
COVEY_INLINE bool covey_is_slender(covey_dtype dtype, int64_t m, int64_t n, int64_t k) {
  return k >= covey_long_k(dtype) && m <= COVEY_SM90_BOX && n <= COVEY_SM90_BOX;
}

/* The generic kernel is quick enough with small 16-bit products that it need not shift. */
COVEY_INLINE bool covey_suits_staged(const covey_survey *survey, const covey_product *p) {
  const bool is_half = covey_dtype_is_half(survey->dtype);
  /* A short cut for the longest lists. */
  if ((p->m | p->n | p->k) < 256 && (is_half || survey->count > 4 * (int64_t)COVEY_RIDERS) &&
      survey->count > COVEY_RIDERS)
    return false;
  if (is_half && covey_fits_sm90(p, survey->dtype)) return false;
  /* A thin product may only ride along, and only if it is small. */
  if (covey_min(p->m, p->n) <= COVEY_TOO_THIN_TO_STAGE &&
      (survey->count < COVEY_RIDERS / 2 || (p->m | p->n | p->k) >= 512))
    return false;
  const covey_loads loads = covey_loads_of(survey->dtype, survey->allow_tf32, p->m, p->n, p->k);
  return (loads.wide.us - 1.5F * loads.generic.us) * (float)survey->count <=
         (float)COVEY_STAGED_WASTE;
}

COVEY_INLINE covey_traits covey_traits_of(const covey_survey *survey, const covey_product *p,
                                          uint32_t flags) {
  covey_traits traits = {p->m, p->n, p->k, COVEY_FAMILY_GENERIC, (flags & COVEY_TAG_LARGE) != 0};
  const bool is_forced = survey->forced != COVEY_SHAPE_COUNT;
  const bool wants_sm90 =
      is_forced ? covey_is_sm90(survey->forced)
                : (survey->count <= COVEY_RIDERS || covey_is_heavy(survey->dtype, &traits)) &&
                      !covey_is_slender(survey->dtype, p->m, p->n, p->k);
  if (wants_sm90 && covey_has_family(survey, COVEY_FAMILY_SM90) &&
      covey_fits_sm90(p, survey->dtype)) {
    traits.family = COVEY_FAMILY_SM90;
  } else if ((is_forced ? covey_is_staged(survey->forced) : covey_suits_staged(survey, p)) &&
             covey_has_family(survey, COVEY_FAMILY_STAGED) && !traits.has_large_fields) {
    traits.family = COVEY_FAMILY_STAGED;
  }
  return traits;
}

/* Roughly the clock cycles of a tile that has `cols` columns. Only ratios matter: they order and
 * share out the work. A narrow tile saves less than its width, since it still loads all of A. */
COVEY_INLINE int64_t covey_tile_cycles(int64_t cols, int64_t k) {
  const uint64_t boxes = (uint64_t)(cols + COVEY_SM90_BOX - 1) / COVEY_SM90_BOX;
  const uint64_t steps = (uint64_t)(k + COVEY_SM90_BOX - 1) / COVEY_SM90_BOX;
  return (int64_t)(steps * (600 + 130 * boxes) + 800 + 600 * boxes);
}

COVEY_INLINE int64_t covey_longest_tile_cycles(const covey_traits *p, covey_shape shape) {
  return covey_tile_cycles(covey_min(p->n, covey_shape_cols(shape)), p->k);
}

/* In multiply-adds, of which a GPU does some 64 while it loads an element. */
COVEY_INLINE float covey_work_of(const covey_traits *p) {
  return (float)(p->m * p->n + 64 * (p->m + p->n + 16)) * (float)(p->k + 32);
}

COVEY_INLINE void covey_add_to_totals(const covey_survey *survey, covey_totals *totals,
                                      const covey_traits *p) {
  totals->work += covey_work_of(p);
  if (p->family == COVEY_FAMILY_SM90 && covey_is_heavy(survey->dtype, p)) {
    const covey_shape shape = COVEY_SM90_128X256;
    totals->heavy_cycles += (float)covey_job_count(shape, covey_grid_of(shape, p->m, p->n)) *
                            (float)covey_longest_tile_cycles(p, shape);
  } else {
    const covey_grid grid = covey_grid_of(COVEY_GENERIC_64X64, p->m, p->n);
    totals->light_tiles += (float)(grid.down * grid.across);
  }
  if (p->family != COVEY_FAMILY_STAGED) return;
  const covey_loads loads = covey_loads_of(survey->dtype, survey->allow_tf32, p->m, p->n, p->k);
  covey_add_loads(&totals->staged, &loads, 1);
}

/* Once the totals are complete. All that may go to the staged kernel do so, or none. */
COVEY_INLINE void covey_conclude(covey_survey *survey) {
  const covey_loads *loads = &survey->totals.staged;
  survey->staged = loads->wide.tiles > 0 ? covey_fastest_staged(survey->dtype, survey->allow_tf32,
                                                                loads, survey->gpu.multiprocessors)
                                         : COVEY_SHAPE_COUNT;
  if (survey->staged != COVEY_SHAPE_COUNT) survey->totals.light_tiles -= loads->generic.tiles;
}

/* The widest tile loads least. A narrower one pays only while clusters would otherwise be idle. */
COVEY_INLINE covey_shape covey_choose_sm90(const covey_survey *survey, const covey_traits *p) {
  const float widest_across = (float)covey_tiles_along(p->n, covey_shape_cols(COVEY_SM90_128X256));
  const float busy_multiprocessors = COVEY_SM90_CLUSTER * survey->totals.heavy_cycles /
                                     (float)covey_longest_tile_cycles(p, COVEY_SM90_128X256);
  covey_shape shape = COVEY_SM90_128X64;
  for (; shape != COVEY_SM90_128X256; shape = (covey_shape)(shape - 1)) {
    const float across = (float)covey_tiles_along(p->n, covey_shape_cols(shape));
    if (busy_multiprocessors * across <= (float)survey->gpu.multiprocessors * widest_across) break;
  }
  return shape;
}

/* It is bound by memory, and long enough for the kernels that have a shorter way for it. */
COVEY_INLINE bool covey_is_thin(covey_dtype dtype, const covey_traits *p) {
  return (int)(p->k >= covey_long_k(dtype)) & (covey_min(p->m, p->n) <= COVEY_THIN_SIDE);
}

/* The short way for thin f32 tiles serves only 64 by 64. */
COVEY_INLINE bool covey_has_wider_tile(const covey_survey *survey, const covey_traits *p) {
  return covey_has_shape(survey->gpu, survey->dtype, COVEY_GENERIC_64X128) &&
         (survey->dtype != COVEY_F32 || !covey_is_thin(survey->dtype, p));
}

/* While every block is resident at once, only a tile's latency counts, and four warps on 64 by 64
 * have the least. Beyond that, small products waste less as warps' tiles, and others load less as
 * 64 by 128. */
COVEY_INLINE covey_shape covey_choose_generic(const covey_survey *survey, const covey_traits *p) {
  const int resident = survey->gpu.multiprocessors * COVEY_GENERIC_BLOCKS_PER_SM;
  if (survey->totals.light_tiles <= (float)resident) return COVEY_GENERIC_64X64;
  /* An f32 tile takes so much longer that wide ones even out only over many waves. */
  const bool has_128 =
      covey_has_wider_tile(survey, p) &&
      (survey->dtype != COVEY_F32 || survey->totals.light_tiles > 8 * (float)resident);
  const covey_shape of_block = has_128 && p->n > 64 ? COVEY_GENERIC_64X128 : COVEY_GENERIC_64X64;
  /* No branches here: on mixed sizes the host would guess them wrong. */
  const int64_t shorter = covey_min(p->m, p->n), longer = p->m + p->n - shorter;
  const int is_small = ((p->k <= 64) & (shorter <= 32)) | (longer <= COVEY_DOTS_SIDE) |
                       (covey_is_thin(survey->dtype, p) & (longer <= 32));
  return (covey_shape)(of_block + is_small * (COVEY_GENERIC_32X32 - of_block));
}

COVEY_INLINE covey_shape covey_choose_shape(const covey_survey *survey, const covey_traits *p) {
  const covey_shape forced = survey->forced;
  if (p->family != COVEY_FAMILY_GENERIC) {
    if (forced != COVEY_SHAPE_COUNT) return forced;
    if (p->family == COVEY_FAMILY_SM90 && survey->totals.heavy_cycles > 0)
      return covey_choose_sm90(survey, p);
    if (survey->staged != COVEY_SHAPE_COUNT && !p->has_large_fields) return survey->staged;
  }
  if (p->has_large_fields) return COVEY_GENERIC_STRIDED;
  if (forced != COVEY_SHAPE_COUNT && covey_is_generic(forced)) return forced;
  return covey_choose_generic(survey, p);
}

/* Products run in rising rank: sm90 and staged ones, then blocks' tiles, then warps' tiles; in each
 * group the split ones, and then the longest tiles first. Levels an eighth of an octave apart are
 * close enough to balance by, and few enough to sort by counting. */
enum {
  COVEY_SHORTEST_OCTAVE = 10, /* No tile takes under 2^10 cycles. */
  COVEY_LEVEL_BITS = 3,
  COVEY_LEVELS = 10 << COVEY_LEVEL_BITS,
  COVEY_RANKS = 3 * COVEY_LEVELS
};

COVEY_INLINE int covey_split_rank(covey_shape shape) {
  return COVEY_LEVELS * (covey_is_generic(shape) + (shape == COVEY_GENERIC_32X32));
}

COVEY_INLINE int covey_rank_of(const covey_traits *p, covey_shape shape) {
  /* A float's exponent and leading bits are its logarithm, near enough. */
  const float cycles = (float)covey_longest_tile_cycles(p, shape);
  uint32_t bits;
  memcpy(&bits, &cycles, sizeof bits);
  const int level =
      (int)((bits - ((127U + COVEY_SHORTEST_OCTAVE) << 23)) >> (23 - COVEY_LEVEL_BITS));
  return covey_split_rank(shape) + (level < COVEY_LEVELS - 1 ? COVEY_LEVELS - 1 - level : 1);
}

#endif
