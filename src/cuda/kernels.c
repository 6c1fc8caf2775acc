#include "cuda/kernels.h"

#include <pthread.h>
#include <stdio.h>

#include "base/error.h"
#include "schedule/attention_choice.h"
#include "schedule/resident.h"

/* The build embeds one fatbin for each kernel file. */
#define DECLARE_FATBIN(family, element, dtype)                                                     \
  extern const unsigned char covey_fatbin_##family##_##element[];
COVEY_IMAGES(DECLARE_FATBIN)
#define DECLARE_SHARED_FATBIN(name) extern const unsigned char covey_fatbin_##name[];
COVEY_SHARED_IMAGES(DECLARE_SHARED_FATBIN)

typedef enum kernel_family {
  FAMILY_prepare,
  FAMILY_wide,
  FAMILY_general,
  FAMILY_attention_hopper,
  FAMILY_attention_general,
  FAMILY_backward_hopper,
  FAMILY_backward_general,
  FAMILY_sort,
  FAMILY_add_parts,
  FAMILY_index_groups,
  FAMILY_tiny_batch,
  FAMILY_gated_wide,
  FAMILY_layer
} kernel_family;

#define IMAGE(family, element, dtype) {covey_fatbin_##family##_##element, FAMILY_##family, dtype},
#define SHARED_IMAGE(name) {covey_fatbin_##name, FAMILY_##name, COVEY_DTYPE_DEFAULT},
static const struct {
  const void *fatbin;
  kernel_family family;
  covey_dtype dtype;
} images[] = {COVEY_SHARED_IMAGES(SHARED_IMAGE) COVEY_IMAGES(IMAGE)};

enum { IMAGES = sizeof images / sizeof *images, LONGEST_NAME = 64 };
static_assert((int)IMAGES <= COVEY_MOST_LIBRARIES, "the driver table keeps each image's library");

static covey_status load_library(covey_driver *driver, int image, CUlibrary *library) {
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  const void *fatbin = images[image].fatbin;
  (void)pthread_mutex_lock(&lock);
  covey_status status = COVEY_OK;
  *library = driver->libraries[image];
  if (!*library) {
    status = COVEY_CU(driver, cuLibraryLoadData, library, fatbin, NULL, NULL, 0, NULL, NULL, 0);
    if (status == COVEY_OK) driver->libraries[image] = *library;
  }
  (void)pthread_mutex_unlock(&lock);
  return status;
}

static covey_status load_kernel(covey_driver *driver, int image, const char *name, unsigned threads,
                                unsigned shared_bytes, covey_kernel *kernel) {
  CUlibrary library = NULL;
  CUkernel found = NULL;
  CUfunction function = NULL;
  int source_architecture = 0;
  COVEY_TRY(load_library(driver, image, &library));
  COVEY_TRY(COVEY_CU(driver, cuLibraryGetKernel, &found, library, name));
  COVEY_TRY(COVEY_CU(driver, cuKernelGetFunction, &function, found));
  COVEY_TRY(COVEY_CU(driver, cuFuncSetAttribute, function,
                     CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, (int)shared_bytes));
  COVEY_TRY(COVEY_CU(driver, cuFuncGetAttribute, &source_architecture,
                     CU_FUNC_ATTRIBUTE_PTX_VERSION, function));
  *kernel = (covey_kernel){function, threads, shared_bytes, source_architecture == 90};
  return COVEY_OK;
}

#define KIND_NAME(family, element, kind) #kind,
static const char *const table_kinds[] = {COVEY_PRODUCT_KINDS(KIND_NAME, , )};

static covey_status load_adders(covey_driver *driver, int image, covey_kernels *kernels) {
  for (int kind = 0; kind <= COVEY_KIND_RAGGED; ++kind) {
    char name[LONGEST_NAME];
    (void)snprintf(name, sizeof name, "covey_add_parts_%s", table_kinds[kind]);
    COVEY_TRY(load_kernel(driver, image, name, COVEY_ADD_THREADS, 0, &kernels->add_parts[kind]));
  }
  return COVEY_OK;
}

#define LOAD_TINY_BATCH(element, dtype)                                                            \
  COVEY_TRY(load_kernel(driver, image, "covey_tiny_batch_" #element, COVEY_TINY_BATCH_THREADS, 0,  \
                        &kernels->tiny_batch[dtype]));

