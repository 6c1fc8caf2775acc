#include "torch_public.h"

#include "torch_direct.h"

torch_public torch;

static bool find_exchange_table(PyObject *capsule, torch_public *found) {
  const dlpack_exchange_table *table = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
  if (!table) return false;
  while (table && table->major != DLPACK_MAJOR) table = table->older;
  if (!table || !table->view) {
    PyErr_SetString(PyExc_ImportError, "this torch does not offer version 1 of DLPack's C table");
    return false;
  }
  found->exchange = table;
  return true;
}

bool torch_load(void) {
  if (torch.exchange) return true;
  PyObject *module = PyImport_ImportModule("covey._torch");
  if (!module) return false;

  /* Other threads may run meanwhile, so nothing is published before all of it is there. */
  torch_public found = {0};
  PyObject *capsule = NULL, *plain_types = NULL, *library_path = NULL;
  const struct {
    const char *name;
    PyObject **slot;
  } wanted[] = {
      {"EXCHANGE_TABLE", &capsule},
      {"PLAIN_TYPES", &plain_types},
      {"LIBRARY_PATH", &library_path},
      {"DTYPES", &found.dtypes},
      {"BLIND_MODES", &found.blind_modes},
      {"in_memory", &found.in_memory},
      {"empty", &found.empty},
      {"is_grad_enabled", &found.is_grad_enabled},
      {"increment_version", &found.increment_version},
      {"stream_object", &found.stream_object},
      {"record_streams", &found.record_streams},
      {"forward_ad", &found.forward_ad},
  };
  bool ok = true;
  for (size_t i = 0; ok && i < sizeof wanted / sizeof wanted[0]; i++) {
    *wanted[i].slot = PyObject_GetAttrString(module, wanted[i].name);
    ok = *wanted[i].slot != NULL;
  }
  Py_DECREF(module);
  if (!ok || !find_exchange_table(capsule, &found)) return false;
  if (!PyArg_UnpackTuple(plain_types, "PLAIN_TYPES", 2, 2, &found.tensor_type,
                         &found.parameter_type))
    return false;
  found.dual_level_name = PyUnicode_InternFromString("_current_level");
  if (!found.dual_level_name) return false;

  PyObject *probe = PyObject_CallFunction(found.empty, "iiii", 1, 1, (int)COVEY_F32, -1);
  ok = probe && direct_load(library_path, probe);
  Py_XDECREF(probe);
  if (ok) torch = found;
  return ok;
}

PyObject *torch_dtype_object(covey_dtype dtype) { return PyTuple_GetItem(torch.dtypes, dtype); }

bool torch_parse_dtype(PyObject *object, const char *argument, covey_dtype *dtype) {
  for (*dtype = COVEY_F16; *dtype <= COVEY_F64; ++*dtype)
    if (object == torch_dtype_object(*dtype)) return true;
  PyErr_Format(PyExc_TypeError, "%s must be torch.float16, bfloat16, float32 or float64, not %R",
               argument, object);
  return false;
}

bool torch_current_stream(int gpu, covey_stream *stream) {
  *stream = NULL;
  return gpu < 0 || torch.exchange->current_stream(DLPACK_CUDA, gpu, stream) == 0;
}

static bool ask(PyObject *function, bool *answer) {
  PyObject *result = PyObject_CallNoArgs(function);
  if (!result) return false;
  *answer = PyObject_IsTrue(result) == 1;
  Py_DECREF(result);
  return true;
}

bool torch_autograd_state(bool *grad_enabled, bool *in_dual_level) {
  PyObject *level = PyObject_GetAttr(torch.forward_ad, torch.dual_level_name);
  if (!level) return false;
  *in_dual_level = PyLong_AsLong(level) >= 0;
  Py_DECREF(level);
  return ask(torch.is_grad_enabled, grad_enabled);
}

bool torch_check_modes(void) {
  const Py_ssize_t count = PyTuple_Size(torch.blind_modes);
  for (Py_ssize_t i = 0; i < count; i++) {
    PyObject *mode = PyTuple_GetItem(torch.blind_modes, i);
    bool active = false;
    if (!ask(PyTuple_GetItem(mode, 0), &active)) return false;
    if (active) {
      PyErr_Format(PyExc_RuntimeError, "covey cannot run under %U, which would not see its work",
                   PyTuple_GetItem(mode, 1));
      return false;
    }
  }
  return true;
}
