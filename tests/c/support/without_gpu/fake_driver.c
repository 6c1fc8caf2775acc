/* The fake driver's devices, contexts and kernels. */
#include <stdio.h>
#include <string.h>

#include "attention/append.h"
#include "attention/backward_schedule.h"
#include "attention/choose.h"
#include "attention/decode_schedule.h"
#include "attention/repack.h"
#include "cuda/kernels.h"
#include "gemm/preparation.h"
#include "gemm/quantized_schedule.h"
#include "gemm/ragged_schedule.h"
#include "gemm/small_batch.h"
#include "gemm/staged.h"
#include "lora/schedule.h"
#include "moe/schedule.h"
#include "quantize/schedule.h"
#include "support/check.h"
#include "support/rng.h"
#include "support/without_gpu/fake_calls.h"

fake_state fake;

enum { DEFAULT_SHARED_BYTES = 48 * 1024, MOST_PARAMETER_BYTES = 32764, MOST_CLUSTER_BLOCKS = 8 };

bool fake_fails(const char *function) {
  if (++fake.calls != fake.failing_call) return false;
  fake.failed = function + strlen("fake_");
  return true;
}

CUcontext fake_primary_context(int device) {
  static char contexts[FAKE_DEVICE_COUNT];
  return (CUcontext)&contexts[device];
}

static CUcontext current(void) { return fake.depth ? fake.stack[fake.depth - 1] : NULL; }

/* Tests use GPU 0. */
void fake_require_context(void) { CHECK(fake.retains > 0 && current() == fake_primary_context(0)); }

void fake_require_relaxed_mode(void) {
  fake_require_context();
  CHECK(fake.capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED);
}

CUresult fake_cuDriverGetVersion(int *version) {
  MAY_FAIL();
  *version = fake.version;
  return CUDA_SUCCESS;
}

CUresult fake_cuInit(unsigned flags) {
  MAY_FAIL();
  CHECK(flags == 0);
  return CUDA_SUCCESS;
}

CUresult fake_cuGetErrorString(CUresult error, const char **text) {
  CHECK(error == fake.failure);
  *text = "a planned failure";
  return CUDA_SUCCESS;
}

CUresult fake_cuDeviceGetCount(int *count) {
  MAY_FAIL();
  *count = FAKE_DEVICE_COUNT;
  return CUDA_SUCCESS;
}

CUresult fake_cuDeviceGet(CUdevice *device, int ordinal) {
  MAY_FAIL();
  CHECK(ordinal >= 0 && ordinal < FAKE_DEVICE_COUNT);
  *device = ordinal;
  return CUDA_SUCCESS;
}

CUresult fake_cuDeviceGetName(char *name, int room, CUdevice device) {
  MAY_FAIL();
  snprintf(name, (size_t)room, "Fake GPU %d", device);
  return CUDA_SUCCESS;
}

CUresult fake_cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  MAY_FAIL();
  (void)device;
  switch (attribute) {
  case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = fake.capability / 10; break;
  case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = fake.capability % 10; break;
  case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = fake.multiprocessors; break;
  default: give_up("the fake driver lacks device attribute %d", attribute);
  }
  return CUDA_SUCCESS;
}

CUresult fake_cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  MAY_FAIL();
  fake.retains++;
  *context = fake_primary_context(device);
  return CUDA_SUCCESS;
}

/* A call that undoes another takes effect even as it fails, so that balances can be checked. */
CUresult fake_cuDevicePrimaryCtxRelease(CUdevice device) {
  CHECK(device == 0 && fake.retains > 0);
  fake.retains--;
  MAY_FAIL();
  return CUDA_SUCCESS;
}

CUresult fake_cuCtxGetCurrent(CUcontext *context) {
  MAY_FAIL();
  *context = current();
  return CUDA_SUCCESS;
}

CUresult fake_cuCtxGetId(CUcontext context, unsigned long long *id) {
  MAY_FAIL();
  CHECK(context == fake_primary_context(0));
  *id = fake.context_id;
  return CUDA_SUCCESS;
}

CUresult fake_cuCtxPushCurrent(CUcontext context) {
  MAY_FAIL();
  if (fake.depth == FAKE_MOST_CONTEXTS) give_up("contexts are pushed and never popped");
  fake.stack[fake.depth++] = context;
  fake.pushes++;
  return CUDA_SUCCESS;
}

CUresult fake_cuCtxPopCurrent(CUcontext *context) {
  if (fake.depth == 0) give_up("a context is popped that was never pushed");
  *context = fake.stack[--fake.depth];
  MAY_FAIL();
  return CUDA_SUCCESS;
}

CUresult fake_cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
  bool restores = fake.capture_mode != CU_STREAM_CAPTURE_MODE_GLOBAL;
  if (!restores) MAY_FAIL();
  CUstreamCaptureMode previous = fake.capture_mode;
  fake.capture_mode = *mode;
  *mode = previous;
  return CUDA_SUCCESS;
}