static covey_status load_tiny_batches(covey_driver *driver, int image, covey_kernels *kernels) {
  COVEY_ELEMENTS(LOAD_TINY_BATCH)
  return COVEY_OK;
}

static covey_status load_products(covey_driver *driver, int image, bool wide,
                                  covey_kernels *kernels) {
  const covey_dtype dtype = images[image].dtype;
  for (int kind = 0; kind < COVEY_KIND_COUNT; ++kind) {
    char name[LONGEST_NAME];
    (void)snprintf(name, sizeof name, "covey_%s_%s_%s", wide ? "wide" : "general",
                   covey_dtype_name(dtype), table_kinds[kind]);
    COVEY_TRY(load_kernel(driver, image, name, wide ? COVEY_WIDE_THREADS : COVEY_GENERAL_THREADS,
                          wide ? COVEY_WIDE_SHARED_BYTES : COVEY_GENERAL_SHARED_BYTES,
                          &kernels->products[wide][dtype][kind]));
  }
  return COVEY_OK;
}

/* `variant` is the last word of its name. */
static covey_status load_attention(covey_driver *driver, int image, covey_attention_pass pass,
                                   covey_attention_kernel kernel, const char *variant, bool large,
                                   covey_kernels *kernels) {
  const covey_dtype dtype = images[image].dtype;
  covey_attention_shape shape = covey_attention_shape_of(pass, kernel);
  if (covey_is_helper(pass)) shape = (covey_attention_shape){.threads = COVEY_HELPER_THREADS};
  char name[LONGEST_NAME];
  (void)snprintf(name, sizeof name, "covey_attention_%s_%s_%s", covey_attention_name(kernel),
                 covey_dtype_name(dtype), variant);
  return load_kernel(driver, image, name, (unsigned)shape.threads, (unsigned)shape.shared_bytes,
                     &kernels->attention[pass][kernel][dtype][large]);
}

static covey_status load_forward(covey_driver *driver, int image, covey_attention_kernel first,
                                 covey_attention_kernel last, covey_kernels *kernels) {
  for (covey_attention_kernel kernel = first; kernel <= last; ++kernel) {
    COVEY_TRY(load_attention(driver, image, COVEY_FORWARD, kernel, "SMALL", false, kernels));
    COVEY_TRY(load_attention(driver, image, COVEY_FORWARD, kernel, "LARGE", true, kernels));
  }
  return COVEY_OK;
}

