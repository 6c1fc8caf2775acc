/* An expert layer's routing, steps and fusions on a GPU. Each launch waits for the one
 * before it. */
#include <string.h>

#include "cuda/calls.h"
#include "cuda/context.h"
#include "cuda/quantized.h"
#include "moe/choose.h"

static covey_status launch_kernel(const covey_cuda_context *context, const covey_kernel *kernel,
                                  uint32_t blocks, void *parameter, CUstream stream) {
  covey_scope scope;
  COVEY_TRY(covey_enter(context, &scope));
  return covey_leave(&scope,
                     covey_launch_kernel(context->driver, kernel, blocks, parameter, stream));
}

static covey_status sort(const covey_cuda_context *context, covey_sort_launch launch,
                         bool only_counts, CUstream stream) {
  launch.only_counts = only_counts;
  return launch_kernel(context, covey_shared_kernel(&context->kernels, COVEY_KERNEL_sort_choices),
                       (uint32_t)launch.blocks, &launch, stream);
}

static covey_status count_and_sort(const covey_cuda_context *context, covey_sort_launch launch,
                                   CUstream stream) {
  COVEY_TRY(sort(context, launch, true, stream));
  return sort(context, launch, false, stream);
}

static covey_status sort_chunks(const covey_cuda_context *context, covey_sort_launch launch,
                                CUstream stream) {
  COVEY_TRY(count_and_sort(context, launch, stream));
  if (launch.pass == COVEY_SORT_BY_EXPERT) return COVEY_OK;
  launch.pass = COVEY_SORT_BY_HIGH_DIGIT;
  COVEY_TRY(count_and_sort(context, launch, stream));
  launch.pass = COVEY_SORT_FINISH;
  const int64_t for_offsets = covey_ceil_div(launch.route.choices.experts, COVEY_SORT_THREADS);
  if (for_offsets > launch.blocks) launch.blocks = (int32_t)for_offsets;
  return sort(context, launch, false, stream);
}

covey_status covey_cuda_sort(covey_context *base, const covey_route_problem *route,
                             covey_route_use use, uint64_t *error_flag, covey_stream stream) {
  const covey_cuda_context *context = (covey_cuda_context *)base;
  covey_sort_launch launch = covey_choose_sort(route);
  launch.use = use;
  launch.error_flag = error_flag;
  if (launch.chunks == 1) return sort(context, launch, false, stream);

  char *scratch = NULL;
  const size_t bytes = (size_t)launch.blocks * COVEY_SORT_COUNTS * sizeof *launch.counts;
  COVEY_TRY(covey_cuda_allocate(base, bytes, stream, &scratch));
  launch.counts = (int32_t *)scratch;
  return covey_cuda_release(base, scratch, stream, sort_chunks(context, launch, stream));
}

covey_status covey_cuda_route(covey_context *base, const covey_route_problem *route,
                              covey_route_use use, covey_stream stream) {
  return covey_cuda_sort(base, route, use, (uint64_t *)base->error_flag, stream);
}

static int kernel_of_step(covey_step_kind kind) {
  if (!covey_step_quantizes(kind)) return COVEY_KERNEL_moe_GATHER + (int)kind;
  return kind == COVEY_ACTIVATE_QUANTIZED ? COVEY_KERNEL_moe_e4m3_ACTIVATE
                                          : COVEY_KERNEL_moe_e4m3_GATHER;
}

covey_status covey_cuda_step(covey_context *base, const covey_step *step, covey_stream stream) {
  const covey_cuda_context *context = (covey_cuda_context *)base;
  covey_step_launch launch = covey_choose_step(step);
  if (launch.blocks == 0) return COVEY_OK;
  const covey_kernel *kernel = &context->kernels.all[step->dtype][kernel_of_step(step->kind)];
  if (launch.slab_rows > 0) {
    covey_step_launch slabs = covey_slabs_launch(launch);
    COVEY_TRY(launch_kernel(context, kernel, slabs.blocks, &slabs, stream));
  }
  return launch_kernel(context, kernel, launch.blocks, &launch, stream);
}

covey_fusion covey_cuda_choose_fusion(const covey_context *base, const covey_fused_moe *moe) {
  return covey_choose_fusion(moe, ((const covey_cuda_context *)base)->gpu);
}

static covey_status run_few_tokens(const covey_cuda_context *context, const covey_fused_moe *moe,
                                   CUstream stream) {
  const covey_experts_problem *p = &moe->problem;
  const covey_kernel *kernels = context->kernels.all[moe->dtype];
  const covey_kernel_id first =
      moe->gate_up.element ? COVEY_KERNEL_moe_quantized_FEW_UP : COVEY_KERNEL_moe_FEW_UP;
  const covey_kernel_id second =
      moe->down.element ? COVEY_KERNEL_moe_quantized_FEW_DOWN : COVEY_KERNEL_moe_FEW_DOWN;
  covey_few_launch launch = {(uint64_t *)context->base.error_flag, *moe};
  const int64_t choices = covey_choice_count(&p->choices), tokens = p->choices.tokens;
  const int64_t lines = covey_projected_width(moe->gate.gating, p->width);
  const int64_t up = moe->gate_up.element ? choices * covey_ceil_div(lines, COVEY_FEW_LINES)
                                          : covey_ceil_div(choices * lines, COVEY_STEP_WARPS);
  const int64_t down =
      moe->down.element ? tokens * covey_ceil_div(p->hidden_size, COVEY_FEW_LINES)
                        : covey_ceil_div(tokens * p->hidden_size,
                                         COVEY_STEP_WARPS / covey_warps_of_sum(p->choices.top_k));
  COVEY_TRY(covey_launch_kernel(context->driver, &kernels[first], (uint32_t)up, &launch, stream));
  return covey_launch_kernel(context->driver, &kernels[second], (uint32_t)down, &launch, stream);
}

static covey_status run_gated_quantized(const covey_cuda_context *context,
                                        const covey_fused_moe *moe, CUstream stream) {
  covey_quantized_work work;
  covey_choose_gated_quantized(moe, context->gpu, &work);
  COVEY_TRY(covey_encode_weights_maps(context->driver, &work));
  covey_gated_quantized_launch launch = {.gate = moe->gate,
                                         .order = moe->order,
                                         .top_k = (uint32_t)moe->problem.choices.top_k,
                                         .width = (uint32_t)moe->problem.width};
  memcpy(launch.product, work.parameter, sizeof launch.product);
  const covey_kernel_id id = moe->quantizes_activations ? COVEY_KERNEL_gated_fp8_GATE_UP
                                                        : COVEY_KERNEL_gated_quantized_GATE_UP;
  return covey_launch_kernel(context->driver, &context->kernels.all[moe->dtype][id], work.blocks,
                             &launch, stream);
}

covey_status covey_cuda_run_fused(covey_context *base, covey_fusion fusion,
                                  const covey_fused_moe *moe, covey_stream stream) {
  const covey_cuda_context *context = (covey_cuda_context *)base;
  covey_scope scope;
  COVEY_TRY(covey_enter(context, &scope));
  if (fusion == COVEY_FEW_TOKENS) return covey_leave(&scope, run_few_tokens(context, moe, stream));
  return covey_leave(&scope, run_gated_quantized(context, moe, stream));
}

/* kernel_of_step finds a plain step's kernel by its kind. */
#define IS_IN_PLACE(family, step, ...)                                                             \
  static_assert(COVEY_KERNEL_moe_GATHER + COVEY_##step == COVEY_KERNEL_moe_##step,                 \
                "the registry has the steps in the order of covey_step_kind");
COVEY_KERNELS_moe_steps(IS_IN_PLACE)
