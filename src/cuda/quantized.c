#include "cuda/quantized.h"

#include "cuda/context.h"
#include "cuda/tensor_map.h"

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

covey_status covey_encode_weights_maps(const covey_driver *driver, covey_quantized_work *work) {
  const covey_quantized_launch *launch = &work->launch;
  for (int at = 0; at < launch->count; ++at) {
    const covey_quantized_product *p = covey_products_in(work) + at;
    COVEY_TRY(covey_encode_weights_map(driver, &p->b, p->n, p->k, launch->offsets.count,
                                       covey_wide_box_cols(launch),
                                       (void *)covey_weights_map_of(launch, at)));
    if (!launch->has_fp8_a) continue;
    const covey_quantized rows = {
        .data = p->a.data, .group_bytes = launch->strides.a, .col_bytes = p->a.row_stride};
    COVEY_TRY(covey_encode_weights_map(driver, &rows, p->m, p->k, launch->offsets.count,
                                       (uint32_t)covey_fp8_box_rows(&launch->wide),
                                       (void *)covey_rows_map_of(launch, at)));
  }
  return COVEY_OK;
}

static covey_status launch_in_scope(const covey_cuda_context *context, covey_dtype dtype,
                                    covey_quantized_work *work, CUstream stream) {
  static const covey_kernel_id ids[COVEY_QUANTIZED_KINDS][2] = {
      {COVEY_KERNEL_quantized_tall_LARGE, COVEY_KERNEL_quantized_tall_SMALL},
      {COVEY_KERNEL_quantized_thin_LARGE, COVEY_KERNEL_quantized_thin_SMALL},
      {COVEY_KERNEL_quantized_wide_LARGE, COVEY_KERNEL_quantized_wide_SMALL},
      {COVEY_KERNEL_fp8_general_LARGE, COVEY_KERNEL_fp8_general_SMALL},
      {COVEY_KERNEL_fp8_wide_LARGE, COVEY_KERNEL_fp8_wide_SMALL}};
  if (work->kind == COVEY_FP8_GENERIC) dtype = COVEY_DTYPE_DEFAULT; /* It serves both. */
  const int maps = covey_maps_of_product(work->kind);
  const bool is_small = work->launch.count <= covey_quantized_capacity(COVEY_SMALL_TABLE, maps);
  if (maps) COVEY_TRY(covey_encode_weights_maps(context->driver, work));
  return covey_launch_kernel(context->driver,
                             &context->kernels.all[dtype][ids[work->kind][is_small]], work->blocks,
                             work->parameter, stream);
}

static covey_status launch(const covey_cuda_context *context, covey_dtype dtype,
                           covey_quantized_work *work, CUstream stream) {
  covey_scope scope;
  COVEY_TRY(covey_enter(context, &scope));
  return covey_leave(&scope, launch_in_scope(context, dtype, work, stream));
}

covey_status covey_launch_quantized(covey_context *base, const covey_gemm_list *list,
                                    covey_stream stream) {
  const covey_cuda_context *context = (covey_cuda_context *)base;
  covey_quantized_work work;
  const covey_quantized_kind end = list->a_quantization ? COVEY_QUANTIZED_KINDS : COVEY_FP8_GENERIC;
  for (work.kind = 0; list->b_quantization && work.kind < end; ++work.kind) {
    for (int64_t next = 0; covey_pack_quantized(list, context->gpu, &next, &work);)
      COVEY_TRY(launch(context, list->call.dtypes.in, &work, stream));
  }
  return COVEY_OK;
}

void covey_name_quantized_kernels(const covey_gemm_list *list, covey_gpu_facts gpu,
                                  const char **kernels) {
  for (int64_t index = 0; list->b_quantization && index < list->call.count; ++index) {
    const covey_quantized_kind kind = covey_quantized_kind_of(list, index, gpu);
    if (kind != COVEY_QUANTIZED_KINDS) kernels[index] = covey_quantized_kernel_name(kind);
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
  return covey_quantized_kernel_name(work.kind);
}
