/* The list call on a GPU: tables travel in the kernels' parameters. */
#include "cuda/calls.h"
#include "cuda/scope.h"
#include "cuda/tensor_map.h"

static covey_table_kind smallest_kind(uint32_t bytes) {
  if (bytes <= COVEY_SMALL_TABLE) return COVEY_KIND_SMALL;
  return bytes <= COVEY_MEDIUM_TABLE ? COVEY_KIND_MEDIUM : COVEY_KIND_LARGE;
}

static covey_status launch_all(const covey_cuda_context *context, covey_schedule *schedule,
                               CUstream stream) {
  /* The driver copies the parameters before a launch returns, so one buffer serves all. */
  _Alignas(COVEY_TABLE_ALIGNMENT) unsigned char parameter[COVEY_LARGE_TABLE];
  while (schedule->packed < schedule->count) {
    covey_launch launch;
    COVEY_TRY(covey_pack_with_maps(context->driver, schedule, (covey_table *)parameter,
                                   sizeof parameter, &launch));
    const covey_kernel *kernel =
        &context->kernels
             .products[launch.wide][schedule->call->dtypes.in][smallest_kind(launch.bytes)];
    COVEY_TRY(covey_launch_kernel(context->driver, kernel, launch.blocks, parameter, stream));
  }
  return COVEY_OK;
}

covey_status covey_cuda_gemm(covey_context *base, const covey_gemm_call *call,
                             covey_stream stream) {
  const covey_cuda_context *context = (covey_cuda_context *)base;
  covey_schedule schedule;
  COVEY_TRY(covey_schedule_list(&schedule, call, context->gpu));
  covey_scope scope;
  covey_status status = covey_enter(context, &scope);
  if (status == COVEY_OK) status = covey_leave(&scope, launch_all(context, &schedule, stream));
  covey_schedule_release(&schedule);
  return status;
}

covey_status covey_cuda_explain(const covey_context *base, const covey_gemm_call *call,
                                const char **kernels) {
  covey_schedule schedule;
  COVEY_TRY(covey_schedule_list(&schedule, call, ((const covey_cuda_context *)base)->gpu));
  covey_name_kernels(&schedule, kernels);
  covey_schedule_release(&schedule);
  return COVEY_OK;
}
