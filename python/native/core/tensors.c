#include "native/core/tensors.h"

#include <string.h>

#include "native/core/arguments.h"
#include "native/core/arrays.h"
#include "native/core/contexts.h"
#include "native/core/dtypes.h"
#include "native/core/torch_direct.h"

static bool open_for_arrays(tensor_reader *reader) {
  if (!numpy_load()) return false;
  reader->reads_arrays = true;
  reader->dtypes = numpy.dtypes;
  return true;
}

static bool open_for_tensors(tensor_reader *reader) {
  bool in_dual_level = false;
  if (!torch_load() || !torch_in_dual_level(&in_dual_level)) return false;
  reader->dtypes = torch.dtypes;
  reader->inspect_all = in_dual_level || !direct_is_open();
  if (reader->use == USE_IN_RUN) return torch_grad_enabled(&reader->grad_enabled);
  if (reader->use != USE_OR_HAND_OVER) return true;

  PyObject *watcher = NULL;
  bool autocasting = false;
  if (!torch_find_watcher(&watcher) || !torch_autocasting(&autocasting)) return false;
  return watcher || autocasting ? tensor_hand_over(reader)
                                : torch_grad_enabled(&reader->grad_enabled);
}

bool tensor_reader_open(tensor_reader *reader, tensor_use use, PyObject *first,
                        const char *first_name) {
  *reader = (tensor_reader){.use = use, .first_name = first_name};
  if (is_for_a_plan(use) || use == USE_SHAPES) return open_for_tensors(reader);
  if (PyObject_CheckBuffer(first)) return open_for_arrays(reader);
  if (torch_is_imported()) return open_for_tensors(reader);
  return refuse_type(first_name, NOT_IN_A_LIST, "a torch.Tensor or a numpy.ndarray", first);
}

void tensor_reader_close(tensor_reader *reader) { Py_CLEAR(reader->copies); }

PyObject *tensor_reader_finish(tensor_reader *reader, PyObject *result) {
  tensor_reader_close(reader);
  return reader->hands_over ? Py_NewRef(Py_None) : result;
}

int tensor_reader_gpu(const tensor_reader *reader) {
  return reader->device_type == DLPACK_CUDA ? reader->device_id : -1;
}

name_text name_in_call(const char *argument, Py_ssize_t index) {
  name_text name;
  PyOS_snprintf(name.text, sizeof name.text, index == NOT_IN_A_LIST ? "%s" : "%s[%zd]", argument,
                index);
  return name;
}

static matrix matrix_of(const dlpack_tensor *view) {
  return matrix_from(dlpack_data(view), view->ndim, view->shape, view->strides,
                     dtype_from_dlpack(view));
}

/* Fills `view` if nothing about the tensor needs Python's attention. */
static bool is_plain(const tensor_reader *reader, PyObject *tensor, dlpack_tensor *view) {
  PyObject *type = (PyObject *)Py_TYPE(tensor);
  if (reader->inspect_all || (type != torch.tensor_type && type != torch.parameter_type))
    return false;
  /* DLPack drops a negated view's sign. */
  if (direct_is_negated(tensor) || (reader->grad_enabled && direct_requires_grad(tensor)))
    return false;
  if (torch.exchange->view(tensor, view) == 0) return true;
  PyErr_Clear();
  return false;
}

/* The fast path: fills `view` and `result` if the tensor is ordinary in every way. */
static bool is_ordinary(const tensor_reader *reader, PyObject *tensor, dlpack_tensor *view,
                        matrix *result) {
  if (!is_plain(reader, tensor, view)) return false;
  *result = matrix_of(view);
  if (result->dtype == COVEY_DTYPE_DEFAULT) return false;
  return result->groups == 0 || result->rows == 0 || result->columns == 0 || result->members == 0 ||
         direct_has_memory(tensor, view);
}

bool tensor_is_readable(const tensor_reader *reader, PyObject *tensor, dlpack_tensor *view) {
  return is_plain(reader, tensor, view) && direct_has_memory(tensor, view);
}

static bool are_ordinary_integers(const tensor_reader *reader, PyObject *tensor,
                                  dlpack_tensor *view) {
  return is_plain(reader, tensor, view) && view->type_code == DLPACK_INT &&
         (view->type_bits == 32 || view->type_bits == 64) && direct_has_memory(tensor, view);
}

static bool is_ordinary_mask(const tensor_reader *reader, PyObject *tensor, bool may_be_floats,
                             dlpack_tensor *view) {
  return is_plain(reader, tensor, view) &&
         (view->type_code == DLPACK_BOOL || (may_be_floats && dtype_from_dlpack(view))) &&
         direct_has_memory(tensor, view);
}

static bool keep_copy(tensor_reader *reader, PyObject *copy) {
  if (!reader->copies) reader->copies = PyList_New(0);
  return reader->copies && PyList_Append(reader->copies, copy) == 0;
}

