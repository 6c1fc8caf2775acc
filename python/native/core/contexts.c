#include "native/core/contexts.h"

#include <dlfcn.h>
#include <pthread.h>
#include <string.h>

#include "native/core/outputs.h"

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
static unsigned fork_depth;

/* A forked child then asks for new GPU contexts, and hears why it cannot have them. */
static void note_fork(void) {
  memset((void *)gpu_contexts, 0, sizeof gpu_contexts);
  ++fork_depth;
}

/* From the import on, as the library does. */
__attribute__((constructor)) static void watch_forks(void) {
  pthread_atfork(NULL, NULL, note_fork);
}

unsigned process_fork_depth(void) { return fork_depth; }

/* ---- torch's threads, which a CPU context borrows -------------------------------------------- */

/* From torch's stable C shim. Set once, under the GIL, before any context can call them. */
static int32_t (*get_num_threads)(uint32_t *count);
static int32_t (*parallel_for)(int64_t begin, int64_t end, int64_t grain,
                               void (*function)(int64_t begin, int64_t end, void *user),
                               void *user);

/* Null until the program has imported torch. The handle stays open, as the pointers stay. */
static void *open_torch(void) {
  PyObject *module = PyDict_GetItemString(PyImport_GetModuleDict(), "torch._C");
  if (!module) return NULL;
  PyObject *name = PyModule_GetFilenameObject(module);
  PyObject *path = name ? PyUnicode_EncodeFSDefault(name) : NULL;
  void *library = path ? dlopen(PyBytes_AsString(path), RTLD_LAZY | RTLD_NOLOAD) : NULL;
  Py_XDECREF(path);
  Py_XDECREF(name);
  PyErr_Clear();
  return library;
}

static bool has_torch_threads(void) {
  static void *library;
  if (!library) {
    library = open_torch();
    if (!library) return false;
    get_num_threads =
        __extension__(__typeof__(get_num_threads)) dlsym(library, "torch_get_num_threads");
    parallel_for = __extension__(__typeof__(parallel_for)) dlsym(library, "torch_parallel_for");
  }
  return get_num_threads && parallel_for;
}

static int32_t count_threads(void *user) {
  (void)user;
  uint32_t threads = 1;
  get_num_threads(&threads);
  return (int32_t)threads;
}

typedef struct lent_job {
  void (*work)(void *job, int32_t worker);
  void *job;
} lent_job;

static void run_workers(int64_t begin, int64_t end, void *user) {
  const lent_job *lent = user;
  for (int64_t worker = begin; worker < end; worker++) lent->work(lent->job, (int32_t)worker);
}

static void run_on_threads(void *user, int32_t workers, void (*work)(void *job, int32_t worker),
                           void *job) {
  (void)user;
  lent_job lent = {work, job};
  parallel_for(0, workers, 1, run_workers, &lent); /* It fails only if a worker throws. */
}

/* All null until the program has imported torch 2.10 or later. */
static covey_threads threads_to_lend(void) {
  return has_torch_threads() ? (covey_threads){count_threads, run_on_threads, NULL}
                             : (covey_threads){0};
}

/* 0, except in a forked child: that gets covey's own threads, and this is torch's count. */
static int64_t threads_limit(void) {
  return fork_depth > 0 && has_torch_threads() ? count_threads(NULL) : 0;
}

/* ---- torch's allocator, which a GPU context borrows ------------------------------------------ */

/* Scratch memory is an ordinary tensor, so it follows torch's stream order, comes from a graph's
 * private pool during a capture, and shows in torch's statistics. */

static PyObject *owners; /* From an address to what keeps it allocated. Guarded by the GIL. */

static void *allocate_with_gil(int gpu, size_t bytes) {
  if (!owners) owners = PyDict_New();
  if (!owners) return NULL;
  covey_gemm_problem row = {.m = 1, .n = (int64_t)((bytes + sizeof(double) - 1) / sizeof(double))};
  PyObject *owner = outputs_create(&row, 1, (output_form){.dtype = COVEY_F64, .gpu = gpu});
  PyObject *address = owner ? PyLong_FromVoidPtr(row.d.data) : NULL;
  const bool kept = address && PyDict_SetItem(owners, address, owner) == 0;
  Py_XDECREF(address);
  Py_XDECREF(owner);
  return kept ? row.d.data : NULL;
}

static void *allocate(void *user, size_t bytes, covey_stream stream) {
  (void)stream;
  const PyGILState_STATE gil = PyGILState_Ensure();
  void *memory = allocate_with_gil((int)(intptr_t)user, bytes);
  PyGILState_Release(gil);
  return memory;
}

static void release(void *user, void *memory, covey_stream stream) {
  (void)user;
  (void)stream;
  const PyGILState_STATE gil = PyGILState_Ensure();
  const saved_error earlier = error_save();
  PyObject *address = PyLong_FromVoidPtr(memory);
  if (address) PyDict_DelItem(owners, address);
  Py_XDECREF(address);
  error_restore(earlier);
  PyGILState_Release(gil);
}

/* It serves calls on torch's current stream, with or without the GIL. When it fails, torch's
 * exception is left set on the calling thread. */
static covey_allocator scratch_allocator(int gpu) {
  return (covey_allocator){allocate, release, (void *)(intptr_t)gpu}; /* NOLINT(*-int-to-ptr) */
}

/* ---- Contexts -------------------------------------------------------------------------------- */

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

void raise_status(covey_status status) {
  if (PyErr_Occurred()) return; /* torch's, from the allocator that it lends. */
  PyObject *kind = PyExc_RuntimeError;
  if (status == COVEY_INVALID_ARGUMENT || status == COVEY_UNSUPPORTED) kind = PyExc_ValueError;
  if (status == COVEY_OUT_OF_MEMORY) kind = PyExc_MemoryError;
  PyErr_Format(kind, "%s", covey_last_error_in(COVEY_LANGUAGE_PYTHON));
}
