/* The ragged product on a GPU: one launch, whose parameter describes all groups. */
#include "cuda/calls.h"
#include "cuda/scope.h"
#include "cuda/tensor_map.h"
#include "schedule/ragged_choice.h"

/* `cuts_side` and `cuts_k` say which of the operand's sides the groups share out. */
static covey_status encode(const covey_driver *driver, const covey_ragged *r, covey_operand operand,
                           int64_t side, int64_t k, bool cuts_side, int64_t group_bytes,
                           void *map) {
  const covey_map_layout layout = covey_map_layout_of(operand, side, k);
  return (operand.k_major ? cuts_side : r->cut == COVEY_CUT_K)
             ? covey_encode_clipping_map(driver, operand.data, layout, map)
             : covey_encode_stack_map(driver, operand.data, layout, r->offsets.count, group_bytes,
                                      map);
}

static covey_status encode_maps(const covey_driver *driver, covey_ragged_launch *launch) {
  const covey_ragged *r = &launch->product;
  const covey_product *p = &r->whole;
  const bool cuts_m = r->cut == COVEY_CUT_M, cuts_n = r->cut == COVEY_CUT_N;
  COVEY_TRY(encode(driver, r, p->a, p->m, p->k, cuts_m, r->strides.a, launch->a_map));
  COVEY_TRY(encode(driver, r, p->b, p->n, p->k, cuts_n, r->strides.b, launch->b_map));
  if (!r->stores_by_map) return COVEY_OK;
  const covey_operand d = {p->d.data, p->d.row_stride, 1, true};
  return encode(driver, r, d, p->m, p->n, cuts_m, r->strides.d, launch->d_map);
}

static covey_status run(const covey_cuda_context *context, covey_dtype dtype,
                        covey_ragged_launch *launch, CUstream stream) {
  const covey_ragged *r = &launch->product;
  const bool wide = covey_is_wide(r->shape);
  if (wide) COVEY_TRY(encode_maps(context->driver, launch));
  return covey_launch_clusters(
      context->driver, covey_product_kernel(&context->kernels, wide, dtype, COVEY_KIND_RAGGED),
      r->blocks, wide && r->k_parts == 1 ? COVEY_WIDE_CLUSTER : r->k_parts, launch, stream);
}

covey_status covey_cuda_gemm_ragged(covey_context *base, const covey_ragged_call *call,
                                    covey_stream stream) {
  const covey_cuda_context *context = (covey_cuda_context *)base;
  covey_ragged_launch launch = {.product = covey_choose_ragged(call, context->gpu),
                                .error_flag = call->is_inner ? NULL : (uint64_t *)base->error_flag};
  covey_scope scope;
  COVEY_TRY(covey_enter(context, &scope));
  return covey_leave(&scope, run(context, call->options.dtypes.in, &launch, stream));
}

const char *covey_cuda_explain_ragged(const covey_context *base, const covey_ragged_call *call,
                                      int32_t *k_parts) {
  const covey_ragged r = covey_choose_ragged(call, ((const covey_cuda_context *)base)->gpu);
  *k_parts = (int32_t)r.k_parts;
  return covey_shape_name(r.shape);
}
