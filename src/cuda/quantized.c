#include "cuda/quantized.h"

#include "cuda/context.h"
#include "gemm/choose_quantized.h"

covey_status covey_plain_part_of(const covey_gemm_list *list, covey_workspace *room,
                                 covey_gemm_call *plain) {
  *plain = list->call;
  room->data = room->small;
  if (!list->b_quantization) return COVEY_OK;
  COVEY_TRY(covey_workspace_acquire(room, (size_t)plain->count, sizeof *plain->problems));
  covey_gemm_problem *problems = room->data;
  for (int64_t index = 0; index < plain->count; ++index) {
    problems[index] = covey_is_quantized(&list->b_quantization[index]) ? (covey_gemm_problem){0}
                                                                       : plain->problems[index];
  }
  plain->problems = problems;
  return COVEY_OK;
}

static covey_status launch(const covey_cuda_context *context, covey_dtype dtype,
                           covey_quantized_work *work, CUstream stream) {
  static const covey_kernel_id ids[2][2] = {
      {COVEY_KERNEL_quantized_tall_LARGE, COVEY_KERNEL_quantized_tall_SMALL},
      {COVEY_KERNEL_quantized_thin_LARGE, COVEY_KERNEL_quantized_thin_SMALL}};
  const bool is_small = work->launch.count <= covey_quantized_capacity(COVEY_SMALL_TABLE);
  const covey_kernel *kernel = &context->kernels.all[dtype][ids[work->is_thin][is_small]];
  covey_scope scope;
  COVEY_TRY(covey_enter(context, &scope));
  return covey_leave(
      &scope, covey_launch_kernel(context->driver, kernel, work->blocks, work->parameter, stream));
}

covey_status covey_launch_quantized(covey_context *base, const covey_gemm_list *list,
                                    covey_stream stream) {
  const covey_cuda_context *context = (covey_cuda_context *)base;
  covey_quantized_work work;
  for (int is_thin = 0; list->b_quantization && is_thin < 2; ++is_thin) {
    work.is_thin = is_thin;
    for (int64_t next = 0; covey_pack_quantized(list, context->gpu, &next, &work);)
      COVEY_TRY(launch(context, list->call.dtypes.in, &work, stream));
  }
  return COVEY_OK;
}

void covey_name_quantized_kernels(const covey_gemm_list *list, const char **kernels) {
  for (int64_t index = 0; list->b_quantization && index < list->call.count; ++index) {
    const covey_gemm_problem *p = &list->call.problems[index];
    if (covey_is_quantized(&list->b_quantization[index]) && covey_has_output(p))
      kernels[index] = covey_quantized_kernel_name(covey_is_thin_product(p));
  }
}

covey_status covey_launch_quantized_ragged(covey_context *base, const covey_ragged_call *call,
                                           covey_stream stream) {
  const covey_cuda_context *context = (covey_cuda_context *)base;
  covey_quantized_work work;
  covey_choose_quantized_ragged(call, context->gpu, &work);
  if (!call->is_inner) work.launch.error_flag = (uint64_t *)base->error_flag;
  return launch(context, call->options.dtypes.in, &work, stream);
}

const char *covey_explain_quantized_ragged(const covey_context *base,
                                           const covey_ragged_call *call) {
  covey_quantized_work work;
  covey_choose_quantized_ragged(call, ((const covey_cuda_context *)base)->gpu, &work);
  return covey_quantized_kernel_name(work.is_thin);
}
