#include "native/gemm/plan.h"

#include "native/core/launch.h"
#include "native/core/threads.h"
#include "native/gemm/binding.h"

typedef struct plan_object {
  PyObject ob_base;
  covey_plan *plan; /* Null if there are no problems. */
  Py_ssize_t count;
  int gpu;
  covey_dtype dtype, out_dtype, bias_dtype;
  binding bound;
  PyObject *out; /* plan.out, which callers may have changed. */
  /* From each handle that a run has used to its torch stream. Null before a first run on a GPU. */
  PyObject *streams;
  /* Held from a rebind to the end of its launch, so that no thread lets go of tensors whose run is
   * not yet queued. */
  PyThread_type_lock lock;
  unsigned long lock_owner;
  unsigned lock_fork_depth; /* Of the process that took the lock last. */
} plan_object;

/* ---- Running --------------------------------------------------------------------------------- */

/* A forked child takes the lock over from its parent's thread. That may have been halfway through a
 * rebind, so the child must rebind too. */
static bool lock(plan_object *self, bool *rebinds) {
  const unsigned long this_thread = PyThread_get_thread_ident();
  const bool is_held = !PyThread_acquire_lock(self->lock, NOWAIT_LOCK);
  if (is_held && self->lock_fork_depth != threads_fork_depth()) {
    *rebinds = true;
  } else if (is_held) {
    if (self->lock_owner == this_thread) {
      PyErr_SetString(PyExc_RuntimeError, "a plan cannot be run from within its own run");
      return false;
    }
    PyThreadState *thread = PyEval_SaveThread();
    PyThread_acquire_lock(self->lock, WAIT_LOCK);
    PyEval_RestoreThread(thread);
  }
  self->lock_owner = this_thread;
  self->lock_fork_depth = threads_fork_depth();
  return true;
}

static void unlock(plan_object *self) {
  self->lock_owner = 0;
  PyThread_release_lock(self->lock);
}

static bool remember_stream(plan_object *self, covey_stream stream) {
  if (self->gpu < 0) return true;
  if (!self->streams) self->streams = PyDict_New();
  PyObject *handle = self->streams ? PyLong_FromVoidPtr(stream) : NULL;
  if (!handle) return false;
  bool ok = PyDict_GetItem(self->streams, handle) != NULL;
  if (!ok) {
    PyObject *object = PyObject_CallFunction(torch.stream_object, "i", self->gpu);
    ok = object && PyDict_SetItem(self->streams, handle, object) == 0;
    Py_XDECREF(object);
  }
  Py_DECREF(handle);
  return ok;
}

/* Keeps plan.out if it still lists the bound outputs, and makes it anew otherwise. */
static bool list_outputs(plan_object *self) {
  PyObject *outputs = self->bound.arguments[VALUE_OUT].value, *listed = self->out;
  bool is_right = listed && PyList_Size(listed) == self->count;
  for (Py_ssize_t i = 0; is_right && i < self->count; i++)
    is_right = PyList_GetItem(listed, i) == PyTuple_GetItem(outputs, i);
  if (is_right) return true;
  PyObject *fresh = PySequence_List(outputs);
  if (!fresh) return false;
  self->out = fresh;
  Py_XDECREF(listed);
  return true;
}

static bool launch(const plan_object *self, covey_stream stream) {
  if (!self->plan) return true;
  if (!binding_increment_versions(&self->bound)) return false;
  const launch_site site = launch_begin_at(NULL, stream);
  return launch_end_of_lists(&site, covey_plan_run(self->plan, site.stream));
}

/* A plan's tables lie outside torch's memory, so its cache may have left no room for them. After
 * such a failure this clears the exception and the cache, and says that another try may succeed. */
static bool make_room(int gpu) {
  if (gpu < 0 || !PyErr_ExceptionMatches(PyExc_MemoryError)) return false;
  PyErr_Clear();
  return torch_empty_cache();
}

/* ---- Rebinding ------------------------------------------------------------------------------- */

static bool check_length(const plan_object *self, const char *name, PyObject *value) {
  if (!is_list(value)) return true;
  const Py_ssize_t length = PySequence_Size(value);
  if (length == self->count) return true;
  PyErr_Format(PyExc_ValueError, "%s has length %zd, but the plan has %zd problems", name, length,
               self->count);
  return false;
}

/* Sorts run's keywords into `changes`, leaving out those that are None. */
static bool read_changes(const plan_object *self, PyObject *const *values, PyObject *names,
                         PyObject **changes, bool *any) {
  for (Py_ssize_t i = 0; names && i < PyTuple_Size(names); i++) {
    PyObject *name = PyTuple_GetItem(names, i);
    int argument = 0;
    while (argument < BINDABLE_COUNT &&
           PyUnicode_CompareWithASCIIString(name, bindable_names[argument]) != 0)
      argument++;
    if (argument == BINDABLE_COUNT) {
      PyErr_Format(PyExc_TypeError, "run() got an unexpected keyword argument %R", name);
      return false;
    }
    if (values[i] == Py_None) continue;
    if (!check_length(self, bindable_names[argument], values[i])) return false;
    changes[argument] = values[i];
    *any = true;
  }
  return true;
}

