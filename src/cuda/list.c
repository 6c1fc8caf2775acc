/* The list call on a GPU: tables travel in the kernels' parameters. */
#include "cuda/calls.h"
#include "cuda/context.h"
#include "cuda/quantized.h"
#include "cuda/tensor_map.h"

static covey_table_kind smallest_kind(uint32_t bytes) {
  if (bytes <= COVEY_SMALL_TABLE) return COVEY_KIND_SMALL;
  return bytes <= COVEY_MEDIUM_TABLE ? COVEY_KIND_MEDIUM : COVEY_KIND_LARGE;
}

static covey_status launch_all(const covey_cuda_context *context, covey_schedule *schedule,
                               char *parts, CUstream stream) {
  /* The driver copies the parameters before a launch returns, so one buffer serves all. */
  _Alignas(COVEY_TABLE_ALIGNMENT) unsigned char parameter[COVEY_LARGE_TABLE];
  covey_table *table = (covey_table *)parameter;
  const covey_kernels *kernels = &context->kernels;
  while (schedule->packed < schedule->count) {
    covey_launch launch;
    COVEY_TRY(covey_pack_with_maps(context->driver, schedule, table, sizeof parameter, &launch));
    table->parts = parts;
    const covey_table_kind kind = smallest_kind(launch.bytes);
    const covey_kernel *kernel = covey_product_kernel(
        kernels, launch.family, schedule->call->dtypes.in, kind, launch.is_long);
    COVEY_TRY(covey_launch_kernel(context->driver, kernel, launch.blocks, table, stream));
    if (launch.adding_blocks)
      COVEY_TRY(covey_launch_kernel(context->driver, covey_split_k_reducer(kernels, kind),
                                    launch.adding_blocks, table, stream));
  }
  /* The next piece uses the same scratch, so it must wait for this one. */
  if (schedule->parts_bytes) schedule->has_launch = false;
  return COVEY_OK;
}

/* A list is scheduled this many problems at a time. Longer pieces are ordered better; shorter ones
 * stay in the host's cache, and let the GPU start sooner. */
enum { PIECE = 4096 };

typedef struct pieces {
  const covey_gemm_call *whole;
  int64_t first; /* Of the current piece. */
  covey_gemm_call current;
} pieces;

static const covey_gemm_call *cut_piece(pieces *p) {
  p->current = *p->whole;
  p->current.problems += p->first;
  p->current.count = covey_min(p->whole->count - p->first, PIECE);
  return &p->current;
}

/* After success, release the schedule. */
static covey_status schedule_first(covey_schedule *schedule, pieces *p,
                                   const covey_cuda_context *context, const covey_gemm_call *call) {
  p->whole = call;
  p->first = 0;
  return covey_schedule_list(schedule, cut_piece(p), context->gpu);
}

static bool schedule_next(covey_schedule *schedule, pieces *p) {
  p->first += PIECE;
  if (p->first >= p->whole->count) return false;
  covey_schedule_more(schedule, cut_piece(p));
  return true;
}

/* All of it is taken before the first launch, when later pieces have not been scheduled. */
static size_t parts_bytes(const covey_schedule *first, const covey_gemm_call *call) {
  for (int64_t index = PIECE; index < call->count; ++index) {
    if (call->problems[index].k >= covey_long_k(call->dtypes.in)) return COVEY_MAX_PARTS_BYTES;
  }
  return first->parts_bytes;
}

static covey_status launch_pieces(const covey_cuda_context *context, covey_schedule *schedule,
                                  pieces *p, char *parts, CUstream stream) {
  covey_scope scope;
  COVEY_TRY(covey_enter(context, &scope));
  covey_status status = COVEY_OK;
  do status = launch_all(context, schedule, parts, stream);
  while (status == COVEY_OK && schedule_next(schedule, p));
  return covey_leave(&scope, status);
}

static covey_status launch_list(covey_context *base, covey_schedule *schedule, pieces *p,
                                CUstream stream) {
  const covey_cuda_context *context = (covey_cuda_context *)base;
  const size_t bytes = parts_bytes(schedule, p->whole);
  if (bytes == 0) return launch_pieces(context, schedule, p, NULL, stream);
  char *parts = NULL;
  COVEY_TRY(covey_cuda_allocate(base, bytes, stream, &parts));
  return covey_cuda_release(base, parts, stream,
                            launch_pieces(context, schedule, p, parts, stream));
}

static covey_status run_plain(covey_context *base, const covey_gemm_call *call,
                              covey_stream stream) {
  const covey_cuda_context *context = (covey_cuda_context *)base;
  if (call->count == 0) return covey_check_process(context->driver);
  pieces p;
  covey_schedule schedule;
  COVEY_TRY(schedule_first(&schedule, &p, context, call));
  const covey_status status = launch_list(base, &schedule, &p, stream);
  covey_schedule_release(&schedule);
  return status;
}

static covey_status explain_plain(const covey_context *base, const covey_gemm_call *call,
                                  const char **kernels) {
  if (call->count == 0) return COVEY_OK;
  pieces p;
  covey_schedule schedule;
  COVEY_TRY(schedule_first(&schedule, &p, (const covey_cuda_context *)base, call));
  do covey_name_kernels(&schedule, kernels + p.first);
  while (schedule_next(&schedule, &p));
  covey_schedule_release(&schedule);
  return COVEY_OK;
}

/* The plain problems go first, since only they can run out of memory. */
covey_status covey_cuda_gemm(covey_context *base, const covey_gemm_list *list,
                             covey_stream stream) {
  if (!list->b_quantization) return run_plain(base, &list->call, stream);
  covey_workspace room;
  covey_gemm_call plain;
  COVEY_TRY(covey_plain_part_of(list, &room, &plain));
  const covey_status status = run_plain(base, &plain, stream);
  covey_workspace_release(&room);
  COVEY_TRY(status);
  return covey_launch_quantized(base, list, stream);
}

covey_status covey_cuda_explain(const covey_context *base, const covey_gemm_list *list,
                                const char **kernels) {
  covey_workspace room;
  covey_gemm_call plain;
  COVEY_TRY(covey_plain_part_of(list, &room, &plain));
  const covey_status status = explain_plain(base, &plain, kernels);
  covey_workspace_release(&room);
  covey_name_quantized_kernels(list, ((const covey_cuda_context *)base)->gpu, kernels);
  return status;
}
