#include "gemm/choose_quantized.h"

enum {
  /* With fewer tiles for each multiprocessor, too few loads are in flight unless K is split. */
  LEAST_TILES = 4,
  /* Every block checks all the offsets. With more of them, blocks take several jobs each. */
  MOST_GROUPS_FOR_SINGLE_JOBS = 1024,
  MOST_BLOCKS = 1 << 24 /* NanFiller counts a grid's warps in 32 bits. */
};

static covey_quantized_product *products_of(covey_quantized_work *work) {
  return (covey_quantized_product *)(work->parameter + sizeof work->launch);
}

static int tile_rows(const covey_quantized_work *work) {
  return work->is_thin ? COVEY_THIN_ROWS : COVEY_TALL_ROWS;
}

static covey_quantized_product product_of(const covey_gemm_problem *p, int64_t b_group_bytes,
                                          const covey_quantization *stored) {
  const bool multiplies = covey_has_product(p);
  return (covey_quantized_product){.m = p->m,
                                   .n = (int32_t)p->n,
                                   .k = multiplies ? (int32_t)p->k : 0,
                                   .a = p->a,
                                   .c = p->beta != 0 ? p->c : (covey_input){0},
                                   .bias = p->bias,
                                   .d = p->d,
                                   .b = covey_quantized_of(p->b, b_group_bytes, stored),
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
  for (const covey_quantized_product *p = products_of(work); p < products_of(work) + launch->count;
       ++p) {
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

static void number_jobs(covey_quantized_work *work, covey_gpu_facts gpu) {
  covey_quantized_launch *launch = &work->launch;
  launch->splits_k = should_split_k(work, gpu);
  for (covey_quantized_product *p = products_of(work); p < products_of(work) + launch->count; ++p) {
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

void covey_choose_quantized_ragged(const covey_ragged_call *call, covey_gpu_facts gpu,
                                   covey_quantized_work *work) {
  const bool shares_rows = call->cut == COVEY_CUT_M && call->offsets.count > 0;
  work->is_thin = call->whole.m <= COVEY_THIN_ROWS * (shares_rows ? call->offsets.count : 1);
  work->launch = (covey_quantized_launch){.offsets = call->offsets,
                                          .strides = call->strides,
                                          .count = 1,
                                          .cut = call->cut,
                                          .out_dtype = call->options.dtypes.out,
                                          .bias_dtype = call->options.dtypes.bias,
                                          .accumulates = call->accumulates};
  *products_of(work) = product_of(&call->whole, call->strides.b, call->b_quantization);
  number_jobs(work, gpu);
}

bool covey_pack_quantized(const covey_gemm_list *list, covey_gpu_facts gpu, int64_t *next,
                          covey_quantized_work *work) {
  covey_quantized_launch *launch = &work->launch;
  *launch = (covey_quantized_launch){.offsets = {.count = 1},
                                     .out_dtype = list->call.dtypes.out,
                                     .bias_dtype = list->call.dtypes.bias};
  const int capacity = covey_quantized_capacity(sizeof work->parameter);
  for (; *next < list->call.count && launch->count < capacity; ++*next) {
    const covey_gemm_problem *p = &list->call.problems[*next];
    const covey_quantization *stored = &list->b_quantization[*next];
    if (covey_is_quantized(stored) && covey_has_output(p) &&
        covey_is_thin_product(p) == work->is_thin)
      products_of(work)[launch->count++] = product_of(p, 0, stored);
  }
  number_jobs(work, gpu);
  return launch->count > 0;
}
