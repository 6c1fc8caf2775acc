#include "native/core/arrays.h"

#include "native/core/dtypes.h"
#include "native/core/imports.h"

numpy_public numpy;

bool numpy_load(void) {
  if (numpy.array_type) return true;
  numpy_public found = {0};
  const wanted_name wanted[] = {
      {"ARRAY_TYPE", &found.array_type},
      {"DTYPES", &found.dtypes},
      {"empty", &found.empty},
      {"in_memory", &found.in_memory},
      {"integers_in_memory", &found.integers_in_memory},
      {"dtype_code", &found.dtype_code},
      {0},
  };
  if (!import_names("covey._numpy", wanted)) return false;
  numpy = found;
  return true;
}

bool numpy_parse_dtype(PyObject *object, covey_dtype *dtype) {
  PyObject *code = PyObject_CallFunctionObjArgs(numpy.dtype_code, object, NULL);
  if (!code) return false;
  *dtype = (covey_dtype)PyLong_AsLong(code);
  Py_DECREF(code);
  return true;
}

static matrix matrix_of(const Py_buffer *view) {
  matrix x = matrix_from(view->buf, view->ndim, view->shape, view->strides,
                         dtype_from_buffer(view->format));
  const int64_t size = view->itemsize ? view->itemsize : 1;
  x.member_stride /= size;
  x.group_stride /= size;
  x.row_stride /= size;
  x.col_stride /= size;
  return x;
}

bool array_is_ordinary(PyObject *array, bool is_written, matrix *result) {
  if ((PyObject *)Py_TYPE(array) != numpy.array_type) return false;
  Py_buffer view;
  if (PyObject_GetBuffer(array, &view, is_written ? PyBUF_RECORDS : PyBUF_RECORDS_RO) != 0) {
    PyErr_Clear();
    return false;
  }
  *result = matrix_of(&view);
  PyBuffer_Release(&view); /* The memory stays for as long as the call holds the array. */
  return result->dtype != COVEY_DTYPE_DEFAULT;
}

bool array_read(PyObject *array, matrix *result, covey_index_type *type) {
  Py_buffer view;
  if (PyObject_GetBuffer(array, &view, PyBUF_RECORDS_RO) != 0) return false;
  *result = matrix_of(&view);
  if (type) *type = view.itemsize == 8 ? COVEY_INT64 : COVEY_INT32;
  PyBuffer_Release(&view);
  return true;
}

/* Passes on a new array, or a null, and finds its address. */
static PyObject *located(PyObject *array, void **data) {
  Py_buffer view;
  if (!array || PyObject_GetBuffer(array, &view, PyBUF_WRITABLE) != 0) {
    Py_XDECREF(array);
    return NULL;
  }
  *data = view.buf;
  PyBuffer_Release(&view);
  return array;
}

PyObject *array_create(matrix *d) {
  const dimensions wanted = matrix_dimensions(d);
  return located(PyObject_CallFunction(numpy.empty, "NO", dimensions_tuple(wanted.shape, d->ndim),
                                       PyTuple_GetItem(numpy.dtypes, d->dtype)),
                 &d->data);
}

PyObject *array_create_indices(int64_t length, int32_t **data) {
  void *address = NULL;
  PyObject *array =
      located(PyObject_CallFunction(numpy.empty, "Ls", (long long)length, "int32"), &address);
  *data = address;
  return array;
}

PyObject *arrays_create(covey_gemm_problem *problems, Py_ssize_t count, covey_dtype dtype) {
  PyObject *list = PyList_New(count);
  for (Py_ssize_t i = 0; list && i < count; i++) {
    matrix d = {.rows = problems[i].m, .columns = problems[i].n, .ndim = 2, .dtype = dtype};
    PyObject *array = array_create(&d);
    problems[i].d = (covey_output){d.data, d.columns, 1};
    if (!array || PyList_SetItem(list, i, array) != 0) Py_CLEAR(list);
  }
  return list;
}

PyObject *arrays_create_as(matrix *layouts, Py_ssize_t count) {
  PyObject *list = PyList_New(count);
  for (Py_ssize_t i = 0; list && i < count; i++) {
    PyObject *array = array_create(&layouts[i]);
    if (!array || PyList_SetItem(list, i, array) != 0) Py_CLEAR(list);
  }
  return list;
}