PyObject *tensor_find_usable(tensor_reader *reader, PyObject *in_memory, PyObject *given,
                             const char *argument, Py_ssize_t index, bool may_be_mask) {
  PyObject *usable = PyObject_CallFunction(in_memory, "OsnOOOO", given, argument, index,
                                           may_be_mask ? Py_True : Py_False,
                                           is_for_a_plan(reader->use) ? Py_True : Py_False,
                                           reader->use == USE_IN_RUN ? Py_True : Py_False,
                                           reader->use == USE_OR_HAND_OVER ? Py_True : Py_False);
  if (!usable) return NULL;
  const bool is_kept =
      usable == Py_None ? tensor_hand_over(reader) : usable == given || keep_copy(reader, usable);
  Py_DECREF(usable);
  return is_kept ? usable : NULL;
}

static bool inspect(tensor_reader *reader, PyObject *tensor, const char *argument, Py_ssize_t index,
                    bool may_be_mask, dlpack_tensor *view) {
  PyObject *usable =
      tensor_find_usable(reader, torch.in_memory, tensor, argument, index, may_be_mask);
  return usable && torch.exchange->view(usable, view) == 0;
}

static bool refuse_device(const tensor_reader *reader, PyObject *tensor, const char *argument,
                          Py_ssize_t index) {
  PyObject *device = PyObject_GetAttrString(tensor, "device");
  if (!device) return false;
  const name_text name = name_in_call(argument, index);
  if (reader->device_type == DLPACK_CPU)
    PyErr_Format(PyExc_ValueError, "%s is on %S, but %s is on cpu", name.text, device,
                 reader->first_name);
  else if (reader->device_type == DLPACK_CUDA)
    PyErr_Format(PyExc_ValueError, "%s is on %S, but %s is on cuda:%d", name.text, device,
                 reader->first_name, reader->device_id);
  else
    PyErr_Format(PyExc_ValueError, "%s is on %S; covey runs on the CPU and on NVIDIA GPUs",
                 name.text, device);
  Py_DECREF(device);
  return false;
}

/* The first tensor settles the call's device. */
static bool is_on_the_device(tensor_reader *reader, const dlpack_tensor *view) {
  if (!reader->device_type &&
      (view->device_type == DLPACK_CPU || view->device_type == DLPACK_CUDA)) {
    reader->device_type = view->device_type;
    reader->device_id = view->device_id;
  }
  return view->device_type == reader->device_type && view->device_id == reader->device_id;
}

bool tensor_check_device(tensor_reader *reader, PyObject *tensor, const dlpack_tensor *view,
                         const char *argument, Py_ssize_t index) {
  return is_on_the_device(reader, view) || refuse_device(reader, tensor, argument, index);
}

static bool read_array(tensor_reader *reader, PyObject *array, const char *argument,
                       Py_ssize_t index, matrix *result) {
  const bool is_written = strcmp(argument, "out") == 0;
  if (array_is_ordinary(array, is_written, result)) return true;
  PyObject *usable =
      PyObject_CallFunction(numpy.in_memory, "Osns", array, argument, index, reader->first_name);
  const bool kept = usable && keep_copy(reader, usable);
  Py_XDECREF(usable);
  if (!kept) return false;
  return array_is_ordinary(usable, is_written, result) ||
         refuse_type(argument, index, "an array that offers its buffer", array);
}

static bool read_description(PyObject *description, matrix *result) {
  long long members = 0, groups = 0, rows = 0, columns = 0;
  int ndim = 0, dtype = 0;
  PyObject *shape = NULL;
  if (!PyArg_ParseTuple(description, "LLLLiiO", &members, &groups, &rows, &columns, &ndim, &dtype,
                        &shape))
    return false;
  *result = (matrix){.groups = groups,
                     .rows = rows,
                     .columns = columns,
                     .ndim = ndim,
                     .dtype = (covey_dtype)dtype,
                     .members = members};
  return true;
}

bool tensor_read(tensor_reader *reader, PyObject *tensor, const char *argument, Py_ssize_t index,
                 matrix *result) {
  if (reader->reads_arrays) return read_array(reader, tensor, argument, index, result);
  if (reader->use == USE_SHAPES) return read_description(tensor, result);
  dlpack_tensor view;
  if (!is_ordinary(reader, tensor, &view, result)) {
    if (!inspect(reader, tensor, argument, index, false, &view)) return false;
    *result = matrix_of(&view);
  }
  return tensor_check_device(reader, tensor, &view, argument, index);
}