static bool check_dtype_stays(const char *name, covey_dtype given, covey_dtype planned) {
  if (given == COVEY_DTYPE_DEFAULT || given == planned) return true;
  PyErr_Format(PyExc_TypeError, "%s has dtype %S, but the plan was made for %S", name,
               torch_dtype_object(given), torch_dtype_object(planned));
  return false;
}

static bool check_device_stays(const plan_object *self, int gpu) {
  if (gpu == self->gpu) return true;
  if (self->gpu < 0)
    PyErr_Format(PyExc_ValueError, "A[0] is on cuda:%d, but the plan is on cpu", gpu);
  else
    PyErr_Format(PyExc_ValueError, "A[0] is not on cuda:%d, where the plan is", self->gpu);
  return false;
}

static bool rebind_problems(const plan_object *self, const gemm_call *call, covey_stream stream) {
  if (!self->plan) return true;
  const launch_site site = launch_begin_at(call->context, stream);
  const covey_status status =
      covey_plan_rebind(self->plan, call->problems, call->arguments.count, site.stream);
  return launch_end_of_lists(&site, status);
}

/* On success `replaced` holds what the plan was bound to. On failure nothing has changed. */
static bool rebind(plan_object *self, PyObject *const *changes, covey_stream stream,
                   binding *replaced) {
  PyObject *values[VALUE_COUNT] = {
      [VALUE_OUT_DTYPE] = Py_None, [VALUE_KERNEL] = Py_None, [VALUE_SHARE_STORAGE] = Py_False};
  for (int i = 0; i < BINDABLE_COUNT; i++) {
    PyObject *value = changes[i] ? changes[i] : self->bound.arguments[i].value;
    values[i] = value ? value : Py_None;
  }
  gemm_call call;
  const bool ok = call_prepare(values, VALUE_COUNT, USE_IN_RUN, &call) &&
                  check_device_stays(self, call.gpu) &&
                  check_dtype_stays("A", call.options.dtype, self->dtype) &&
                  check_dtype_stays("out", call.options.out_dtype, self->out_dtype) &&
                  check_dtype_stays("bias", call.options.bias_dtype, self->bias_dtype) &&
                  binding_hold(replaced, &call, changes) &&
                  (rebind_problems(self, &call, stream) ||
                   (make_room(self->gpu) && rebind_problems(self, &call, stream)));
  if (ok)
    binding_exchange(&self->bound, replaced);
  else
    binding_release(replaced, NULL);
  call_release(&call);
  return ok;
}

/* ---- The type -------------------------------------------------------------------------------- */

static PyObject *run(PyObject *object, PyObject *const *values, Py_ssize_t positional_count,
                     PyObject *names) {
  plan_object *self = (plan_object *)object;
  if (positional_count > 0)
    return PyErr_Format(PyExc_TypeError, "run() takes keyword arguments only, such as A=...");
  PyObject *changes[BINDABLE_COUNT] = {0};
  bool rebinds = false;
  covey_stream stream = NULL;
  if (!read_changes(self, values, names, changes, &rebinds) || !torch_check_modes() ||
      !check_device_usable(self->gpu) || !torch_current_stream(self->gpu, &stream) ||
      !lock(self, &rebinds))
    return NULL;

  binding replaced = {0};
  const bool ok = remember_stream(self, stream) &&
                  binding_find_stale(&self->bound, changes, &rebinds) &&
                  (!rebinds || rebind(self, changes, stream, &replaced)) && list_outputs(self) &&
                  launch(self, stream);
  PyObject *out = ok ? Py_NewRef(self->out) : NULL;
  unlock(self);
  if (rebinds) binding_release(&replaced, self->streams);
  return out;
}

static PyObject *explain(PyObject *object, PyObject *unused) {
  (void)unused;
  const plan_object *self = (plan_object *)object;
  if (!self->plan) return PyList_New(0);
  const char **names = (const char **)PyMem_Malloc((size_t)self->count * sizeof *names);
  if (!names) return PyErr_NoMemory();
  PyThreadState *thread = PyEval_SaveThread();
  const covey_status status = covey_plan_explain(self->plan, names, self->count);
  PyEval_RestoreThread(thread);
  PyObject *list = check_status(status) ? list_of_names(names, self->count) : NULL;
  PyMem_Free((void *)names);
  return list;
}

