/* The call on a table in device memory: the preparing kernel, then each family that the dtype has.
 */
#include "cuda/calls.h"
#include "cuda/context.h"
#include "gemm/preparation.h"
#include "gemm/schedule.h"

/* The host cannot know how many tiles there are, so a family gets as many blocks as can run.
 * Nor can it know how long their K is. */
static covey_status launch_family(const covey_cuda_context *context,
                                  const covey_preparation *preparation, uint32_t segments,
                                  covey_family family, bool follows, CUstream stream) {
  const bool is_generic = family == COVEY_FAMILY_GENERIC;
  covey_resident resident = {.tables =
                                 preparation->segments + (is_generic ? sizeof(covey_table) : 0),
                             .turns = preparation->turns + (is_generic ? segments : 0),
                             .parts = preparation->parts,
                             .segments = segments,
                             .stride = preparation->layout.bytes,
                             .follows = follows,
                             .prepared = true};
  const uint32_t multiprocessors = (uint32_t)context->gpu.multiprocessors;
  const uint32_t blocks = is_generic ? multiprocessors * COVEY_GENERIC_BLOCKS_PER_SM
                                     : multiprocessors / COVEY_SM90_CLUSTER * COVEY_SM90_CLUSTER;
  return covey_launch_kernel(context->driver,
                             covey_product_kernel(&context->kernels, family,
                                                  preparation->call.dtypes.in, COVEY_KIND_RESIDENT,
                                                  true),
                             blocks, &resident, stream);
}

static covey_status launch_all(const covey_cuda_context *context, covey_preparation *preparation,
                               uint32_t segments, CUstream stream) {
  COVEY_TRY(covey_launch_kernel(context->driver,
                                covey_shared_kernel(&context->kernels, COVEY_KERNEL_prepare_table),
                                segments, preparation, stream));
  /* The families cannot share a multiprocessor, so an idle one delays the other less if it comes
   * second. In a short table light products ride with the heavy ones; a long one is mostly light,
   * or else so much work that the order hardly matters. */
  const covey_family heavy = covey_heavy_family_of_table(&preparation->survey);
  const covey_family first = preparation->call.count <= COVEY_RIDERS ? heavy : COVEY_FAMILY_GENERIC;
  COVEY_TRY(launch_family(context, preparation, segments, first, false, stream));
  if (heavy == COVEY_FAMILY_GENERIC) return COVEY_OK;
  return launch_family(context, preparation, segments,
                       first == heavy ? COVEY_FAMILY_GENERIC : heavy, true, stream);
}

static covey_status run(const covey_cuda_context *context, covey_preparation *preparation,
                        CUstream stream) {
  const bool with_maps = covey_heavy_family_of_table(&preparation->survey) == COVEY_FAMILY_SM90;
  const int64_t capacity = preparation->call.count;
  /* One even with no capacity, since the count may still be wrong. */
  const uint32_t segments = capacity ? (uint32_t)covey_ceil_div(capacity, COVEY_SEGMENT) : 1;
  const size_t turns_bytes = covey_table_aligned(3 * segments * (uint32_t)sizeof(uint32_t));
  preparation->layout = covey_segment_layout_of(capacity, with_maps);

  char *scratch = NULL;
  COVEY_TRY(covey_allocate_scratch(
      context, COVEY_MAX_PARTS_BYTES + turns_bytes + (size_t)segments * preparation->layout.bytes,
      stream, &scratch));
  preparation->parts = scratch;
  preparation->turns = (uint32_t *)(scratch + COVEY_MAX_PARTS_BYTES);
  preparation->segments = (char *)preparation->turns + turns_bytes;
  return covey_release_scratch(context, scratch, stream,
                               launch_all(context, preparation, segments, stream));
}

covey_status covey_cuda_gemm_table(covey_context *base, const covey_gemm_call *call,
                                   const void *count, covey_index_type count_type,
                                   covey_stream stream) {
  const covey_cuda_context *context = (covey_cuda_context *)base;
  if (call->count == 0 && !count) return COVEY_OK;
  covey_preparation preparation = {.call = *call,
                                   .count = count,
                                   .count_type = count_type,
                                   .survey = {.gpu = context->gpu,
                                              .dtype = call->dtypes.in,
                                              .forced = covey_shape_named(call->kernel),
                                              .allow_tf32 = call->allow_tf32,
                                              .is_table = true},
                                   .error_flag = (uint64_t *)base->error_flag};
  memcpy(preparation.blank_map, context->blank_map, sizeof preparation.blank_map);
  covey_scope scope;
  COVEY_TRY(covey_enter_relaxed(context, &scope));
  return covey_leave(&scope, run(context, &preparation, stream));
}
