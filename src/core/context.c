#include <inttypes.h>
#include <pthread.h>

#include "core/backend.h"
#include "core/dtype.h"
#include "core/error.h"
#include "core/options.h"

enum { FIRST_CONTEXT_OPTIONS_SIZE = 72 };

static unsigned fork_depth;

static void count_fork(void) { ++fork_depth; }

__attribute__((constructor)) static void watch_forks(void) {
  pthread_atfork(NULL, NULL, count_fork);
}

unsigned covey_fork_depth(void) { return fork_depth; }

static covey_status open_device(const covey_context_options *where, covey_context **context) {
  if (where->device < 0) {
    return COVEY_FAIL(COVEY_INVALID_ARGUMENT, "options.device is negative: %d", where->device);
  }
  if (where->backend == COVEY_BACKEND_CUDA) return covey_cuda_open(where->device, context);
  if (where->backend != COVEY_BACKEND_CPU) {
    return COVEY_FAIL(COVEY_INVALID_ARGUMENT, "options.backend is %d, which is no covey_backend",
                      (int)where->backend);
  }
  if (where->device != 0) {
    return COVEY_FAIL(COVEY_INVALID_ARGUMENT,
                      "options.device is %d but options.backend is the CPU; "
                      "for a GPU set it to COVEY_BACKEND_CUDA",
                      where->device);
  }
  return covey_cpu_open(where, context);
}

covey_status covey_context_create(const covey_context_options *options, covey_context **context) {
  if (!context) return COVEY_FAIL(COVEY_INVALID_ARGUMENT, "context is null");
  *context = NULL;
  covey_context_options where = {0};
  if (options) {
    COVEY_TRY(covey_read_sized(options, &where, sizeof where, FIRST_CONTEXT_OPTIONS_SIZE, "options",
                               "covey_context_options"));
  }
  if (!where.allocator.allocate != !where.allocator.release) {
    return COVEY_FAIL(COVEY_INVALID_ARGUMENT, "options.allocator needs both allocate and release");
  }
  if (!where.threads.count != !where.threads.run) {
    return COVEY_FAIL(COVEY_INVALID_ARGUMENT, "options.threads needs both count and run");
  }
  if (where.max_threads < 0) {
    return COVEY_FAIL(COVEY_INVALID_ARGUMENT, "options.max_threads is negative: %" PRId64,
                      where.max_threads);
  }
  COVEY_TRY(open_device(&where, context));
  (*context)->allocator = where.allocator;
  return COVEY_OK;
}

void covey_context_destroy(covey_context *context) {
  if (context && atomic_fetch_sub(&context->references, 1) == 1) context->backend->destroy(context);
}

const char *covey_context_description(const covey_context *context) {
  return context ? context->description : "";
}

const char *covey_kernel_name(const covey_context *context, covey_dtype dtype, int32_t index) {
  if (!context || !covey_dtype_is_known(dtype) || index < 0) return NULL;
  return context->backend->kernel_name(context, dtype, index);
}

const char *covey_attention_kernel_name(const covey_context *context, covey_dtype dtype,
                                        int32_t index) {
  if (!context || !covey_dtype_is_known(dtype) || index < 0) return NULL;
  return context->backend->attention_kernel_name(context, dtype, index);
}
