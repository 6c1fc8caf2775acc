#include "native/core/contexts.h"

#include <pthread.h>
#include <string.h>

#include "native/core/scratch.h"
#include "native/core/threads.h"
#include "native/core/torch_public.h"

enum { MAX_GPUS = 128 }; /* torch numbers devices with a signed byte. */

/* A context's threads are fixed, so the CPU has one for each choice of them that the process has
 * needed. None is destroyed: a call that has released the GIL may be using it. */
typedef struct cpu_context {
  covey_context *context;
  bool has_lent_threads;
  int64_t max_threads;
  struct cpu_context *older;
} cpu_context;

/* Guarded by the GIL. */
static covey_context *gpu_contexts[MAX_GPUS];
static cpu_context *cpu_contexts;

/* A forked child then asks for new ones, and hears why it cannot have them. */
static void forget_gpus(void) { memset((void *)gpu_contexts, 0, sizeof gpu_contexts); }

__attribute__((constructor)) static void watch_forks(void) {
  pthread_atfork(NULL, NULL, forget_gpus);
}

static covey_context *context_for_cpu(void) {
  const covey_context_options options = {.size = sizeof options,
                                         .backend = COVEY_BACKEND_CPU,
                                         .threads = threads_to_lend(),
                                         .max_threads = threads_limit()};
  const bool lends = options.threads.run != NULL;
  for (const cpu_context *known = cpu_contexts; known; known = known->older)
    if (known->has_lent_threads == lends && known->max_threads == options.max_threads)
      return known->context;

  cpu_context *made = PyMem_Malloc(sizeof *made);
  if (!made) {
    PyErr_NoMemory();
    return NULL;
  }
  *made = (cpu_context){NULL, lends, options.max_threads, cpu_contexts};
  if (!check_status(covey_context_create(&options, &made->context))) {
    PyMem_Free(made);
    return NULL;
  }
  cpu_contexts = made;
  return made->context;
}

static covey_context *create_for_gpu(int gpu) {
  const covey_context_options options = {.size = sizeof options,
                                         .backend = COVEY_BACKEND_CUDA,
                                         .device = gpu,
                                         .allocator = scratch_allocator(gpu)};
  covey_context **context = &gpu_contexts[gpu];
  covey_status status = covey_context_create(&options, context);
  /* Loading the kernels takes memory, all of which torch's cache may hold. */
  if ((status == COVEY_OUT_OF_MEMORY || status == COVEY_DRIVER_ERROR) && torch_is_imported()) {
    if (!torch_load() || !torch_empty_cache()) return NULL;
    status = *context ? COVEY_OK : covey_context_create(&options, context);
  }
  return check_status(status) ? *context : NULL;
}

covey_context *context_for(int gpu) {
  if (gpu == -1) return context_for_cpu();
  if (gpu < 0 || gpu >= MAX_GPUS) {
    PyErr_Format(PyExc_ValueError, "GPU %d is outside 0 to %d", gpu, MAX_GPUS - 1);
    return NULL;
  }
  return gpu_contexts[gpu] ? gpu_contexts[gpu] : create_for_gpu(gpu);
}

bool contexts_check_errors(void) {
  for (const cpu_context *known = cpu_contexts; known; known = known->older)
    if (!check_status(covey_check_errors(known->context, NULL))) return false;
  for (int gpu = 0; gpu < MAX_GPUS; gpu++) {
    covey_context *context = gpu_contexts[gpu];
    if (!context) continue;
    covey_stream stream = NULL;
    if (!torch_load() || !torch_current_stream(gpu, &stream)) return false;
    PyThreadState *thread = PyEval_SaveThread();
    const covey_status status = covey_check_errors(context, stream);
    PyEval_RestoreThread(thread);
    if (!check_status(status)) return false;
  }
  return true;
}

bool check_status(covey_status status) {
  if (status == COVEY_OK) return true;
  if (PyErr_Occurred()) return false; /* torch's, from the allocator that it lends. */
  PyObject *kind = PyExc_RuntimeError;
  if (status == COVEY_INVALID_ARGUMENT || status == COVEY_UNSUPPORTED) kind = PyExc_ValueError;
  if (status == COVEY_OUT_OF_MEMORY) kind = PyExc_MemoryError;
  PyErr_Format(kind, "%s", covey_last_error());
  return false;
}
