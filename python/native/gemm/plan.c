/* covey.Plan. */
#include "native/core/contexts.h"
#include "native/core/torch_direct.h"
#include "native/gemm/gemm.h"
#include "native/operations.h"

enum { BINDABLE_COUNT = VALUE_OUT_DTYPE };

static const char *const bindable_names[BINDABLE_COUNT] = {
    [VALUE_A] = "A",       [VALUE_B] = "B",       [VALUE_C] = "C",    [VALUE_ALPHA] = "alpha",
    [VALUE_BETA] = "beta", [VALUE_BIAS] = "bias", [VALUE_OUT] = "out"};

/* All null where an argument is not bound. */
typedef struct bound_argument {
  PyObject *value;   /* A number, a tuple of them, or a tuple of the caller's own operands. */
  PyObject *tensors; /* A tuple of those operands, with a Quantized's tensors in its place. */
  /* The storages that queued runs use, whatever set_() or an assignment to .data has done to the
   * caller's tensors since: a tuple of tensors that no caller has. */
  PyObject *aliases;
  PyObject *bases; /* A tuple of the tensors that those are views of. */
  /* Of the tensors and then the bases, when they were bound. Null if the route was closed. */
  direct_state *states;
  Py_ssize_t tensor_count, state_count;
} bound_argument;

typedef struct binding {
  bound_argument arguments[BINDABLE_COUNT]; /* Indexed as gemm's values are. */
} binding;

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

/* ---- The Python objects that a plan is bound to ---------------------------------------------- */

static PyObject *alias_of(PyObject *tensor) {
  if (tensor == Py_None) return Py_NewRef(tensor);
  if (!direct_is_open()) return PyObject_GetAttrString(tensor, "data");
  dlpack_tensor view;
  return torch.exchange->view(tensor, &view) == 0 ? direct_alias(tensor, &view) : NULL;
}

static bool note_states(bound_argument *held, Py_ssize_t count) {
  const Py_ssize_t base_count = PyTuple_Size(held->bases);
  held->states = PyMem_Malloc((size_t)(count + base_count) * sizeof *held->states);
  if (!held->states) {
    PyErr_NoMemory();
    return false;
  }
  for (Py_ssize_t i = 0; i < count; i++) {
    PyObject *tensor = PyTuple_GetItem(held->tensors, i);
    if (tensor != Py_None) held->states[held->state_count++] = direct_state_of(tensor);
  }
  held->tensor_count = held->state_count;
  for (Py_ssize_t i = 0; i < base_count; i++)
    held->states[held->state_count++] = direct_state_of(PyTuple_GetItem(held->bases, i));
  return true;
}

static bool hold_tensors(bound_argument *held, int argument, PyObject *operands,
                         bool has_quantized) {
  if (!operands) return true;
  held->value = PySequence_Tuple(operands);
  if (!held->value) return false;
  held->tensors = has_quantized ? PyObject_CallFunctionObjArgs(torch.parts_of, held->value, NULL)
                                : Py_NewRef(held->value);
  if (!held->tensors) return false;
  held->bases = PyObject_CallFunction(torch.bases_of, "Os", held->value, bindable_names[argument]);
  if (!held->bases) return false;
  const Py_ssize_t count = PyTuple_Size(held->tensors);
  if (direct_is_open() && !note_states(held, count)) return false;
  held->aliases = PyTuple_New(count);
  for (Py_ssize_t i = 0; held->aliases && i < count; i++) {
    PyObject *alias = alias_of(PyTuple_GetItem(held->tensors, i));
    if (!alias || PyTuple_SetItem(held->aliases, i, alias) != 0) return false;
  }
  return held->aliases != NULL;
}

static bool hold_factor(bound_argument *held, const factor *given, Py_ssize_t count) {
  held->value = given->each ? PyTuple_New(count) : PyFloat_FromDouble(given->shared);
  for (Py_ssize_t i = 0; held->value && given->each && i < count; i++) {
    PyObject *number = PyFloat_FromDouble(given->each[i]);
    if (!number || PyTuple_SetItem(held->value, i, number) != 0) return false;
  }
  return held->value != NULL;
}

static bool hold(bound_argument *held, const gemm_call *call, int argument) {
  if (argument == VALUE_ALPHA) return hold_factor(held, &call->alpha, call->count);
  if (argument == VALUE_BETA) return hold_factor(held, &call->beta, call->count);
  if (argument == VALUE_OUT) return hold_tensors(held, argument, call->outputs, false);
  int which = 0;
  while (matrix_values[which] != argument) which++;
  return hold_tensors(held, argument, call->lists[which],
                      (argument == VALUE_A && call->a_quantization) ||
                          (argument == VALUE_B && call->b_quantization));
}

/* Holds each argument of a prepared call for which `wanted` is not null. Release after a failure
 * too. */
static bool binding_hold(binding *held, const gemm_call *call, PyObject *const *wanted) {
  for (int i = 0; i < BINDABLE_COUNT; i++)
    if (wanted[i] && !hold(&held->arguments[i], call, i)) return false;
  return true;
}

static bool has_states(const bound_argument *held) { return held->states && direct_is_open(); }

/* Where `changes` is null and a run cannot go ahead with that argument's tensors unread, puts their
 * tuple there, borrowed, and sets *any. */
