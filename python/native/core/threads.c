#include "native/core/threads.h"

#include <Python.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdbool.h>

/* From torch's stable C shim. Set once, under the GIL, before any context can call them. */
static int32_t (*get_num_threads)(uint32_t *count);
static int32_t (*parallel_for)(int64_t begin, int64_t end, int64_t grain,
                               void (*function)(int64_t begin, int64_t end, void *user),
                               void *user);

static unsigned fork_depth;

static void note_fork(void) { ++fork_depth; }

/* From the import on, as the library does. */
__attribute__((constructor)) static void watch_forks(void) {
  pthread_atfork(NULL, NULL, note_fork);
}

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

static int32_t count(void *user) {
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

static void run(void *user, int32_t workers, void (*work)(void *job, int32_t worker), void *job) {
  (void)user;
  lent_job lent = {work, job};
  parallel_for(0, workers, 1, run_workers, &lent); /* It fails only if a worker throws. */
}

covey_threads threads_to_lend(void) {
  return has_torch_threads() ? (covey_threads){count, run, NULL} : (covey_threads){0};
}

int64_t threads_limit(void) { return fork_depth > 0 && has_torch_threads() ? count(NULL) : 0; }

unsigned threads_fork_depth(void) { return fork_depth; }
