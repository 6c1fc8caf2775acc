/* The ragged product on a GPU: one launch, whose parameter describes all groups. Very many groups
 * are indexed before it, and a split K is added up after it. */
#include "cuda/calls.h"
#include "cuda/context.h"
#include "cuda/quantized.h"
#include "cuda/tensor_map.h"
#include "gemm/choose_ragged.h"
#include "gemm/small_batch.h"

/* `cuts_side` and `cuts_k` say which of the operand's sides the groups share out. */
static covey_status encode(const covey_driver *driver, const covey_ragged *r, covey_dtype dtype,
                           covey_operand operand, int64_t side, int64_t k, bool cuts_side,
                           int64_t group_bytes, void *map) {
  const covey_map_layout layout = covey_map_layout_of(operand, side, k, dtype);
  return (operand.k_major ? cuts_side : r->cut == COVEY_CUT_K)
             ? covey_encode_clipping_map(driver, operand.data, layout, map)
             : covey_encode_stack_map(driver, operand.data, layout, r->offsets.count, group_bytes,
                                      map);
}

static covey_status encode_maps(const covey_driver *driver, covey_dtype dtype,
                                covey_ragged_launch *launch) {
  const covey_ragged *r = &launch->product;
  const covey_product *p = &r->whole;
  const bool cuts_m = r->cut == COVEY_CUT_M, cuts_n = r->cut == COVEY_CUT_N;
  COVEY_TRY(encode(driver, r, dtype, p->a, p->m, p->k, cuts_m, r->strides.a, launch->a_map));
  COVEY_TRY(encode(driver, r, dtype, p->b, p->n, p->k, cuts_n, r->strides.b, launch->b_map));
  if (!r->stores_by_map) return COVEY_OK;
  const covey_operand d = {p->d.data, p->d.row_stride, 1, true};
  return encode(driver, r, dtype, d, p->m, p->n, cuts_m, r->strides.d, launch->d_map);
}

static covey_status launch_all(const covey_cuda_context *context, covey_dtype dtype,
                               covey_ragged_launch *launch, uint32_t adding_blocks,
                               CUstream stream) {
  const covey_driver *driver = context->driver;
  const covey_kernels *kernels = &context->kernels;
  const covey_ragged *r = &launch->product;
  if (r->lanes_of_element)
    return covey_launch_kernel(driver, &kernels->all[dtype][COVEY_KERNEL_tiny_batch_RAGGED],
                               r->blocks, launch, stream);
  const bool is_sm90 = covey_is_sm90(r->shape);
  if (is_sm90) COVEY_TRY(encode_maps(driver, dtype, launch));
  if (launch->window_jobs)
    COVEY_TRY(covey_launch_kernel(driver, covey_shared_kernel(kernels, COVEY_KERNEL_index_groups),
                                  1, launch, stream));
  COVEY_TRY(covey_launch_clusters(
      driver,
      covey_product_kernel(kernels, covey_family_of(r->shape), dtype, COVEY_KIND_RAGGED,
                           r->is_long),
      r->blocks, is_sm90 && r->split_k == 1 ? COVEY_SM90_CLUSTER : r->split_k, launch, stream));
  if (adding_blocks == 0) return COVEY_OK;
  launch->error_flag = NULL; /* Bad offsets have been reported. */
  return covey_launch_kernel(driver, covey_split_k_reducer(kernels, COVEY_KIND_RAGGED),
                             adding_blocks, launch, stream);
}

static covey_status run(const covey_cuda_context *context, const covey_ragged_call *call,
                        covey_ragged_launch *launch, char *scratch, CUstream stream) {
  const covey_ragged_extras extras = covey_extras_of(&launch->product);
  if (extras.index_bytes) launch->window_jobs = (int64_t *)scratch;
  if (scratch && extras.parts_bytes) launch->parts = scratch + extras.index_bytes;
  covey_scope scope;
  COVEY_TRY(covey_enter(context, &scope));
  return covey_leave(
      &scope, launch_all(context, call->options.dtypes.in, launch, extras.adding_blocks, stream));
}

static bool is_small_batch(const covey_cuda_context *context, const covey_ragged_call *call,
                           const covey_ragged *r, covey_small_batch *batch) {
  return !call->options.kernel && !r->lanes_of_element &&
         covey_choose_small_batch(r, call->options.dtypes.in, context->gpu.multiprocessors, batch);
}

static covey_status run_small_batch(const covey_cuda_context *context, covey_dtype dtype,
                                    covey_small_batch *batch, CUstream stream) {
  const covey_kernel *kernel = &context->kernels.all[dtype][COVEY_KERNEL_small_batch_RAGGED];
  covey_scope scope;
  COVEY_TRY(covey_enter(context, &scope));
  return covey_leave(&scope,
                     covey_launch_kernel(context->driver, kernel, batch->blocks, batch, stream));
}

static size_t scratch_bytes(const covey_ragged *r) {
  const covey_ragged_extras extras = covey_extras_of(r);
  return extras.index_bytes + extras.parts_bytes;
}

covey_status covey_cuda_gemm_ragged(covey_context *base, const covey_ragged_call *call,
                                    covey_stream stream) {
  if (call->b_quantization) return covey_launch_quantized_ragged(base, call, stream);
  const covey_cuda_context *context = (covey_cuda_context *)base;
  covey_ragged_launch launch = {.product = covey_choose_ragged(call, context->gpu),
                                .error_flag = call->is_inner ? NULL : (uint64_t *)base->error_flag};
  covey_small_batch batch;
  if (is_small_batch(context, call, &launch.product, &batch))
    return run_small_batch(context, call->options.dtypes.in, &batch, stream);
  const size_t bytes = call->scratch ? 0 : scratch_bytes(&launch.product);
  if (bytes == 0) return run(context, call, &launch, call->scratch, stream);
  char *scratch = NULL;
  COVEY_TRY(covey_cuda_allocate(base, bytes, stream, &scratch));
  return covey_cuda_release(base, scratch, stream, run(context, call, &launch, scratch, stream));
}

size_t covey_cuda_ragged_scratch(const covey_context *base, const covey_ragged_call *call) {
  if (call->b_quantization) return 0;
  const covey_ragged r = covey_choose_ragged(call, ((const covey_cuda_context *)base)->gpu);
  return scratch_bytes(&r);
}

const char *covey_cuda_explain_ragged(const covey_context *base, const covey_ragged_call *call,
                                      int32_t *split_k) {
  if (call->b_quantization) return covey_explain_quantized_ragged(base, call);
  const covey_ragged r = covey_choose_ragged(call, ((const covey_cuda_context *)base)->gpu);
  covey_small_batch batch;
  *split_k = 1;
  if (is_small_batch((const covey_cuda_context *)base, call, &r, &batch)) return "small_batch";
  *split_k = (int32_t)(r.split_parts ? r.split_parts : r.split_k);
  return r.lanes_of_element ? "tiny_batch" : covey_shape_name(r.shape);
}
