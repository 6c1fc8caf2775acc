/* Whether a product's K is split, and with which tiles: a pure function, like choose.h's. Shared by
 * host and device.
 *
 * A product is owed the share of the GPU, and of the scratch, that it has of its list's work. It is
 * split if its tiles are too few to use that share. */
#ifndef COVEY_GEMM_CHOOSE_SPLIT_K_H
#define COVEY_GEMM_CHOOSE_SPLIT_K_H

#include "gemm/choose.h"

typedef struct covey_choice {
  covey_shape shape;
  uint32_t parts;
} covey_choice;

enum {
  /* What adding up costs an sm90 product: a launch, and its sums' way to L2 and back. */
  COVEY_ADD_CYCLES = 7000,
  COVEY_ADDED_BYTES_PER_CYCLE = 1000
};

/* How many jobs of that shape the GPU runs at once. */
COVEY_INLINE int covey_worker_count(covey_gpu_facts gpu, covey_shape shape) {
  if (covey_is_sm90(shape)) return gpu.multiprocessors / COVEY_SM90_CLUSTER;
  if (covey_is_staged(shape)) return gpu.multiprocessors;
  return gpu.multiprocessors * COVEY_GENERIC_BLOCKS_PER_SM *
         (shape == COVEY_GENERIC_32X32 ? COVEY_GENERIC_WARPS : 1);
}

COVEY_INLINE float covey_part_bytes(const covey_survey *survey, const covey_traits *p) {
  return (float)p->m * (float)p->n * (float)covey_accumulator_size(survey->dtype);
}

/* For each tile, or pair of sm90 ones, the workers that the product is owed. */
COVEY_INLINE float covey_workers_for_each(const covey_survey *survey, const covey_traits *p,
                                          covey_shape shape, float share) {
  return share * (float)covey_worker_count(survey->gpu, shape) /
         (float)covey_job_count(shape, covey_grid_of(shape, p->m, p->n));
}

COVEY_INLINE covey_choice covey_split_as(const covey_survey *survey, const covey_traits *p,
                                         covey_shape shape, float share) {
  /* A share that is a hair under 1/8 must still give 528 / 8 parts. */
  const float wanted = covey_workers_for_each(survey, p, shape, share * 1.0001F);
  const float fitting = share * (float)COVEY_MAX_PARTS_BYTES / covey_part_bytes(survey, p);
  const int64_t parts =
      covey_min((int)(wanted < fitting ? wanted : fitting), covey_most_parts(survey->dtype, p->k));
  const covey_choice choice = {shape, parts > 1 ? (uint32_t)parts : 1};
  return choice;
}

COVEY_INLINE float covey_sm90_cycles(const covey_survey *survey, const covey_traits *p,
                                     covey_choice choice, float share) {
  const float whole = (float)covey_longest_tile_cycles(p, choice.shape) *
                      (survey->dtype == COVEY_F32 ? 2.0F : 1.0F);
  if (choice.parts == 1) return whole;
  const float parts = (float)choice.parts;
  const float overhead =
      (float)covey_tile_cycles(covey_min(p->n, covey_shape_cols(choice.shape)), 0);
  return whole / parts + overhead + (float)COVEY_ADD_CYCLES +
         parts * covey_part_bytes(survey, p) / (share * (float)COVEY_ADDED_BYTES_PER_CYCLE);
}

/* Wider tiles load less, but need more parts to keep as many clusters busy. */
COVEY_INLINE covey_choice covey_split_sm90(const covey_survey *survey, const covey_traits *p,
                                           covey_shape unsplit, float share) {
  covey_choice best = {unsplit, 1};
  float least = covey_sm90_cycles(survey, p, best, share);
  for (int shape = COVEY_SM90_128X256; shape <= COVEY_SM90_128X64; ++shape) {
    const covey_choice choice = covey_split_as(survey, p, (covey_shape)shape, share);
    if (choice.parts == 1) break;
    const float cycles = covey_sm90_cycles(survey, p, choice, share);
    if (cycles < least) {
      best = choice;
      least = cycles;
    }
  }
  return best;
}