bool tensor_read_mask(tensor_reader *reader, PyObject *tensor, const char *argument,
                      Py_ssize_t index, bool may_be_floats, matrix *result) {
  if (reader->use == USE_SHAPES) return read_description(tensor, result);
  if (reader->reads_arrays) {
    PyObject *usable = PyObject_CallFunction(numpy.in_memory, "OsnsO", tensor, argument, index,
                                             reader->first_name, Py_True);
    const bool ok = usable && keep_copy(reader, usable) && array_read(usable, result, NULL);
    Py_XDECREF(usable);
    return ok;
  }
  dlpack_tensor view;
  if (!is_ordinary_mask(reader, tensor, may_be_floats, &view) &&
      !inspect(reader, tensor, argument, index, true, &view))
    return false;
  *result = matrix_of(&view);
  return tensor_check_device(reader, tensor, &view, argument, index);
}

bool tensor_read_copy(tensor_reader *reader, PyObject *tensor, const char *argument,
                      Py_ssize_t index, matrix *result) {
  PyObject *copy = reader->reads_arrays
                       ? PyObject_CallMethod(tensor, "copy", NULL)
                       : PyObject_CallFunctionObjArgs(torch.contiguous_copy, tensor, NULL);
  const bool ok =
      copy && keep_copy(reader, copy) && tensor_read(reader, copy, argument, index, result);
  Py_XDECREF(copy);
  return ok;
}

static bool read_integer_array(tensor_reader *reader, PyObject *array, const char *name,
                               matrix *result, covey_index_type *type) {
  PyObject *usable =
      PyObject_CallFunction(numpy.integers_in_memory, "Oss", array, name, reader->first_name);
  const bool ok = usable && keep_copy(reader, usable) && array_read(usable, result, type);
  Py_XDECREF(usable);
  return ok;
}

/* The slow path knows offsets by their name: it refuses all but vectors, and makes those dense. */
static bool read_integers(tensor_reader *reader, PyObject *tensor, const char *name,
                          bool are_offsets, matrix *result, covey_index_type *type) {
  if (reader->reads_arrays) return read_integer_array(reader, tensor, name, result, type);
  dlpack_tensor view;
  const bool is_usable = are_ordinary_integers(reader, tensor, &view) &&
                         (!are_offsets || (view.ndim == 1 && view.strides[0] == 1));
  if (!is_usable && !inspect(reader, tensor, name, NOT_IN_A_LIST, false, &view)) return false;
  *result = matrix_of(&view);
  *type = view.type_bits == 64 ? COVEY_INT64 : COVEY_INT32;
  return tensor_check_device(reader, tensor, &view, name, NOT_IN_A_LIST);
}

bool tensor_read_integers(tensor_reader *reader, PyObject *tensor, const char *name,
                          bool are_offsets, matrix *result, covey_index_type *type) {
  if (reader->use != USE_SHAPES)
    return read_integers(reader, tensor, name, are_offsets, result, type);
  *type = COVEY_INT32;
  if (!are_offsets) return read_description(tensor, result);
  *result = matrix_contiguous(1, 1, 1, PyLong_AsLongLong(tensor), COVEY_DTYPE_DEFAULT);
  return !PyErr_Occurred();
}

PyObject *tensor_create(const tensor_reader *reader, matrix *layout) {
  if (reader->reads_arrays) return array_create(layout);
  const int gpu = tensor_reader_gpu(reader);
  return check_device_usable(gpu) ? output_create(layout, gpu) : NULL;
}

PyObject *tensor_create_indices(const tensor_reader *reader, int64_t length, int32_t **data) {
  if (reader->reads_arrays) return array_create_indices(length, data);
  const int gpu = tensor_reader_gpu(reader);
  return check_device_usable(gpu) ? output_create_indices(length, gpu, data) : NULL;
}

PyObject *tensors_create(const tensor_reader *reader, matrix *layouts, Py_ssize_t count,
                         bool shares_storage) {
  if (count == 0) return PyList_New(0);
  if (reader->reads_arrays) return arrays_create_as(layouts, count);
  const output_form form = {layouts[0].dtype, tensor_reader_gpu(reader), shares_storage, NULL};
  return check_device_usable(form.gpu) ? outputs_create_as(layouts, count, form) : NULL;
}

PyObject *tensors_create_products(const tensor_reader *reader, covey_gemm_problem *problems,
                                  Py_ssize_t count, output_form form) {
  if (reader->reads_arrays) return arrays_create(problems, count, form.dtype);
  return check_device_usable(form.gpu) ? outputs_create(problems, count, form) : NULL;
}

bool tensor_note_written(const tensor_reader *reader, PyObject *written) {
  return reader->reads_arrays || torch_increment_version(written);
}

bool tensor_parse_out_dtype(const tensor_reader *reader, PyObject *given, covey_dtype *dtype) {
  return reader->reads_arrays ? numpy_parse_dtype(given, dtype)
                              : torch_parse_dtype(given, "out_dtype", dtype);
}
