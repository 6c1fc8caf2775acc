#include "native/core/torch_public.h"

#include "native/core/dtypes.h"
#include "native/core/imports.h"
#include "native/core/torch_direct.h"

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

bool torch_is_imported(void) {
  if (torch.exchange) return true;
  PyObject *module = PyDict_GetItemString(PyImport_GetModuleDict(), "torch");
  return module && module != Py_None;
}

bool torch_load(void) {
  if (torch.exchange) return true;
  torch_public found = {0};
  PyObject *capsule = NULL, *plain_types = NULL, *library_path = NULL, *device_keys = NULL;
  PyObject *watching_keys = NULL, *autocast_keys = NULL, *make_probe = NULL;
  const wanted_name wanted[] = {
      {"EXCHANGE_TABLE", &capsule},
      {"PLAIN_TYPES", &plain_types},
      {"LIBRARY_PATH", &library_path},
      {"DEVICE_KEYS", &device_keys},
      {"DTYPES", &found.dtypes},
      {"LIST_TYPES", &found.list_types},
      {"BLIND_MODES", &found.blind_modes},
      {"example_of", &found.example_of},
      {"parts_of", &found.parts_of},
      {"make_probe", &make_probe},
      {"empty", &found.empty},
      {"empty_indices", &found.empty_indices},
      {"empty_cache", &found.empty_cache},
      {"contiguous_copy", &found.contiguous_copy},
      {"is_grad_enabled", &found.is_grad_enabled},
      {"increment_version", &found.increment_version},
      {"stream_object", &found.stream_object},
      {"record_streams", &found.record_streams},
      {"forward_ad", &found.forward_ad},
      {"is_autocasting", &found.is_autocasting},
      {"allows_tf32", &found.allows_tf32},
      {"is_deterministic", &found.is_deterministic},
      {"WATCHING_KEYS", &watching_keys},
      {"AUTOCAST_KEYS", &autocast_keys},
      {0},
  };
  const wanted_name slow_path[] = {
      {"in_memory", &found.in_memory}, {"bases_of", &found.bases_of}, {0}};
  const wanted_name for_quantized[] = {
      {"Quantized", &found.quantized_type}, {"in_memory", &found.quantized_in_memory}, {0}};
  if (!import_names("covey._torch", wanted) ||
      !import_names("covey._torch.quantized", for_quantized) ||
      !import_names("covey._torch.inspection", slow_path) || !find_exchange_table(capsule, &found))
    return false;
  found.watching_keys = PyLong_AsUnsignedLongLongMask(watching_keys);
  found.autocast_keys = PyLong_AsUnsignedLongLongMask(autocast_keys);
  if (!PyArg_UnpackTuple(plain_types, "PLAIN_TYPES", 2, 2, &found.tensor_type,
                         &found.parameter_type))
    return false;
  found.dual_level_name = PyUnicode_InternFromString("_current_level");
  found.tensors_name = PyUnicode_InternFromString("_tensors");
  found.format_name = PyUnicode_InternFromString("_format");
  if (!found.dual_level_name || !found.tensors_name || !found.format_name) return false;

  PyObject *probe = PyObject_CallNoArgs(make_probe);
  const bool ok = probe && direct_load(library_path, device_keys, probe);
  Py_XDECREF(probe);
  if (ok) torch = found;
  return ok;
}

PyObject *torch_dtype_object(covey_dtype dtype) { return PyTuple_GetItem(torch.dtypes, dtype); }

bool torch_parse_dtype(PyObject *object, const char *argument, covey_dtype *dtype) {
  FOR_EACH_DTYPE(known) {
    *dtype = known;
    if (object == torch_dtype_object(known)) return true;
  }
  PyErr_Format(PyExc_TypeError, "%s must be torch.%s, not %R", argument, dtypes_in_words().text,
               object);
  return false;
}

bool torch_current_stream(int gpu, covey_stream *stream) {
  *stream = NULL;
  return gpu < 0 || torch.exchange->current_stream(DLPACK_CUDA, gpu, stream) == 0;
}

bool torch_increment_version(PyObject *written) {
  PyObject *none = PyObject_CallFunctionObjArgs(torch.increment_version, written, NULL);
  Py_XDECREF(none);
  return none != NULL;
}

bool torch_empty_cache(void) {
  PyObject *none = PyObject_CallNoArgs(torch.empty_cache);
  Py_XDECREF(none);
  return none != NULL;
}

static bool ask(PyObject *function, bool *answer) {
  PyObject *result = PyObject_CallNoArgs(function);
  if (!result) return false;
  *answer = PyObject_IsTrue(result) == 1;
  Py_DECREF(result);
  return true;
}

bool torch_grad_enabled(bool *enabled) {
  if (!direct_is_open()) return ask(torch.is_grad_enabled, enabled);
  *enabled = direct_grad_enabled();
  return true;
}

bool torch_in_dual_level(bool *inside) {
  PyObject *level = PyObject_GetAttr(torch.forward_ad, torch.dual_level_name);
  if (!level) return false;
  *inside = PyLong_AsLong(level) >= 0;
  Py_DECREF(level);
  return true;
}

bool torch_autocasting(bool *enabled) {
  if (!direct_is_open()) return ask(torch.is_autocasting, enabled);
  *enabled = (direct_thread_keys().excluded & torch.autocast_keys) != 0;
  return true;
}

bool torch_follow_tf32(int gpu, covey_gemm_options *options) {
  bool allowed = false;
  if (gpu >= 0 && options->dtype == COVEY_F32 && !ask(torch.allows_tf32, &allowed)) return false;
  options->allow_tf32 = allowed;
  return true;
}

bool torch_follow_determinism(covey_attention_options *options) {
  bool wanted = false;
  if (!ask(torch.is_deterministic, &wanted)) return false;
  if (wanted) options->deterministic = 1;
  return true;
}

bool torch_find_watcher(PyObject **watcher) {
  *watcher = NULL;
  if (direct_is_open() && !(direct_thread_keys().included & torch.watching_keys)) return true;
  for (Py_ssize_t i = 0; !*watcher && i < PyTuple_Size(torch.blind_modes); i++) {
    PyObject *mode = PyTuple_GetItem(torch.blind_modes, i);
    bool active = false;
    if (!ask(PyTuple_GetItem(mode, 0), &active)) return false;
    if (active) *watcher = PyTuple_GetItem(mode, 1);
  }
  return true;
}

bool torch_check_modes(void) {
  PyObject *watcher = NULL;
  if (!torch_find_watcher(&watcher)) return false;
  if (watcher)
    PyErr_Format(PyExc_RuntimeError, "this call cannot run under %U, which would not see its work",
                 watcher);
  return !watcher;
}