CUresult fake_cuLibraryLoadData(CUlibrary *library, const void *code, CUjit_option *options,
                                void **values, unsigned count, CUlibraryOption *library_options,
                                void **library_values, unsigned library_count) {
  MAY_FAIL();
  CHECK((count == 0 || (options && values)) &&
        (library_count == 0 || (library_options && library_values)));
  const uint32_t fatbin_magic = 0xba55ed50;
  CHECK((uintptr_t)code % 8 == 0 && memcmp(code, &fatbin_magic, sizeof fatbin_magic) == 0);
  CHECK(fake.capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED);
  fake.libraries_loaded++;
  *library = (CUlibrary)code;
  return CUDA_SUCCESS;
}

CUresult fake_cuLibraryGetKernel(CUkernel *kernel, CUlibrary library, const char *name) {
  MAY_FAIL();
  CHECK(library != NULL);
  for (fake_kernel *known = fake.kernels; known < fake.kernels + fake.kernel_count; known++) {
    if (strcmp(known->name, name) != 0) continue;
    CHECK_THAT(!known->is_sm90 || fake.capability == 90, "%s has no code for this GPU", name);
    *kernel = (CUkernel)known;
    return CUDA_SUCCESS;
  }
  give_up("there is no kernel %s", name);
}

CUresult fake_cuKernelGetFunction(CUfunction *function, CUkernel kernel) {
  MAY_FAIL();
  fake_require_context();
  *function = (CUfunction)kernel;
  ((fake_kernel *)kernel)->allowed_shared_bytes = DEFAULT_SHARED_BYTES;
  return CUDA_SUCCESS;
}

CUresult fake_cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
  MAY_FAIL();
  CHECK(function && attribute == CU_FUNC_ATTRIBUTE_PTX_VERSION);
  *value = fake.capability == 90 ? 90 : 80; /* Any other GPU runs Ampere's code. */
  return CUDA_SUCCESS;
}

CUresult fake_cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  MAY_FAIL();
  fake_require_context();
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_SUCCESS;
  CHECK(value <= 1024 * (fake.capability == 90 ? 227 : 99)); /* sm_86, sm_89 and sm_120 have 99. */
  ((fake_kernel *)function)->allowed_shared_bytes = value;
  return CUDA_SUCCESS;
}

/* The rules are those of cuda.h, for the maps in use. */
CUresult fake_cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank,
                                     void *data, const cuuint64_t *extents,
                                     const cuuint64_t *pitches, const cuuint32_t *box,
                                     const cuuint32_t *steps, CUtensorMapInterleave interleave,
                                     CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion,
                                     CUtensorMapFloatOOBfill fill) {
  MAY_FAIL();
  fake_require_context();
  (void)promotion;
  const bool is_tf32 = type == CU_TENSOR_MAP_DATA_TYPE_TFLOAT32;
  const cuuint32_t size = is_tf32 ? 4 : type == CU_TENSOR_MAP_DATA_TYPE_UINT8 ? 1 : 2;
  if (rank < 2 || rank > 5 || interleave != CU_TENSOR_MAP_INTERLEAVE_NONE ||
      swizzle == CU_TENSOR_MAP_SWIZZLE_32B || (type > CU_TENSOR_MAP_DATA_TYPE_UINT16 && !is_tf32))
    give_up("the fake driver lacks this kind of tensor map");
  CHECK(fake.capability >= 90 && (uintptr_t)map % 64 == 0);
  CHECK(data && (uintptr_t)data % 16 == 0);
  fake_tensor_map made = {
      .data = data, .rank = rank, .box = {box[0], box[1], rank == 5 ? box[2] : 1}};
  for (cuuint32_t side = 0; side < rank; side++) {
    CHECK(extents[side] > 0 && extents[side] <= UINT64_C(1) << 32);
    CHECK(box[side] > 0 && box[side] <= (side < (rank == 5 ? 4 : 2) ? 256 : 1) && steps[side] == 1);
    made.extents[side] = extents[side];
    if (side == 0) continue;
    CHECK(pitches[side - 1] % 16 == 0 && pitches[side - 1] < UINT64_C(1) << 40);
    made.pitch_bytes[side - 1] = pitches[side - 1];
  }
  CHECK(pitches[0] >= size * extents[0]);
  CHECK(size * box[0] % 16 == 0 &&
        size * box[0] <= (swizzle == CU_TENSOR_MAP_SWIZZLE_64B ? 64 : 128));
  CHECK(fill == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE); /* The other fills with NaN. */
  memset(map, 0, sizeof *map);
  memcpy(map, &made, sizeof made);
  return CUDA_SUCCESS;
}

