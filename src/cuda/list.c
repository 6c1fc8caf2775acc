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
    const covey_kernel *kernel = covey_product_kernel(
        &context->kernels, launch.wide, schedule->call->dtypes.in, smallest_kind(launch.bytes));
    COVEY_TRY(covey_launch_kernel(context->driver, kernel, launch.blocks, parameter, stream));
  }
  return COVEY_OK;
}

/* A list is scheduled this many problems at a time. Longer pieces are ordered better; shorter ones
 * stay in the host's cache, and let the GPU start sooner. */
enum { PIECE = 4096 };

static covey_gemm_call piece_of(const covey_gemm_call *call, int64_t first) {
  covey_gemm_call piece = *call;
  piece.problems += first;
  piece.count = covey_min(call->count - first, PIECE);
  return piece;
}

/* Launches the whole list; or, given `kernels`, only names them. */
static covey_status walk_list(const covey_cuda_context *context, const covey_gemm_call *call,
                              CUstream stream, const char **kernels) {
  if (call->count == 0) return COVEY_OK;
  covey_gemm_call piece = piece_of(call, 0);
  covey_schedule schedule;
  COVEY_TRY(covey_schedule_list(&schedule, &piece, context->gpu));
  covey_status status = COVEY_OK;
  for (int64_t first = 0; first < call->count && status == COVEY_OK; first += PIECE) {
    if (first > 0) {
      piece = piece_of(call, first);
      covey_schedule_more(&schedule, &piece);
    }
    if (kernels) {
      covey_name_kernels(&schedule, kernels + first);
    } else {
      status = launch_all(context, &schedule, stream);
    }
  }
  covey_schedule_release(&schedule);
  return status;
}

covey_status covey_cuda_gemm(covey_context *base, const covey_gemm_call *call,
                             covey_stream stream) {
  const covey_cuda_context *context = (covey_cuda_context *)base;
  covey_scope scope;
  COVEY_TRY(covey_enter(context, &scope));
  return covey_leave(&scope, walk_list(context, call, stream, NULL));
}

covey_status covey_cuda_explain(const covey_context *base, const covey_gemm_call *call,
                                const char **kernels) {
  return walk_list((const covey_cuda_context *)base, call, NULL, kernels);
}