static covey_status load_hopper_backward(covey_driver *driver, int image, covey_kernels *kernels) {
#define LOAD(element, dim, pass)                                                                   \
  COVEY_TRY(load_attention(driver, image, COVEY_##pass, COVEY_HOPPER_##dim, #pass, false, kernels));
  COVEY_HOPPER_BACKWARDS(LOAD, )
#undef LOAD
  return COVEY_OK;
}

static covey_status load_general_backward(covey_driver *driver, int image, covey_kernels *kernels) {
  static const char *const variants[COVEY_PASS_COUNT] = {[COVEY_DELTAS] = "DELTAS",
                                                         [COVEY_KEY_GRADIENTS] = "GRADIENTS",
                                                         [COVEY_QUERY_GRADIENT] = "GRADIENTS",
                                                         [COVEY_ROUNDING] = "ROUNDING"};
  for (covey_attention_pass pass = 0; pass < COVEY_PASS_COUNT; ++pass) {
    if (variants[pass] && (pass != COVEY_ROUNDING || covey_dtype_size(images[image].dtype) == 2))
      COVEY_TRY(load_attention(driver, image, pass, COVEY_GENERAL_ATTENTION, variants[pass], false,
                               kernels));
  }
  return COVEY_OK;
}

static covey_status load_gated(covey_driver *driver, int image, covey_kernels *kernels) {
  char name[LONGEST_NAME];
  (void)snprintf(name, sizeof name, "covey_gated_wide_%s", covey_dtype_name(images[image].dtype));
  return load_kernel(driver, image, name, COVEY_WIDE_THREADS, COVEY_WIDE_SHARED_BYTES,
                     &kernels->gated[images[image].dtype]);
}

#define LAYER_KIND_NAME(element, kind, function) [COVEY_##kind] = #kind,

static covey_status load_layer(covey_driver *driver, int image, covey_kernels *kernels) {
  static const char *const kinds[] = {COVEY_STEP_KERNELS(LAYER_KIND_NAME, )
                                          COVEY_FEW_KERNELS(LAYER_KIND_NAME, )};
  const covey_dtype dtype = images[image].dtype;
  for (int kind = 0; kind < COVEY_LAYER_KERNELS; ++kind) {
    char name[LONGEST_NAME];
    (void)snprintf(name, sizeof name, "covey_layer_%s_%s", covey_dtype_name(dtype), kinds[kind]);
    COVEY_TRY(
        load_kernel(driver, image, name, COVEY_STEP_THREADS, 0, &kernels->layer[dtype][kind]));
  }
  return COVEY_OK;
}

static covey_status load_image(covey_driver *driver, int image, covey_kernels *kernels) {
  const bool on_hopper = kernels->has_hoppers;
  switch (images[image].family) {
  case FAMILY_prepare:
    return load_kernel(driver, image, "covey_prepare", COVEY_SEGMENT, COVEY_PREPARE_SHARED_BYTES,
                       &kernels->prepare);
  case FAMILY_wide: return on_hopper ? load_products(driver, image, true, kernels) : COVEY_OK;
  case FAMILY_general: return load_products(driver, image, false, kernels);
  case FAMILY_attention_hopper:
    return on_hopper ? load_forward(driver, image, COVEY_HOPPER_256, COVEY_HOPPER_64, kernels)
                     : COVEY_OK;
  case FAMILY_attention_general:
    return load_forward(driver, image, COVEY_GENERAL_ATTENTION, COVEY_GENERAL_ATTENTION, kernels);
  case FAMILY_backward_hopper:
    return on_hopper ? load_hopper_backward(driver, image, kernels) : COVEY_OK;
  case FAMILY_sort:
    return load_kernel(driver, image, "covey_sort_choices", COVEY_SORT_THREADS, 0, &kernels->sort);
  case FAMILY_add_parts: return load_adders(driver, image, kernels);
  case FAMILY_tiny_batch: return load_tiny_batches(driver, image, kernels);
  case FAMILY_index_groups:
    return load_kernel(driver, image, "covey_index_groups", COVEY_INDEX_THREADS, 0,
                       &kernels->index_groups);
  case FAMILY_gated_wide: return on_hopper ? load_gated(driver, image, kernels) : COVEY_OK;
  case FAMILY_layer: return load_layer(driver, image, kernels);
  default: return load_general_backward(driver, image, kernels);
  }
}

covey_status covey_load_kernels(covey_driver *driver, bool only_general, covey_kernels *kernels) {
  /* The code that the driver picks for the first image decides, not the GPU. */
  COVEY_TRY(load_image(driver, 0, kernels));
  kernels->has_hoppers = kernels->prepare.starts_early && !only_general;
  for (int image = 1; image < IMAGES; ++image) COVEY_TRY(load_image(driver, image, kernels));
  return COVEY_OK;
}

covey_status covey_launch_clusters(const covey_driver *driver, const covey_kernel *kernel,
                                   uint32_t blocks, uint32_t cluster_blocks, void *parameter,
                                   CUstream stream) {
  /* Only Hopper's code has clusters, and it always starts early. */
  CUlaunchAttribute attributes[] = {
      {.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
       .value.programmaticStreamSerializationAllowed = 1},
      {.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, .value.clusterDim = {cluster_blocks, 1, 1}}};
  const CUlaunchConfig config = {.gridDimX = blocks,
                                 .gridDimY = 1,
                                 .gridDimZ = 1,
                                 .blockDimX = kernel->threads,
                                 .blockDimY = 1,
                                 .blockDimZ = 1,
                                 .sharedMemBytes = kernel->shared_bytes,
                                 .hStream = stream,
                                 .attrs = attributes,
                                 .numAttrs = kernel->starts_early + (cluster_blocks > 1U)};
  return COVEY_CU(driver, cuLaunchKernelEx, &config, kernel->function, &parameter, NULL);
}