CUresult fake_cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters,
                               void **extra) {
  CHECK_THAT(!fake.failed, "a launch after %s failed", fake.failed);
  MAY_FAIL();
  fake_require_context();
  fake_kernel *kernel = (fake_kernel *)function;
  if (!kernel) give_up("a kernel is launched that was never loaded");
  CHECK(!extra && kernel->parameter_bytes <= MOST_PARAMETER_BYTES);
  CHECK(config->gridDimX > 0 && config->gridDimX <= INT32_MAX);
  CHECK(config->gridDimY == 1 && config->gridDimZ == 1);
  CHECK(config->blockDimX * config->blockDimY * config->blockDimZ == (unsigned)kernel->threads);
  CHECK(config->sharedMemBytes <= (unsigned)kernel->allowed_shared_bytes);

  bool dependent = false;
  uint32_t cluster = 1;
  for (const CUlaunchAttribute *a = config->attrs; a < config->attrs + config->numAttrs; a++) {
    if (a->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
      dependent = a->value.programmaticStreamSerializationAllowed;
    if (a->id != CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) continue;
    cluster = a->value.clusterDim.x;
    CHECK(fake.capability == 90 && a->value.clusterDim.y == 1 && a->value.clusterDim.z == 1);
    CHECK(cluster > 0 && cluster <= MOST_CLUSTER_BLOCKS && config->gridDimX % cluster == 0);
  }
  /* Code that never waits for the previous kernel must not be started before that one ends. */
  CHECK(dependent == (fake.capability == 90));
  kernel->launches++;
  fake.launches++;
  fake_queue_launch(
      (fake_launch){kernel, config->gridDimX, config->hStream, false, parameters[0], cluster});
  return CUDA_SUCCESS;
}

#define FAKE_FUNCTION(name) .name = fake_##name,

typedef struct row {
  const char *family, *variant;
  int threads, parameter_bytes;
} row;

static void name_tile(fake_kernel *kernel, const char *family) {
  snprintf(kernel->tile, sizeof kernel->tile, "%s", family);
  char *suffix = strstr(kernel->tile, "_extras");
  if (suffix) *suffix = '\0';
  kernel->is_bare = kernel->is_sm90 && !suffix && !strstr(family, "_mod");
}

static void add_kernels(const char *image, bool is_sm90, covey_dtype dtype, const row *rows) {
  for (; rows->family; rows++) {
    if (fake.kernel_count + 1 == FAKE_MOST_KERNELS) give_up("the fake driver has too many kernels");
    fake_kernel *kernel = &fake.kernels[fake.kernel_count++];
    const bool is_attention = strstr(image, "attention_") == image;
    const bool is_staged = strstr(image, "gemm_staged") == image;
    const bool summarises = strcmp(rows->variant, "SUMMARY") == 0; /* For either pass. */
    *kernel = (fake_kernel){
        .variant = rows->variant,
        .dtype = dtype,
        .parameter_bytes = rows->parameter_bytes,
        .threads = rows->threads,
        .is_sm90 = is_sm90,
        .family = is_staged ? COVEY_FAMILY_STAGED
                  : is_sm90 ? COVEY_FAMILY_SM90
                            : COVEY_FAMILY_GENERIC,
        .is_long = strstr(rows->variant, "LONG") || is_staged || strstr(image, "tf32"),
        .resident = strstr(rows->variant, "RESIDENT") != NULL,
        .ragged = strstr(rows->variant, "RAGGED") || strstr(image, "index"),
        .attention = is_attention,
        .backward = is_attention && !summarises && rows->parameter_bytes == COVEY_MEDIUM_TABLE,
        .summarises = summarises,
        .decodes = strcmp(image, "attention_decode") == 0,
        .merges = strcmp(image, "attention_decode_merge") == 0,
        .repacks = strcmp(image, "repack") == 0,
        .moe = strstr(image, "moe_") == image,
        .adds_parts = strstr(image, "split_k_reduce") != NULL,
        .indexes_groups = strstr(image, "index") != NULL};
    if (is_attention) name_tile(kernel, rows->family + strlen("attention_"));
    const bool is_typed = dtype != COVEY_DTYPE_DEFAULT;
    snprintf(kernel->name, sizeof kernel->name, "covey_%s_%s%s%s", rows->family,
             is_typed ? covey_dtype_name(dtype) : "", is_typed ? "_" : "", rows->variant);
  }
}

#define ROW(family, variant, threads, shared, bytes, ...) {#family, #variant, threads, bytes},
#define ADD_FATBIN(image, name, dtype)                                                             \
  add_kernels(#image, is_sm90, dtype, (const row[]){COVEY_KERNELS_##image(ROW){.family = NULL}});
#define ADD_IMAGE(image, source, gpus, dtypes, frames)                                             \
  {                                                                                                \
    const bool is_sm90 = strcmp(#gpus, "SM90") == 0;                                               \
    COVEY_IMAGE_DTYPES_##dtypes(ADD_FATBIN, image)                                                 \
  }

void fake_reset(int capability, int multiprocessors) {
  fake_free_all();
  fake = (fake_state){.table = {COVEY_DRIVER_FUNCTIONS(FAKE_FUNCTION)},
                      .version = CUDA_VERSION,
                      .capability = capability,
                      .multiprocessors = multiprocessors,
                      .failure = CUDA_ERROR_UNKNOWN};
  COVEY_IMAGES(ADD_IMAGE)
}