/* The wider tile is better if K is long enough for twice the parts. */
COVEY_INLINE covey_choice covey_split_staged(const covey_survey *survey, const covey_traits *p,
                                             covey_shape unsplit, float share) {
  const covey_choice narrow = covey_split_as(survey, p, unsplit, share);
  const covey_choice wide = covey_split_as(survey, p, covey_widest_staged(survey->dtype), share);
  return wide.parts >= 2 * narrow.parts && wide.parts > 2 ? wide : narrow;
}

COVEY_INLINE covey_choice covey_split_generic(const covey_survey *survey, const covey_traits *p,
                                              covey_shape unsplit, float share) {
  const bool is_small = p->m <= 32 && p->n <= 32;
  const covey_choice choice =
      covey_split_as(survey, p, is_small ? COVEY_GENERIC_32X32 : COVEY_GENERIC_64X64, share);
  const covey_choice none = {unsplit, 1};
  if (choice.parts == 1) return none;
  /* Wider tiles load less, so they are better if K is long enough for twice the parts. */
  if (p->n > 64 && covey_has_wider_tile(survey, p) &&
      2 * (int64_t)choice.parts <= covey_most_parts(survey->dtype, p->k))
    return covey_split_as(survey, p, COVEY_GENERIC_64X128, share);
  return choice;
}

/* For a product that would get `shape` if it were not split. */
COVEY_INLINE covey_choice covey_choose_split(const covey_survey *survey, const covey_traits *p,
                                             covey_shape shape, float share) {
  if (shape == survey->forced || shape == COVEY_GENERIC_STRIDED)
    return covey_split_as(survey, p, shape, share);
  if (covey_is_staged(shape)) return covey_split_staged(survey, p, shape, share);
  return covey_is_sm90(shape) ? covey_split_sm90(survey, p, shape, share)
                              : covey_split_generic(survey, p, shape, share);
}

COVEY_INLINE covey_choice covey_choose(const covey_survey *survey, const covey_traits *p) {
  const covey_choice whole = {covey_choose_shape(survey, p), 1};
  if (p->k < covey_long_k(survey->dtype)) return whole;
  return covey_choose_split(survey, p, whole.shape, covey_work_of(p) / survey->totals.work);
}

/* In a device table only the generic kernel adds parts up. It takes over a product that would
 * leave most of its share of the GPU idle. */
COVEY_INLINE covey_choice covey_choose_for_table(const covey_survey *survey, const covey_traits *p,
                                                 covey_shape shape, float share) {
  if (covey_is_generic(shape)) return covey_choose_split(survey, p, shape, share);
  const covey_choice whole = {shape, 1};
  if (shape == survey->forced || p->has_large_fields ||
      covey_workers_for_each(survey, p, shape, share) < 4)
    return whole;
  const covey_choice choice = covey_split_generic(survey, p, shape, share);
  return choice.parts >= 8 ? choice : whole;
}

/* Whether a product that is not split needs a long kernel all the same. */
COVEY_INLINE bool covey_needs_long_kernel(covey_dtypes dtypes, const covey_traits *p,
                                          covey_shape shape) {
  if (p->k <= COVEY_SM90_BOX) return false;
  if (covey_is_sm90(shape)) return p->k > covey_sm90_span(dtypes.out, p->m * p->n);
  const bool are_dots = p->m <= COVEY_DOTS_SIDE && p->n <= COVEY_DOTS_SIDE;
  return p->k > covey_most_short_k(covey_dtype_size(dtypes.in), p->m * p->n) ||
         (are_dots && shape == COVEY_GENERIC_32X32) ||
         (!covey_dtype_is_half(dtypes.in) && covey_is_thin(dtypes.in, p));
}

/* Each product's start is aligned for the widest loads. */
COVEY_INLINE uint32_t covey_split_bytes(covey_dtype dtype, const covey_traits *p, uint32_t parts) {
  return ((uint32_t)(p->m * p->n) * parts * (uint32_t)covey_accumulator_size(dtype) + 31) / 32 * 32;
}

#endif
