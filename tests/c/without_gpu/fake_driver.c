/* The fake driver's devices, contexts and kernels. */
#include <stdio.h>
#include <string.h>

#include "cuda/kernels.h"
#include "schedule/attention_backward.h"
#include "schedule/attention_choice.h"
#include "schedule/layer.h"
#include "schedule/ragged.h"
#include "schedule/resident.h"
#include "support/check.h"
#include "support/rng.h"
#include "without_gpu/fake_calls.h"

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
    CHECK_THAT(!known->wide || fake.capability == 90, "%s has no code for this GPU", name);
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

/* The rules are those of cuda.h, for the maps in use: 16-bit and swizzled. */
CUresult fake_cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank,
                                     void *data, const cuuint64_t *extents,
                                     const cuuint64_t *pitches, const cuuint32_t *box,
                                     const cuuint32_t *steps, CUtensorMapInterleave interleave,
                                     CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion,
                                     CUtensorMapFloatOOBfill fill) {
  MAY_FAIL();
  fake_require_context();
  (void)promotion;
  if (rank < 2 || rank > 5 || interleave != CU_TENSOR_MAP_INTERLEAVE_NONE ||
      (swizzle != CU_TENSOR_MAP_SWIZZLE_128B && swizzle != CU_TENSOR_MAP_SWIZZLE_64B) ||
      type != CU_TENSOR_MAP_DATA_TYPE_UINT16)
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
  CHECK(pitches[0] >= 2 * extents[0]);
  CHECK(2 * box[0] % 16 == 0 && 2 * box[0] <= (swizzle == CU_TENSOR_MAP_SWIZZLE_64B ? 64 : 128));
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
#define KIND(family, element, kind) #kind,
#define IMAGE(family, element, dtype) {#family, #element, dtype},

typedef struct image {
  const char *family, *element;
  covey_dtype dtype;
} image;

static const int bytes_of_kind[COVEY_KIND_COUNT] = {
    COVEY_SMALL_TABLE,      COVEY_MEDIUM_TABLE,          COVEY_LARGE_TABLE,
    sizeof(covey_resident), sizeof(covey_ragged_launch), COVEY_LARGE_TABLE,
    sizeof(covey_resident), sizeof(covey_ragged_launch)};

static void add_products(const image *from) {
  static const char *const kinds[] = {COVEY_PRODUCT_KINDS(KIND, , )};
  bool wide = strcmp(from->family, "wide") == 0;
  for (int kind = 0; kind < COUNT_OF(kinds); kind++) {
    fake_kernel *kernel = &fake.kernels[fake.kernel_count++];
    *kernel = (fake_kernel){.dtype = from->dtype,
                            .parameter_bytes = bytes_of_kind[kind],
                            .threads = wide ? COVEY_WIDE_THREADS : COVEY_GENERAL_THREADS,
                            .wide = wide,
                            .is_long = strstr(kinds[kind], "LONG") != NULL,
                            .resident = strstr(kinds[kind], "RESIDENT") != NULL,
                            .ragged = strstr(kinds[kind], "RAGGED") != NULL};
    snprintf(kernel->name, sizeof kernel->name, "covey_%s_%s_%s", from->family, from->element,
             kinds[kind]);
  }
}

static fake_kernel *add_attention(const image *from, covey_attention_pass pass,
                                  covey_attention_kernel which, const char *variant) {
  fake_kernel *kernel = &fake.kernels[fake.kernel_count++];
  *kernel = (fake_kernel){.dtype = from->dtype,
                          .parameter_bytes = COVEY_MEDIUM_TABLE,
                          .threads = covey_is_helper(pass)
                                         ? COVEY_HELPER_THREADS
                                         : covey_attention_shape_of(pass, which).threads,
                          .wide = which != COVEY_GENERAL_ATTENTION,
                          .attention = true,
                          .backward = pass != COVEY_FORWARD};
  snprintf(kernel->name, sizeof kernel->name, "covey_attention_%s_%s_%s",
           covey_attention_name(which), from->element, variant);
  return kernel;
}

#define HOPPER_BACKWARD(element, dim, pass)                                                        \
  add_attention(from, COVEY_##pass, COVEY_HOPPER_##dim, #pass);

static void add_attentions(const image *from) {
  if (strcmp(from->family, "backward_hopper") == 0) {
    COVEY_HOPPER_BACKWARDS(HOPPER_BACKWARD, )
    return;
  }
  if (strcmp(from->family, "backward_general") == 0) {
    add_attention(from, COVEY_DELTAS, COVEY_GENERAL_ATTENTION, "DELTAS");
    add_attention(from, COVEY_KEY_GRADIENTS, COVEY_GENERAL_ATTENTION, "GRADIENTS");
    add_attention(from, COVEY_ROUNDING, COVEY_GENERAL_ATTENTION, "ROUNDING");
    return;
  }
  bool on_hopper = strcmp(from->family, "attention_hopper") == 0;
  for (covey_attention_kernel which = 0; which < COVEY_ATTENTION_KERNEL_COUNT; which++) {
    if (on_hopper == (which == COVEY_GENERAL_ATTENTION)) continue;
    add_attention(from, COVEY_FORWARD, which, "SMALL")->parameter_bytes =
        COVEY_SMALL_ATTENTION_TABLE;
    add_attention(from, COVEY_FORWARD, which, "LARGE")->parameter_bytes = COVEY_LARGE_TABLE;
  }
}

static fake_kernel *add_layer_kernel(covey_dtype dtype, int parameter_bytes, int threads) {
  fake_kernel *kernel = &fake.kernels[fake.kernel_count++];
  *kernel = (fake_kernel){
      .dtype = dtype, .parameter_bytes = parameter_bytes, .threads = threads, .layer = true};
  return kernel;
}

static void add_step(const image *from, const char *kind, int parameter_bytes) {
  fake_kernel *kernel = add_layer_kernel(from->dtype, parameter_bytes, COVEY_STEP_THREADS);
  snprintf(kernel->name, sizeof kernel->name, "covey_layer_%s_%s", from->element, kind);
}

#define STEP(launch, kind, function) add_step(from, #kind, sizeof(launch));

static void add_layer_kernels(const image *from) {
  if (strcmp(from->family, "layer") == 0) {
    COVEY_STEP_KERNELS(STEP, covey_step_launch)
    COVEY_FEW_KERNELS(STEP, covey_few_launch)
    return;
  }
  fake_kernel *kernel =
      add_layer_kernel(from->dtype, sizeof(covey_gated_launch), COVEY_WIDE_THREADS);
  kernel->wide = true;
  snprintf(kernel->name, sizeof kernel->name, "covey_gated_wide_%s", from->element);
}

#define ADDER(family, element, kind) add_adder(COVEY_KIND_##kind, #kind);

static void add_adder(covey_table_kind kind, const char *name) {
  fake_kernel *kernel = &fake.kernels[fake.kernel_count++];
  *kernel = (fake_kernel){.parameter_bytes = bytes_of_kind[kind],
                          .threads = COVEY_ADD_THREADS,
                          .resident = kind == COVEY_KIND_RESIDENT,
                          .ragged = kind == COVEY_KIND_RAGGED,
                          .adds_parts = true};
  snprintf(kernel->name, sizeof kernel->name, "covey_add_parts_%s", name);
}

#define TINY_BATCH(element, its_dtype)                                                             \
  fake.kernels[fake.kernel_count++] =                                                              \
      (fake_kernel){"covey_tiny_batch_" #element, its_dtype, sizeof(covey_ragged_launch),          \
                    COVEY_TINY_BATCH_THREADS, .ragged = true};

void fake_reset(int capability, int multiprocessors) {
  static const image products[] = {COVEY_PRODUCT_IMAGES(IMAGE)};
  static const image attentions[] = {COVEY_ATTENTION_IMAGES(IMAGE)};
  static const image layers[] = {COVEY_LAYER_IMAGES(IMAGE)};
  fake_free_all();
  fake = (fake_state){.table = {COVEY_DRIVER_FUNCTIONS(FAKE_FUNCTION)},
                      .version = CUDA_VERSION,
                      .capability = capability,
                      .multiprocessors = multiprocessors,
                      .failure = CUDA_ERROR_UNKNOWN,
                      .kernel_count = 1,
                      .kernels = {{"covey_prepare", .parameter_bytes = sizeof(covey_preparation),
                                   .threads = COVEY_SEGMENT}}};
  for (int64_t i = 0; i < COUNT_OF(products); i++) add_products(&products[i]);
  for (int64_t i = 0; i < COUNT_OF(attentions); i++) add_attentions(&attentions[i]);
  for (int64_t i = 0; i < COUNT_OF(layers); i++) add_layer_kernels(&layers[i]);
  COVEY_TABLE_KINDS(ADDER, , )
  COVEY_ELEMENTS(TINY_BATCH)
  fake.kernels[fake.kernel_count++] =
      (fake_kernel){"covey_index_groups", .parameter_bytes = sizeof(covey_ragged_launch),
                    .threads = COVEY_INDEX_THREADS, .ragged = true, .indexes_groups = true};
  fake_kernel *sort =
      add_layer_kernel(COVEY_DTYPE_DEFAULT, sizeof(covey_sort_launch), COVEY_SORT_THREADS);
  snprintf(sort->name, sizeof sort->name, "covey_sort_choices");
}
