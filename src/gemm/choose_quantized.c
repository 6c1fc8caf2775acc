#include "gemm/choose_quantized.h"

#include "gemm/choose_quantized_wide.h"

enum {
  /* With fewer tiles for each multiprocessor, too few loads are in flight unless K is split. */
  LEAST_TILES = 4,
  /* Every block checks all the offsets. With more of them, blocks take several jobs each. */
  MOST_GROUPS_FOR_SINGLE_JOBS = 1024,
  MOST_BLOCKS = 1 << 24 /* NanFiller counts a grid's warps in 32 bits. */
};

static int tile_rows(const covey_quantized_work *work) {
  if (work->kind == COVEY_FP8_GENERIC) return COVEY_FP8_ROWS;
  return work->kind == COVEY_QUANTIZED_THIN ? COVEY_THIN_ROWS : COVEY_TALL_ROWS;
}

static covey_quantized_product product_of(const covey_gemm_problem *p, int64_t b_group_bytes,
                                          const covey_quantization *a_stored,
                                          const covey_quantization *stored) {
  static const covey_scales ones;
  const bool multiplies = covey_has_product(p);
  return (covey_quantized_product){.m = p->m,
                                   .n = (int32_t)p->n,
                                   .k = multiplies ? (int32_t)p->k : 0,
                                   .a = p->a,
                                   .c = p->beta != 0 ? p->c : (covey_input){0},
                                   .bias = p->bias.data ? p->bias : (covey_input){0},
                                   .d = p->d,
                                   .b = covey_quantized_of(p->b, b_group_bytes, stored),
                                   .a_scales =
                                       covey_scale_grid_of(a_stored ? &a_stored->scales : &ones),
                                   .alpha = (float)p->alpha,
                                   .beta = (float)p->beta};
}

/* Of a side that may be cut, if the groups are even. */
static int64_t likely_tiles(const covey_quantized_launch *launch, covey_cut side, int64_t length,
                            int tile) {
  const int64_t groups = launch->cut == side ? covey_min(launch->offsets.count, length) : 1;
  return groups ? groups * covey_ceil_div(length, groups * tile) : 0;
}

static int64_t whole_outputs(const covey_quantized_launch *launch) {
  return covey_cuts_output(launch->cut) ? 1 : launch->offsets.count;
}

static bool should_split_k(covey_quantized_work *work, covey_gpu_facts gpu) {
  const covey_quantized_launch *launch = &work->launch;
  int64_t tiles = 0;
  bool is_long = false;
  for (const covey_quantized_product *p = covey_products_in(work);
       p < covey_products_in(work) + launch->count; ++p) {
    tiles += whole_outputs(launch) * likely_tiles(launch, COVEY_CUT_M, p->m, tile_rows(work)) *
             likely_tiles(launch, COVEY_CUT_N, p->n, COVEY_QUANTIZED_COLS * COVEY_QUANTIZED_WARPS);
    is_long |= p->k >= COVEY_QUANTIZED_STEP * COVEY_QUANTIZED_WARPS;
  }
  return is_long && tiles < (int64_t)LEAST_TILES * gpu.multiprocessors;
}

static int64_t slots_of(covey_quantized_launch *launch, covey_cut side, int64_t length, int tile) {
  if (launch->cut != side) return covey_ceil_div(length, tile);
  const int64_t coarse = length / tile + launch->offsets.count + 1;
  launch->slots_are_fine = length < coarse;
  return covey_min(length, coarse);
}

/* Along a cut, the kernel numbers the tiles itself, and the slots only bound them. */
static void number_wide_jobs(covey_quantized_work *work, covey_gpu_facts gpu) {
  covey_quantized_launch *launch = &work->launch;
  launch->wide =
      (launch->has_fp8_a ? covey_choose_fp8_shape : covey_choose_wide_shape)(launch, gpu);
  for (covey_quantized_product *p = covey_products_in(work);
       p < covey_products_in(work) + launch->count; ++p) {
    p->first_job = launch->jobs;
    p->row_slots = slots_of(launch, COVEY_CUT_M, p->m, (int)launch->wide.rows);
    covey_describe_wide(launch, p);
    p->col_slots = covey_ceil_div(p->n, covey_wide_tile_cols(&launch->wide));
    launch->jobs += whole_outputs(launch) * p->row_slots * p->col_slots;
  }
  work->blocks = (uint32_t)covey_min(launch->jobs, gpu.multiprocessors);
}

