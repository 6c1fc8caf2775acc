#include "cuda/context.h"

#include <stdio.h>
#include <stdlib.h>

#include "core/error.h"
#include "cuda/calls.h"
#include "cuda/tensor_map.h"

enum { AMPERE = 80 };

covey_status covey_allocate_scratch(const covey_cuda_context *context, size_t bytes,
                                    CUstream stream, char **scratch) {
  const covey_allocator *lent = &context->base.allocator;
  if (lent->allocate) {
    *scratch = lent->allocate(lent->user, bytes, stream);
    return *scratch ? COVEY_OK
                    : COVEY_FAIL(COVEY_OUT_OF_MEMORY, "the allocator has no %zu bytes of scratch",
                                 bytes);
  }
  CUmemoryPool pool = NULL;
  CUdeviceptr memory = 0;
  COVEY_TRY(covey_pool_scratch(context->pool, context->device, &pool));
  COVEY_TRY(
      COVEY_CU_ALLOCATE(context->driver, cuMemAllocFromPoolAsync, &memory, bytes, pool, stream));
  *scratch = covey_pointer_of(memory);
  return COVEY_OK;
}

covey_status covey_release_scratch(const covey_cuda_context *context, char *scratch,
                                   CUstream stream, covey_status status) {
  const covey_allocator *lent = &context->base.allocator;
  if (lent->release) {
    lent->release(lent->user, scratch, stream);
    return status;
  }
  const CUresult result = context->driver->cuMemFreeAsync((uintptr_t)scratch, stream);
  return covey_first_failure(status, context->driver, "cuMemFreeAsync", result);
}

covey_status covey_cuda_allocate(covey_context *base, size_t bytes, covey_stream stream,
                                 char **scratch) {
  const covey_cuda_context *context = (covey_cuda_context *)base;
  covey_scope scope;
  COVEY_TRY(covey_enter_relaxed(context, &scope));
  const covey_status allocated = covey_allocate_scratch(context, bytes, stream, scratch);
  const covey_status status = covey_leave(&scope, allocated);
  return status && !allocated ? covey_release_scratch(context, *scratch, stream, status) : status;
}

/* Memory goes back even if the driver fails. */
covey_status covey_cuda_release(covey_context *base, char *scratch, covey_stream stream,
                                covey_status status) {
  const covey_cuda_context *context = (covey_cuda_context *)base;
  covey_scope scope;
  const covey_status entered = covey_enter_relaxed(context, &scope);
  status = covey_release_scratch(context, scratch, stream, status ? status : entered);
  return entered ? status : covey_leave(&scope, status);
}

static const char *kernel_name(const covey_context *base, covey_dtype dtype, int32_t index) {
  const covey_gpu_facts gpu = ((const covey_cuda_context *)base)->gpu;
  for (covey_shape shape = 0; shape < COVEY_SHAPE_COUNT; ++shape) {
    if (covey_has_shape(gpu, dtype, shape) && index-- == 0) return covey_shape_name(shape);
  }
  return NULL;
}

static covey_status synchronize(const covey_driver *driver, CUstream stream) {
  CUgraph graph = NULL;
  COVEY_TRY(covey_capturing_graph(driver, stream, &graph));
  if (graph)
    return COVEY_FAIL(
        COVEY_UNSUPPORTED,
        "errors cannot be checked during a graph capture, since that waits for the stream");
  return COVEY_CU(driver, cuStreamSynchronize, stream);
}

static covey_status wait(covey_context *base, covey_stream stream) {
  const covey_cuda_context *context = (covey_cuda_context *)base;
  covey_scope scope;
  COVEY_TRY(covey_enter_relaxed(context, &scope));
  return covey_leave(&scope, synchronize(context->driver, stream));
}

static bool is_inherited(const covey_context *base) {
  return ((const covey_cuda_context *)base)->driver->is_inherited;
}

static void destroy(covey_context *base) { free(base); }

static covey_status find_device(covey_cuda_context *context, int32_t ordinal) {
  const covey_driver *driver = context->driver;
  int count = 0;
  COVEY_TRY(COVEY_CU(driver, cuDeviceGetCount, &count));
  if (ordinal >= count) {
    return COVEY_FAIL(COVEY_NO_DEVICE, "there is no GPU %d: the driver sees %d", ordinal, count);
  }
  return COVEY_CU(driver, cuDeviceGet, &context->device, ordinal);
}

static covey_status describe_device(covey_cuda_context *context) {
  const covey_driver *driver = context->driver;
  char name[128] = "";
  int major = 0, minor = 0;
  COVEY_TRY(COVEY_CU(driver, cuDeviceGetName, name, sizeof name, context->device));
  COVEY_TRY(COVEY_CU(driver, cuDeviceGetAttribute, &major,
                     CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, context->device));
  COVEY_TRY(COVEY_CU(driver, cuDeviceGetAttribute, &minor,
                     CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, context->device));
  COVEY_TRY(COVEY_CU(driver, cuDeviceGetAttribute, &context->gpu.multiprocessors,
                     CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, context->device));
  const int capability = 10 * major + minor;
  if (capability < AMPERE) {
    return COVEY_FAIL(
        COVEY_NO_DEVICE,
        "%s is sm_%d; covey needs Ampere (sm_%d) or newer: choose another GPU, or the CPU", name,
        capability, AMPERE);
  }
  (void)snprintf(context->base.description, sizeof context->base.description,
                 "%s, sm_%d, %d multiprocessors", name, capability, context->gpu.multiprocessors);
  return COVEY_OK;
}

