/* An expert layer's products that gather their tokens, on Hopper. */
#include "cuda/calls.h"
#include "cuda/context.h"
#include "cuda/tensor_map.h"
#include "moe/choose_gathering.h"

static covey_status encode_maps(const covey_driver *driver, covey_gathering_launch *launch) {
  const covey_ragged *r = &launch->ragged.product;
  const covey_product *p = &r->whole;
  const covey_map_layout b = covey_map_layout_of(p->b, launch->gathering.n, p->k, COVEY_F16);
  if (r->cut == COVEY_CUT_M) {
    return covey_encode_stack_map(driver, p->b.data, b, r->offsets.count, r->strides.b,
                                  launch->ragged.b_map);
  }
  const covey_map_layout d = p->d.col_stride == 1
                                 ? (covey_map_layout){p->n, p->m, p->d.row_stride, false}
                                 : (covey_map_layout){p->m, p->n, p->d.col_stride, false};
  COVEY_TRY(covey_encode_clipping_map(driver, p->b.data, b, launch->ragged.b_map));
  return covey_encode_stack_map(driver, p->d.data, d, r->offsets.count, r->strides.d,
                                launch->ragged.d_map);
}

static covey_status run(const covey_cuda_context *context, const covey_gathering *product,
                        CUstream stream) {
  static const covey_kernel_id ids[] = {
      [COVEY_GATHERING_FORWARD] = COVEY_KERNEL_gated_wide_GATE_UP,
      [COVEY_GATHERING_BACKWARD] = COVEY_KERNEL_gated_wide_D_PROJECTED,
      [COVEY_GATHERING_GRADIENT] = COVEY_KERNEL_gated_wide_D_STACK};
  const covey_kernel *kernels = context->kernels.all[product->step.dtype];
  covey_gathering_launch launch;
  covey_choose_gathering(product, context->gpu, &launch);
  COVEY_TRY(encode_maps(context->driver, &launch));
  COVEY_TRY(covey_launch_kernel(context->driver, &kernels[ids[product->kind]],
                                launch.ragged.product.blocks, &launch, stream));
  if (product->kind != COVEY_GATHERING_BACKWARD) return COVEY_OK;
  const int64_t lanes = covey_choice_count(&product->step.route.choices) * COVEY_D_WEIGHT_LANES;
  return covey_launch_kernel(context->driver, &kernels[COVEY_KERNEL_moe_D_WEIGHTS],
                             (uint32_t)covey_ceil_div(lanes, COVEY_STEP_THREADS), &launch, stream);
}

bool covey_cuda_can_gather(const covey_context *base, const covey_gathering *product) {
  covey_gathering_launch launch;
  return covey_choose_gathering(product, ((const covey_cuda_context *)base)->gpu, &launch);
}

covey_status covey_cuda_run_gathering(covey_context *base, const covey_gathering *product,
                                      covey_stream stream) {
  const covey_cuda_context *context = (covey_cuda_context *)base;
  covey_scope scope;
  COVEY_TRY(covey_enter(context, &scope));
  return covey_leave(&scope, run(context, product, stream));
}
