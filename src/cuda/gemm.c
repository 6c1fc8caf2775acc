#include "cuda/gemm.h"

#include "schedule/schedule.h"

static_assert(sizeof(CUtensorMap) == COVEY_TENSOR_MAP_BYTES, "tables make room for this size");

/* One box shape serves every tile shape and both majors. TMA fills what is out of bounds with
 * zeros, which ends K cleanly in both operands. */
static covey_status encode_map(const covey_driver *driver, covey_operand operand, int64_t side,
                               int64_t k, void *map) {
  const int64_t lines = operand.k_major ? side : k, length = operand.k_major ? k : side;
  const int64_t pitch = lines == 1 ? covey_ceil_div(length, 8) * 8 : operand.pitch;
  const cuuint64_t extents[] = {(cuuint64_t)length, (cuuint64_t)lines};
  const cuuint64_t pitch_bytes[] = {(cuuint64_t)pitch * 2};
  const cuuint32_t box[] = {COVEY_WIDE_BOX, COVEY_WIDE_BOX}, steps[] = {1, 1};
  return COVEY_CU(driver, cuTensorMapEncodeTiled, map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2,
                  (void *)operand.data, extents, pitch_bytes, box, steps,
                  CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                  CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

static covey_status encode_maps(const covey_driver *driver, covey_table *table) {
  const covey_record *record = covey_first_record(table);
  for (uint32_t place = 0; place < table->record_count; ++place) {
    const covey_product p = covey_unpack_record(record);
    char *maps = (char *)table + covey_maps_at(table, record);
    COVEY_TRY(encode_map(driver, p.a, p.m, p.k, maps));
    COVEY_TRY(encode_map(driver, p.b, p.n, p.k, maps + COVEY_TENSOR_MAP_BYTES));
    record = covey_next_record(record);
  }
  return COVEY_OK;
}

static covey_status launch_all(const covey_cuda_context *context, covey_schedule *schedule,
                               CUstream stream) {
  _Alignas(COVEY_TABLE_ALIGNMENT) unsigned char parameters[COVEY_LARGE_TABLE];
  covey_table *table = (covey_table *)parameters;
  while (schedule->packed < schedule->count) {
    const covey_launch launch = covey_pack_launch(schedule, table);
    if (launch.wide) COVEY_TRY(encode_maps(context->driver, table));
    COVEY_TRY(covey_launch_kernel(context->driver, &context->kernels, schedule->call->dtype, launch,
                                  table, stream));
  }
  return COVEY_OK;
}

covey_status covey_cuda_gemm(const covey_cuda_context *context, const covey_gemm_call *call,
                             CUstream stream) {
  covey_schedule schedule;
  COVEY_TRY(covey_schedule_list(&schedule, call, context->gpu));
  const covey_status status = launch_all(context, &schedule, stream);
  covey_schedule_release(&schedule);
  return status;
}

covey_status covey_cuda_explain(const covey_context *context, const covey_gemm_call *call,
                                const char **kernels) {
  covey_schedule schedule;
  COVEY_TRY(covey_schedule_list(&schedule, call, ((const covey_cuda_context *)context)->gpu));
  for (int64_t at = 0; at < schedule.count; ++at) {
    const covey_entry entry = schedule.entries[at];
    kernels[entry.problem - call->problems] = covey_shape_name(entry.shape);
  }
  covey_schedule_release(&schedule);
  return COVEY_OK;
}

const char *covey_cuda_kernel_name(const covey_context *context, covey_dtype dtype, int32_t index) {
  const covey_gpu_facts gpu = ((const covey_cuda_context *)context)->gpu;
  for (covey_shape shape = 0; shape < COVEY_SHAPE_COUNT; ++shape) {
    if (covey_has_shape(gpu, dtype, shape) && index-- == 0) return covey_shape_name(shape);
  }
  return NULL;
}
