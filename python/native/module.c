/* covey._native: the table of functions, and the small ones. _native.pyi has their signatures. */
#include "native/attention/attention.h"
#include "native/core/contexts.h"
#include "native/core/torch_direct.h"
#include "native/core/torch_public.h"
#include "native/gemm/arguments.h"
#include "native/gemm/gemm.h"
#include "native/gemm/plan.h"
#include "native/gemm/ragged.h"
#include "native/gemm/table.h"
#include "native/moe/experts.h"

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

#define FASTCALL(function) (PyCFunction)(void (*)(void))(function), METH_FASTCALL

static PyMethodDef functions[] = {
    {"gemm", FASTCALL(python_gemm), "covey.gemm by position, or None if torch must take part."},
    {"compute", FASTCALL(python_compute), "gemm below autograd, autocast and modes."},
    {"check", FASTCALL(python_check), "Checks descriptions as gemm would, and gives the dtype."},
    {"explain", FASTCALL(python_explain), "covey.explain, with every argument given by position."},
    {"plan", FASTCALL(python_plan), "covey.plan, with every argument given by position."},
    {"grouped_mm", FASTCALL(python_grouped_mm), "As gemm, for covey.grouped_mm."},
    {"compute_ragged", FASTCALL(python_compute_ragged), "As compute, for covey.grouped_mm."},
    {"check_ragged", FASTCALL(python_check_ragged), "As check, for covey.grouped_mm."},
    {"attention", FASTCALL(python_attention), "As gemm, for covey.attention."},
    {"compute_attention", FASTCALL(python_compute_attention), "As compute, for covey.attention."},
    {"check_attention", FASTCALL(python_check_attention), "As check, for covey.attention."},
    {"attention_gradients", FASTCALL(python_attention_gradients), "The backward pass of a list."},
    {"varlen_attention", FASTCALL(python_varlen_attention), "As gemm, for packed attention."},
    {"compute_varlen", FASTCALL(python_compute_varlen), "As compute, for packed attention."},
    {"check_varlen", FASTCALL(python_check_varlen), "As check, for packed attention."},
    {"varlen_gradients", FASTCALL(python_varlen_gradients), "The backward pass of a packed call."},
    {"experts", FASTCALL(python_experts), "As gemm, for covey.experts."},
    {"verify_experts", FASTCALL(python_verify_experts), "Checks tensors as experts would."},
    {"compute_experts", FASTCALL(python_compute_experts), "As compute, for a stage of the layer."},
    {"check_experts", FASTCALL(python_check_experts), "As check, for a stage of the layer."},
    {"route", FASTCALL(python_route), "As gemm, for covey.route."},
    {"compute_route", FASTCALL(python_compute_route), "As compute, for covey.route."},
    {"check_route", FASTCALL(python_check_route), "As check, for covey.route."},
    {"gemm_table", python_gemm_table, METH_VARARGS, "covey.gemm_table, on checked addresses."},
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

PyMODINIT_FUNC PyInit__native(void);

PyMODINIT_FUNC PyInit__native(void) {
  PyObject *module = PyModule_Create(&definition);
  if (module &&
      (PyModule_AddStringConstant(module, "VERSION", covey_version()) != 0 ||
       PyModule_AddStringConstant(module, "GPU_TARGETS", covey_gpu_targets()) != 0 ||
       PyModule_AddIntMacro(module, FLAG_TRANSPOSE_A) != 0 ||
       PyModule_AddIntMacro(module, FLAG_TRANSPOSE_B) != 0 ||
       PyModule_AddIntMacro(module, FLAG_TRUE_F32) != 0 ||
       PyModule_AddObjectRef(module, "Plan", plan_type()) != 0 || !table_add_layout(module)))
    Py_CLEAR(module);
  return module;
}