static PyObject *get_out(PyObject *object, void *unused) {
  (void)unused;
  return Py_NewRef(((plan_object *)object)->out);
}

static int traverse(PyObject *object, visitproc visit, void *arg) {
  Py_VISIT(Py_TYPE(object));
  Py_VISIT(((plan_object *)object)->out);
  return binding_traverse(&((plan_object *)object)->bound, visit, arg);
}

static void deallocate(PyObject *object) {
  plan_object *self = (plan_object *)object;
  PyObject *type = (PyObject *)Py_TYPE(object);
  PyObject_GC_UnTrack(object);
  covey_plan_destroy(self->plan);
  binding_release(&self->bound, self->streams);
  Py_XDECREF(self->out);
  Py_XDECREF(self->streams);
  if (self->lock) PyThread_free_lock(self->lock);
  PyObject_GC_Del(object);
  Py_DECREF(type);
}

PyObject *plan_type(void) {
  static PyMethodDef methods[] = {
      {"run", (PyCFunction)(void (*)(void))run, METH_FASTCALL | METH_KEYWORDS,
       "run($self, /, *, A=None, B=None, C=None, bias=None, out=None, alpha=None, beta=None)\n"
       "--\n\n"
       "Compute the products on the current stream, and return `out` itself.\n\n"
       "An argument replaces the bound one, for this run and later ones. Shapes, dtypes and\n"
       "the device must stay; strides and addresses may change. A bound tensor that has moved\n"
       "is followed. In grad mode, a tensor that requires a gradient raises RuntimeError."},
      {"explain", explain, METH_NOARGS,
       "explain($self, /)\n--\n\nName the kernel of each problem, as the plan is bound now."},
      {0}};
  static PyGetSetDef attributes[] = {
      {"out", get_out, NULL, "The list of results, which each run overwrites.", NULL}, {0}};
  static PyObject *type;
  PyType_Slot slots[] = {{Py_tp_doc, "Products that are ready to run. covey.plan makes one."},
                         {Py_tp_methods, methods},
                         {Py_tp_getset, attributes},
                         {Py_tp_traverse, __extension__(void *) traverse},
                         {Py_tp_dealloc, __extension__(void *) deallocate},
                         {0}};
  PyType_Spec spec = {.name = "covey.Plan",
                      .basicsize = sizeof(plan_object),
                      .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_IMMUTABLETYPE |
                               Py_TPFLAGS_DISALLOW_INSTANTIATION,
                      .slots = slots};
  if (!type) type = PyType_FromSpec(&spec);
  return type;
}

/* ---- Creating -------------------------------------------------------------------------------- */

static bool create(plan_object *self, const gemm_call *call, PyObject *const *values) {
  const covey_gemm_options *options = &call->options;
  self->count = call->arguments.count;
  self->gpu = call->gpu;
  self->dtype = options->dtype;
  self->out_dtype = options->out_dtype;
  self->bias_dtype = options->bias_dtype ? options->bias_dtype : options->out_dtype;
  self->lock = PyThread_allocate_lock();
  if (!self->lock) {
    PyErr_NoMemory();
    return false;
  }

  /* beta stays unbound if it is None, so that it follows a C that a rebind brings. */
  PyObject *wanted[BINDABLE_COUNT];
  for (int i = 0; i < BINDABLE_COUNT; i++) wanted[i] = values[i] == Py_None ? NULL : values[i];
  wanted[VALUE_OUT] = call->outputs;
  covey_stream stream = NULL;
  if (!binding_hold(&self->bound, call, wanted) || !list_outputs(self) ||
      !torch_current_stream(self->gpu, &stream))
    return false;
  if (self->count == 0) return true;

  const launch_site site = launch_begin_at(call->context, stream);
  const covey_status status = covey_plan_create(site.context, options, call->problems, self->count,
                                                site.stream, &self->plan);
  return launch_end_of_lists(&site, status);
}

static PyObject *try_to_make(PyObject *const *values, Py_ssize_t value_count, int *gpu) {
  gemm_call call;
  PyObject *plan = NULL;
  if (call_prepare(values, value_count, USE_IN_PLAN, &call) && torch_load() && torch_check_modes())
    plan = PyType_GenericAlloc((PyTypeObject *)plan_type(), 0);
  if (plan && !create((plan_object *)plan, &call, values)) Py_CLEAR(plan);
  *gpu = call.gpu;
  call_release(&call);
  return plan;
}

/* The second try makes new outputs: the first ones may have been cut from the cache's one block. */
PyObject *python_plan(PyObject *module, PyObject *const *values, Py_ssize_t value_count) {
  (void)module;
  int gpu = -1;
  PyObject *plan = try_to_make(values, value_count, &gpu);
  return plan || !make_room(gpu) ? plan : try_to_make(values, value_count, &gpu);
}
