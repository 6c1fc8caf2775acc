#include "tensors.h"

#include "torch_direct.h"

bool tensor_reader_open(tensor_reader *reader, tensor_use use) {
  bool in_dual_level = false;
  *reader = (tensor_reader){.use = use};
  if (use == USE_ONCE && !torch_autograd_state(&reader->grad_enabled, &in_dual_level)) return false;
  reader->inspect_all = in_dual_level || !direct_is_open();
  return true;
}

void tensor_reader_close(tensor_reader *reader) { Py_CLEAR(reader->copies); }

int tensor_reader_gpu(const tensor_reader *reader) {
  return reader->device_type == DLPACK_CUDA ? reader->device_id : -1;
}

static covey_dtype dtype_of(const dlpack_tensor *view) {
  if (view->type_code == DLPACK_BFLOAT && view->type_bits == 16) return COVEY_BF16;
  if (view->type_code != DLPACK_FLOAT) return COVEY_DTYPE_DEFAULT;
  switch (view->type_bits) {
  case 16: return COVEY_F16;
  case 32: return COVEY_F32;
  case 64: return COVEY_F64;
  default: return COVEY_DTYPE_DEFAULT;
  }
}

static matrix matrix_of(const dlpack_tensor *view) {
  const int ndim = view->ndim;
  return (matrix){.data = (char *)view->data + view->byte_offset,
                  .rows = ndim >= 2 ? view->shape[ndim - 2] : 1,
                  .columns = ndim >= 1 ? view->shape[ndim - 1] : 1,
                  .row_stride = ndim >= 2 ? view->strides[ndim - 2] : 0,
                  .col_stride = ndim >= 1 ? view->strides[ndim - 1] : 0,
                  .ndim = ndim,
                  .dtype = dtype_of(view)};
}

/* The fast path: fills `view` and `result` if the tensor is ordinary in every way. */
static bool is_ordinary(const tensor_reader *reader, PyObject *tensor, dlpack_tensor *view,
                        matrix *result) {
  PyObject *type = (PyObject *)Py_TYPE(tensor);
  if (reader->inspect_all || (type != torch.tensor_type && type != torch.parameter_type))
    return false;
  /* DLPack drops a negated view's sign. */
  if (direct_is_negated(tensor) || (reader->grad_enabled && direct_requires_grad(tensor)))
    return false;
  if (torch.exchange->view(tensor, view) != 0) {
    PyErr_Clear();
    return false;
  }
  *result = matrix_of(view);
  if (result->dtype == COVEY_DTYPE_DEFAULT) return false;
  if (result->rows == 0 || result->columns == 0) return true;
  /* A tensor with no memory has an address all the same: null plus its offset. */
  return (intptr_t)result->data != direct_storage_offset(tensor) * dtype_size(result->dtype);
}

static bool keep_copy(tensor_reader *reader, PyObject *copy) {
  if (!reader->copies) reader->copies = PyList_New(0);
  return reader->copies && PyList_Append(reader->copies, copy) == 0;
}

/* The slow path: Python code explains a refusal, or finds a stand-in. */
static bool inspect(tensor_reader *reader, PyObject *tensor, const char *argument, Py_ssize_t index,
                    dlpack_tensor *view, matrix *result) {
  PyObject *usable = PyObject_CallFunction(torch.in_memory, "OsnO", tensor, argument, index,
                                           reader->use == USE_IN_PLAN ? Py_True : Py_False);
  if (!usable) return false;
  const bool ok =
      (usable == tensor || keep_copy(reader, usable)) && torch.exchange->view(usable, view) == 0;
  if (ok) *result = matrix_of(view);
  Py_DECREF(usable);
  return ok;
}

static bool refuse_device(const tensor_reader *reader, PyObject *tensor, const char *argument,
                          Py_ssize_t index) {
  PyObject *device = PyObject_GetAttrString(tensor, "device");
  if (!device) return false;
  if (reader->device_type == DLPACK_CPU)
    PyErr_Format(PyExc_ValueError, "%s[%zd] is on %S, but A[0] is on cpu", argument, index, device);
  else if (reader->device_type == DLPACK_CUDA)
    PyErr_Format(PyExc_ValueError, "%s[%zd] is on %S, but A[0] is on cuda:%d", argument, index,
                 device, reader->device_id);
  else
    PyErr_Format(PyExc_ValueError, "%s[%zd] is on %S; covey runs on the CPU and on NVIDIA GPUs",
                 argument, index, device);
  Py_DECREF(device);
  return false;
}

bool tensor_read(tensor_reader *reader, PyObject *tensor, const char *argument, Py_ssize_t index,
                 matrix *result) {
  dlpack_tensor view;
  if (!is_ordinary(reader, tensor, &view, result) &&
      !inspect(reader, tensor, argument, index, &view, result))
    return false;
  if (!reader->device_type && (view.device_type == DLPACK_CPU || view.device_type == DLPACK_CUDA)) {
    reader->device_type = view.device_type;
    reader->device_id = view.device_id;
  }
  if (view.device_type == reader->device_type && view.device_id == reader->device_id) return true;
  return refuse_device(reader, tensor, argument, index);
}