/* It describes a tiny matrix, so that nothing the driver derives from the size is too generous. */
static covey_status make_blank_map(covey_cuda_context *context) {
  CUtensorMap map;
  const covey_map_layout tiny = {.length = 8, .lines = 1, .pitch = 8};
  const char *flag =
      (const char *)context->base.error_flag; /* Any aligned address of the device's. */
  COVEY_TRY(covey_encode_map(context->driver, flag - (uintptr_t)flag % 16, tiny, &map));
  memcpy(context->blank_map, &map, sizeof map);
  return COVEY_OK;
}

static covey_status read_environment(bool *only_generic) {
  const char *wanted = getenv("COVEY_GPU_KERNEL");
  *only_generic = wanted && *wanted;
  if (!*only_generic || strcmp(wanted, "general") == 0) return COVEY_OK;
  return COVEY_FAIL(COVEY_INVALID_ARGUMENT,
                    "COVEY_GPU_KERNEL is \"%.64s\", but it must be \"general\" or empty", wanted);
}

static covey_status equip(covey_cuda_context *context, bool *made_pool) {
  bool only_generic = false;
  COVEY_TRY(read_environment(&only_generic));
  COVEY_TRY(covey_load_kernels(context->driver, only_generic, &context->kernels));
  context->gpu.has_sm90 = context->kernels.has_sm90;
  COVEY_TRY(covey_pool_of(context->driver, context->primary, &context->pool, made_pool));
  COVEY_TRY(covey_pool_take_flag(context->pool, &context->base.error_flag));
  return context->gpu.has_sm90 ? make_blank_map(context) : COVEY_OK;
}

static covey_status set_up(covey_cuda_context *context, int32_t ordinal) {
  COVEY_TRY(covey_start_driver(context->driver));
  COVEY_TRY(find_device(context, ordinal));
  COVEY_TRY(describe_device(context));
  COVEY_TRY(
      COVEY_CU(context->driver, cuDevicePrimaryCtxRetain, &context->primary, context->device));
  covey_scope scope;
  bool made_pool = false;
  covey_status status = covey_enter_relaxed(context, &scope);
  if (status == COVEY_OK) status = covey_leave(&scope, equip(context, &made_pool));
  /* A pool holds on for good: the last release would reset the GPU under queued work and graphs. */
  if (!made_pool) (void)context->driver->cuDevicePrimaryCtxRelease(context->device);
  return status;
}

static const covey_gemm_backend gemm = {.list = covey_cuda_gemm,
                                        .explain = covey_cuda_explain,
                                        .bind = covey_cuda_bind,
                                        .run = covey_cuda_run,
                                        .unbind = covey_cuda_unbind,
                                        .table = covey_cuda_gemm_table,
                                        .ragged = covey_cuda_gemm_ragged,
                                        .explain_ragged = covey_cuda_explain_ragged,
                                        .ragged_scratch = covey_cuda_ragged_scratch};

static const covey_attention_backend attention = {.run = covey_cuda_attention,
                                                  .explain = covey_cuda_explain_attention,
                                                  .append = covey_cuda_append};

static const covey_moe_backend moe = {.route = covey_cuda_route,
                                      .step = covey_cuda_step,
                                      .choose_fusion = covey_cuda_choose_fusion,
                                      .run_fused = covey_cuda_run_fused,
                                      .can_gather = covey_cuda_can_gather,
                                      .run_gathering = covey_cuda_run_gathering};

static const covey_quantize_backend quantize = {.run_pass = covey_cuda_quantize_pass,
                                                .has_tiles = true};

static const covey_backend_functions functions = {.gemm = &gemm,
                                                  .attention = &attention,
                                                  .moe = &moe,
                                                  .lora = &covey_cuda_lora,
                                                  .quantize = &quantize,
                                                  .kernel_name = kernel_name,
                                                  .attention_kernel_name =
                                                      covey_cuda_attention_kernel_name,
                                                  .allocate = covey_cuda_allocate,
                                                  .release = covey_cuda_release,
                                                  .wait = wait,
                                                  .is_inherited = is_inherited,
                                                  .destroy = destroy};

covey_status covey_cuda_context_create(covey_driver *driver, int32_t device,
                                       covey_context **context) {
  covey_cuda_context *created = calloc(1, sizeof *created);
  if (!created) return COVEY_FAIL(COVEY_OUT_OF_MEMORY, "no memory for a context");
  created->base.backend = &functions;
  created->base.references = 1;
  created->driver = driver;
  const covey_status status = set_up(created, device);
  if (status != COVEY_OK) {
    free(created);
    return status;
  }
  *context = &created->base;
  return COVEY_OK;
}

covey_status covey_cuda_open(int32_t device, covey_context **context) {
  covey_driver *driver = NULL;
  COVEY_TRY(covey_system_driver(&driver));
  return covey_cuda_context_create(driver, device, context);
}