static void number_jobs(covey_quantized_work *work, covey_gpu_facts gpu) {
  if (covey_is_wide(work->kind)) {
    number_wide_jobs(work, gpu);
    return;
  }
  covey_quantized_launch *launch = &work->launch;
  launch->splits_k = should_split_k(work, gpu);
  for (covey_quantized_product *p = covey_products_in(work);
       p < covey_products_in(work) + launch->count; ++p) {
    p->first_job = launch->jobs;
    p->row_slots = slots_of(launch, COVEY_CUT_M, p->m, tile_rows(work));
    p->col_slots = slots_of(launch, COVEY_CUT_N, p->n, covey_quantized_tile_cols(launch));
    launch->jobs += whole_outputs(launch) * p->row_slots * p->col_slots;
  }
  const bool checks_many =
      launch->offsets.ends && launch->offsets.count > MOST_GROUPS_FOR_SINGLE_JOBS;
  work->blocks = (uint32_t)covey_min(launch->jobs,
                                     checks_many ? LEAST_TILES * gpu.multiprocessors : MOST_BLOCKS);
}

static covey_quantized_kind kind_of(const covey_quantized_launch *launch,
                                    const covey_quantized_product *p, covey_gpu_facts gpu) {
  const bool is_wide = covey_suits_wide(launch, p, gpu);
  if (launch->has_fp8_a) return is_wide ? COVEY_FP8_WIDE : COVEY_FP8_GENERIC;
  if (is_wide) return COVEY_QUANTIZED_WIDE;
  const bool shares_rows = launch->cut == COVEY_CUT_M && launch->offsets.count > 0;
  return p->m <= COVEY_THIN_ROWS * (shares_rows ? launch->offsets.count : 1) ? COVEY_QUANTIZED_THIN
                                                                             : COVEY_QUANTIZED_TALL;
}

static const covey_quantization *stored_a(const covey_gemm_list *list, int64_t index) {
  const covey_quantization *stored = list->a_quantization ? list->a_quantization + index : NULL;
  return covey_is_quantized(stored) ? stored : NULL;
}

static covey_quantized_product listed_product(const covey_gemm_list *list, int64_t index) {
  return product_of(&list->call.problems[index], 0, stored_a(list, index),
                    &list->b_quantization[index]);
}

covey_quantized_kind covey_quantized_kind_of(const covey_gemm_list *list, int64_t index,
                                             covey_gpu_facts gpu) {
  if (!covey_is_quantized(&list->b_quantization[index]) ||
      !covey_has_output(&list->call.problems[index]))
    return COVEY_QUANTIZED_KINDS;
  const covey_quantized_product product = listed_product(list, index);
  const covey_quantized_launch launch = {.offsets = {.count = 1},
                                         .has_fp8_a = stored_a(list, index)};
  return kind_of(&launch, &product, gpu);
}

void covey_choose_quantized(const covey_quantized_launch *launch,
                            const covey_quantized_product *product, covey_gpu_facts gpu,
                            covey_quantized_work *work) {
  work->launch = *launch;
  work->launch.count = 1;
  *covey_products_in(work) = *product;
  work->kind = kind_of(launch, product, gpu);
  number_jobs(work, gpu);
}

void covey_choose_quantized_ragged(const covey_ragged_call *call, covey_gpu_facts gpu,
                                   covey_quantized_work *work) {
  const covey_quantized_launch launch = {.offsets = call->offsets,
                                         .strides = call->strides,
                                         .cut = call->cut,
                                         .offsets_are = call->offsets_are,
                                         .dtypes = call->options.dtypes,
                                         .accumulates = call->accumulates,
                                         .has_fp8_a = call->a_quantization};
  const covey_quantized_product product =
      product_of(&call->whole, call->strides.b, call->a_quantization, call->b_quantization);
  covey_choose_quantized(&launch, &product, gpu, work);
}

bool covey_pack_quantized(const covey_gemm_list *list, covey_gpu_facts gpu, int64_t *next,
                          covey_quantized_work *work) {
  covey_quantized_launch *launch = &work->launch;
  *launch = (covey_quantized_launch){.offsets = {.count = 1},
                                     .dtypes = list->call.dtypes,
                                     .has_fp8_a = work->kind >= COVEY_FP8_GENERIC};
  const int capacity =
      covey_quantized_capacity(sizeof work->parameter, covey_maps_of_product(work->kind));
  for (; *next < list->call.count && launch->count < capacity; ++*next) {
    if (covey_quantized_kind_of(list, *next, gpu) == work->kind)
      covey_products_in(work)[launch->count++] = listed_product(list, *next);
  }
  if (launch->count > 0) number_jobs(work, gpu);
  return launch->count > 0;
}
