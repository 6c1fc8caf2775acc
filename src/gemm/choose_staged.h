/* Whether products take the staged kernel or the generic one, by a rough model of both kernels'
 * times. Its constants were fitted to a thousand random shapes on Hopper. Shared by host and
 * device. */
#ifndef COVEY_GEMM_CHOOSE_STAGED_H
#define COVEY_GEMM_CHOOSE_STAGED_H

#include "gemm/split_k.h"

/* With a side of at most this, the generic kernel has shorter ways than the model knows. */
enum { COVEY_TOO_THIN_TO_STAGE = 32 };

/* Microseconds of one multiprocessor for a tile, and for each of its steps through 32 of K. */
typedef struct covey_rate {
  float start, step;
} covey_rate;

typedef struct covey_rates {
  covey_rate wide, narrow; /* The staged kernel's two shapes. */
  covey_rate generic;      /* 64 by 64, while four share the multiprocessor. */
  float lone_generic_step; /* What a step takes longer if nothing hides its latency. */
} covey_rates;

COVEY_INLINE covey_rates covey_rates_of(covey_dtype dtype, bool allow_tf32) {
  const covey_rates halves = {{5.3F, 0.9F}, {3.7F, 0.58F}, {0.85F, 0.16F}, 0.39F};
  const covey_rates tf32 = {{3.9F, 0.93F}, {2.7F, 0.74F}, {0.7F, 0.6F}, 0.33F};
  const covey_rates f32 = {{4.0F, 1.45F}, {3.0F, 1.09F}, {0.6F, 0.95F}, 0.8F};
  const covey_rates f64 = {{5.5F, 2.4F}, {3.2F, 1.35F}, {0.75F, 0.76F}, 1.0F};
  if (covey_dtype_is_half(dtype)) return halves;
  if (dtype == COVEY_F64) return f64;
  return allow_tf32 ? tf32 : f32;
}

COVEY_INLINE covey_shape covey_widest_staged(covey_dtype dtype) {
  return covey_dtype_is_half(dtype) ? COVEY_STAGED_128X256 : COVEY_STAGED_128X128;
}

/* Some products' tiles in one shape, and the sum of their times. */
typedef struct covey_load {
  float tiles, us;
} covey_load;

typedef struct covey_loads {
  covey_load wide, narrow, generic;
  float longest_k;
} covey_loads;

COVEY_INLINE covey_load covey_add_load(covey_load sum, covey_load more, float times) {
  const covey_load both = {sum.tiles + times * more.tiles, sum.us + times * more.us};
  return both;
}

COVEY_INLINE void covey_add_loads(covey_loads *sum, const covey_loads *more, float times) {
  sum->wide = covey_add_load(sum->wide, more->wide, times);
  sum->narrow = covey_add_load(sum->narrow, more->narrow, times);
  sum->generic = covey_add_load(sum->generic, more->generic, times);
  if (more->longest_k > sum->longest_k) sum->longest_k = more->longest_k;
}

COVEY_INLINE covey_load covey_load_of(uint32_t tiles, covey_rate rate, float steps) {
  const covey_load load = {(float)tiles, (float)tiles * (rate.start + steps * rate.step)};
  return load;
}

/* A row's last wide tile runs as a narrow one if that is enough. */
COVEY_INLINE covey_loads covey_loads_of(covey_dtype dtype, bool allow_tf32, int64_t m, int64_t n,
                                        int64_t k) {
  const covey_rates rates = covey_rates_of(dtype, allow_tf32);
  const covey_grid small = covey_grid_of(COVEY_GENERIC_64X64, m, n);
  const uint32_t down = (small.down + 1) / 2;
  const uint32_t across = covey_dtype_is_half(dtype) ? (small.across + 1) / 2 : small.across;
  const float steps = (float)((uint64_t)(k + 31) >> 5);
  const covey_loads loads = {
      covey_add_load(covey_load_of(down * (across >> 1), rates.wide, steps),
                     covey_load_of(down * (across & 1), rates.narrow, steps), 1),
      covey_load_of(down * across, rates.narrow, steps),
      covey_load_of(small.down * small.across, rates.generic, (float)k / 32), (float)k};
  return loads;
}

/* The parts into which tiles that leave `places` idle would be split. */
COVEY_INLINE float covey_likely_parts(covey_dtype dtype, float k, float tiles, float places) {
  if (k < (float)covey_long_k(dtype) || 2 * tiles > places) return 1;
  return (float)covey_min((int)(places / tiles), covey_most_parts(dtype, (int64_t)k));
}

COVEY_INLINE float covey_staged_us(covey_dtype dtype, covey_load load, covey_rate rate, float k,
                                   float multiprocessors) {
  const float adding_us = 3.5F, each = load.us / load.tiles, waves = load.tiles / multiprocessors;
  const float parts = covey_likely_parts(dtype, k, load.tiles, multiprocessors);
  if (parts > 1) return rate.start + (each - rate.start) / parts + adding_us;
  const float whole_waves = (float)(int64_t)(waves + 0.999F);
  return each * (waves < 1 ? 1 : whole_waves < waves + 0.7F ? whole_waves : waves + 0.7F);
}

/* For loads that have tiles. COVEY_SHAPE_COUNT says that the generic kernel is faster. */
COVEY_INLINE covey_shape covey_fastest_staged(covey_dtype dtype, bool allow_tf32,
                                              const covey_loads *loads, int multiprocessors) {
  const covey_rates rates = covey_rates_of(dtype, allow_tf32);
  const float k = loads->longest_k, count = (float)multiprocessors, adding_us = 7;
  const float wide = covey_staged_us(dtype, loads->wide, rates.wide, k, count);
  const float narrow = covey_staged_us(dtype, loads->narrow, rates.narrow, k, count);
  const float parts =
      covey_likely_parts(dtype, k, loads->generic.tiles, COVEY_GENERIC_BLOCKS_PER_SM * count);
  const float generic = 1 + loads->generic.us / count + k / 32 / parts * rates.lone_generic_step +
                        (parts > 1 ? adding_us : 0);
  if (generic < wide && generic < narrow) return COVEY_SHAPE_COUNT;
  return (covey_shape)(covey_widest_staged(dtype) + (narrow < wide));
}

#endif
