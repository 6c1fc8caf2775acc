/* covey._native: the module, and its functions that belong to no operation. */
#include "native/core/contexts.h"
#include "native/core/dtypes.h"
#include "native/core/torch_direct.h"
#include "native/operations.h"

/* `gpu` is CUDA's number for a GPU, or None for the CPU. */
static covey_context *context_named(PyObject *gpu) {
  int index = -1;
  return gpu == Py_None || PyArg_Parse(gpu, "i", &index) ? context_for(index) : NULL;
}

static PyObject *kernels(PyObject *module, PyObject *values) {
  (void)module;
  PyObject *gpu = NULL, *dtype_object = NULL;
  covey_dtype dtype = COVEY_DTYPE_DEFAULT;
  if (!PyArg_ParseTuple(values, "OO", &gpu, &dtype_object) || !torch_load() ||
      !torch_parse_dtype(dtype_object, "dtype", &dtype))
    return NULL;
  const covey_context *context = context_named(gpu);
  PyObject *list = context ? PyList_New(0) : NULL;
  for (int32_t i = 0; list && covey_kernel_name(context, dtype, i); i++) {
    PyObject *name = PyUnicode_FromString(covey_kernel_name(context, dtype, i));
    if (!name || PyList_Append(list, name) != 0) Py_CLEAR(list);
    Py_XDECREF(name);
  }
  return list;
}

static PyObject *describe(PyObject *module, PyObject *gpu) {
  (void)module;
  const covey_context *context = context_named(gpu);
  return context ? PyUnicode_FromString(covey_context_description(context)) : NULL;
}

static PyObject *direct_route(PyObject *module, PyObject *values) {
  (void)module;
  int wanted = -1;
  if (!PyArg_ParseTuple(values, "|p", &wanted) || !torch_load()) return NULL;
  if (wanted >= 0) direct_allow(wanted);
  return PyBool_FromLong(direct_is_open());
}

static PyObject *check_errors(PyObject *module, PyObject *unused) {
  (void)module;
  (void)unused;
  return contexts_check_errors() ? Py_NewRef(Py_None) : NULL;
}

static PyObject *check_modes(PyObject *module, PyObject *unused) {
  (void)module;
  (void)unused;
  return torch_load() && torch_check_modes() ? Py_NewRef(Py_None) : NULL;
}

static PyObject *is_watched(PyObject *module, PyObject *unused) {
  (void)module;
  (void)unused;
  PyObject *watcher = NULL;
  return torch_load() && torch_find_watcher(&watcher) ? PyBool_FromLong(watcher != NULL) : NULL;
}

static PyMethodDef functions[] = {
    {"check_errors", check_errors, METH_NOARGS, "covey.check_errors."},
    {"check_modes", check_modes, METH_NOARGS, "Refuses tracers that would not see covey's work."},
    {"is_watched", is_watched, METH_NOARGS, "Whether check_modes would refuse."},
    {"kernels", kernels, METH_VARARGS, "The names of a device's kernels for a dtype."},
    {"describe", describe, METH_O, "One line that names a device."},
    {"direct_route", direct_route, METH_VARARGS,
     "Whether torch's libraries are called directly. Tests pass False to stop that."},
    {0},
};

static PyModuleDef definition = {.m_base = PyModuleDef_HEAD_INIT,
                                 .m_name = "covey._native",
                                 .m_size = -1,
                                 .m_methods = functions};

/* A tuple that a covey_dtype indexes. It has None for the default, and where NumPy has no name. */
static bool add_dtype_names(PyObject *module, const char *attribute, bool is_for_numpy) {
  PyObject *names = PyTuple_New(COVEY_DTYPE_COUNT);
  for (int dtype = 0; names && dtype < COVEY_DTYPE_COUNT; dtype++) {
    const struct python_dtype *row = &python_dtypes[dtype];
    PyObject *name = Py_BuildValue("z", is_for_numpy && !row->buffer_format ? NULL : row->name);
    if (!name || PyTuple_SetItem(names, dtype, name) != 0) Py_CLEAR(names);
  }
  const bool ok = names && PyModule_AddObjectRef(module, attribute, names) == 0;
  Py_XDECREF(names);
  return ok;
}

PyMODINIT_FUNC PyInit__native(void);

PyMODINIT_FUNC PyInit__native(void) {
  PyObject *module = PyModule_Create(&definition);
  if (module && (PyModule_AddStringConstant(module, "VERSION", covey_version()) != 0 ||
                 PyModule_AddStringConstant(module, "GPU_TARGETS", covey_gpu_targets()) != 0 ||
                 !add_dtype_names(module, "TORCH_DTYPE_NAMES", false) ||
                 !add_dtype_names(module, "NUMPY_DTYPE_NAMES", true) || !gemm_add_to(module) ||
                 !plan_add_to(module) || !table_add_to(module) || !ragged_add_to(module) ||
                 !attention_add_to(module) || !kvcache_add_to(module) || !moe_add_to(module) ||
                 !lora_add_to(module) || !quantize_add_to(module)))
    Py_CLEAR(module);
  return module;
}