static bool binding_find_stale(const binding *held, PyObject **changes, bool *any) {
  bool may_have_tangents = false;
  if (!torch_in_dual_level(&may_have_tangents)) return false;
  for (int i = 0; i < BINDABLE_COUNT; i++) {
    const bound_argument *argument = &held->arguments[i];
    if (changes[i] || !argument->aliases) continue;
    if (!may_have_tangents && has_states(argument) &&
        direct_are_settled(argument->states, argument->state_count, argument->tensor_count))
      continue;
    changes[i] = argument->value;
    *any = true;
  }
  return true;
}

static bool binding_increment_versions(const binding *held) {
  const bound_argument *out = &held->arguments[VALUE_OUT];
  if (!has_states(out)) return torch_increment_version(out->value);
  direct_increment_versions(out->states, out->tensor_count);
  return true;
}

/* Moves what `fresh` holds into `held`, and what that replaces into `fresh`. */
static void binding_exchange(binding *held, binding *fresh) {
  for (int i = 0; i < BINDABLE_COUNT; i++) {
    if (!fresh->arguments[i].value) continue;
    const bound_argument replaced = held->arguments[i];
    held->arguments[i] = fresh->arguments[i];
    fresh->arguments[i] = replaced;
  }
}

/* torch hands freed memory straight to the next user on the stream that allocated it, unless it
 * has been told of other streams. */
static void record_streams(PyObject *tensors, PyObject *streams) {
  const saved_error earlier = error_save();
  PyObject *none = PyObject_CallFunctionObjArgs(torch.record_streams, tensors, streams, NULL);
  if (!none) PyErr_WriteUnraisable(torch.record_streams);
  Py_XDECREF(none);
  error_restore(earlier);
}

/* `streams` is null, or a dict whose values are the torch streams that may still use the tensors.
 * It waits for nothing, and keeps a pending exception. */
static void binding_release(binding *held, PyObject *streams) {
  for (int i = 0; i < BINDABLE_COUNT; i++) {
    const bound_argument released = held->arguments[i];
    held->arguments[i] = (bound_argument){0};
    if (streams && released.aliases) record_streams(released.aliases, streams);
    PyMem_Free(released.states);
    Py_XDECREF(released.aliases);
    Py_XDECREF(released.bases);
    Py_XDECREF(released.tensors);
    Py_XDECREF(released.value);
  }
}

/* The aliases are in no cycle. Hidden from the collector, they are whole at binding_release. */
static int binding_traverse(const binding *held, visitproc visit, void *arg) {
  for (int i = 0; i < BINDABLE_COUNT; i++) {
    Py_VISIT(held->arguments[i].value);
    Py_VISIT(held->arguments[i].tensors);
    Py_VISIT(held->arguments[i].bases);
  }
  return 0;
}

/* ---- Running --------------------------------------------------------------------------------- */

/* A forked child takes the lock over from its parent's thread. That may have been halfway through a
 * rebind, so the child must rebind too. */
static bool lock(plan_object *self, bool *rebinds) {
  const unsigned long this_thread = PyThread_get_thread_ident();
  const bool is_held = !PyThread_acquire_lock(self->lock, NOWAIT_LOCK);
  if (is_held && self->lock_fork_depth != process_fork_depth()) {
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
  self->lock_fork_depth = process_fork_depth();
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
  return launch_end(&site, covey_plan_run(self->plan, site.stream));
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
      covey_plan_rebind_quantized(self->plan, call->problems, call->a_quantization,
                                  call->b_quantization, call->count, site.stream);
  return launch_end(&site, status);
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
  const bool ok = gemm_prepare(values, USE_IN_RUN, &call) && check_device_stays(self, call.gpu) &&
                  (!call.has_plain_a || check_dtype_stays("A", call.options.dtype, self->dtype)) &&
                  check_dtype_stays("out", call.options.out_dtype, self->out_dtype) &&
                  check_dtype_stays("bias", call.options.bias_dtype, self->bias_dtype) &&
                  binding_hold(replaced, &call, changes) &&
                  (rebind_problems(self, &call, stream) ||
                   (make_room(self->gpu) && rebind_problems(self, &call, stream)));
  if (ok)
    binding_exchange(&self->bound, replaced);
  else
    binding_release(replaced, NULL);
  gemm_release(&call);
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

/* Makes the type, once. Borrowed. */
static PyObject *plan_type(void) {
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
  self->count = call->count;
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
  return launch_end(&site, status);
}

static PyObject *try_to_make(PyObject *const *values, int *gpu) {
  gemm_call call;
  PyObject *plan = NULL;
  if (gemm_prepare(values, USE_IN_PLAN, &call) && torch_load() && torch_check_modes())
    plan = PyType_GenericAlloc((PyTypeObject *)plan_type(), 0);
  if (plan && !create((plan_object *)plan, &call, values)) Py_CLEAR(plan);
  *gpu = call.gpu;
  gemm_release(&call);
  return plan;
}

/* The second try makes new outputs: the first ones may have been cut from the cache's one block. */
static PyObject *make_plan(PyObject *module, PyObject *const *passed, Py_ssize_t count) {
  (void)module;
  PyObject *values[VALUE_COUNT];
  if (!gemm_sort_values(passed, count, values)) return NULL;
  int gpu = -1;
  PyObject *plan = try_to_make(values, &gpu);
  return plan || !make_room(gpu) ? plan : try_to_make(values, &gpu);
}

bool plan_add_to(PyObject *module) {
  static PyMethodDef functions[] = {
      {"plan", FASTCALL(make_plan), "covey.plan, with every argument given by position."}, {0}};
  return PyModule_AddFunctions(module, functions) == 0 &&
         PyModule_AddObjectRef(module, "Plan", plan_type()) == 0;
}
