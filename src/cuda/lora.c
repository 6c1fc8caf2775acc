/* LoRA's launches on a GPU. Each waits for the one before it. */
#include "cuda/calls.h"
#include "cuda/context.h"

enum { MOST_CHECK_BLOCKS = 64 }; /* Each may have to spoil all of the offsets. */

static covey_status launch_kernel(covey_context *base, covey_kernel_id id, int64_t blocks,
                                  covey_lora_launch *launch, CUstream stream) {
  const covey_cuda_context *context = (covey_cuda_context *)base;
  const covey_kernel *kernel = &context->kernels.all[launch->work.dtype][id];
  covey_scope scope;
  COVEY_TRY(covey_enter(context, &scope));
  return covey_leave(
      &scope, covey_launch_kernel(context->driver, kernel, (uint32_t)blocks, launch, stream));
}

/* The sort is told to report nothing, since it takes the number of adapters for a good index. */
static covey_status route(covey_context *base, const covey_lora_work *work, covey_route_use use,
                          covey_stream stream) {
  COVEY_TRY(covey_cuda_sort(base, &work->route, COVEY_ROUTE_FOR_FORWARD, NULL, stream));
  const int64_t blocks = covey_ceil_div(work->problem.tokens, COVEY_LORA_STEP_THREADS);
  if (use == COVEY_ROUTE_FOR_FORWARD || blocks == 0) return COVEY_OK;
  covey_lora_launch launch = {.work = *work, .error_flag = (uint64_t *)base->error_flag};
  return launch_kernel(base, COVEY_KERNEL_lora_CHECK, covey_min(blocks, MOST_CHECK_BLOCKS), &launch,
                       stream);
}

static covey_status scatter(covey_context *base, const covey_lora_work *work, covey_route_use use,
                            covey_stream stream) {
  covey_lora_launch launch = {.work = *work, .cuts = covey_scatter_cuts(work)};
  if (use == COVEY_ROUTE_FOR_FORWARD) launch.error_flag = (uint64_t *)base->error_flag;
  const int64_t warps = work->problem.tokens * launch.cuts.expand_parts.count;
  return launch_kernel(base, COVEY_KERNEL_lora_SCATTER,
                       covey_ceil_div(warps, COVEY_LORA_STEP_THREADS / 32), &launch, stream);
}

static covey_lora_choice choose(const covey_context *base, const covey_lora_work *work) {
  return covey_choose_lora(work, ((const covey_cuda_context *)base)->gpu.multiprocessors);
}

static covey_status run(covey_context *base, const covey_lora_choice *choice,
                        const covey_lora_work *work, covey_stream stream) {
  const covey_lora_cuts *cuts = &choice->cuts;
  const bool has_tiles = choice->path == COVEY_LORA_TILES;
  const int64_t units = has_tiles ? covey_lora_places(&work->problem) : work->problem.tokens;
  covey_lora_launch launch = {*work, *cuts, true, choice->is_fused, (uint64_t *)base->error_flag};
  if (!choice->is_fused) {
    COVEY_TRY(launch_kernel(base, has_tiles ? COVEY_KERNEL_lora_SHRINK : COVEY_KERNEL_lora_BY_TOKEN,
                            units * cuts->shrink_parts.count, &launch, stream));
    launch.shrinks = false;
    launch.expands = true;
  }
  return launch_kernel(base, has_tiles ? COVEY_KERNEL_lora_EXPAND : COVEY_KERNEL_lora_BY_TOKEN,
                       units * cuts->expand_parts.count, &launch, stream);
}

const covey_lora_backend covey_cuda_lora = {route, scatter, choose, run};
