#include "arrays.h"

#include "imports.h"

numpy_public numpy;

bool numpy_load(void) {
  if (numpy.array_type) return true;
  numpy_public found = {0};
  const wanted_name wanted[] = {
      {"ARRAY_TYPE", &found.array_type}, {"DTYPES", &found.dtypes},         {"empty", &found.empty},
      {"in_memory", &found.in_memory},   {"dtype_code", &found.dtype_code}, {0},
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

/* NumPy puts a character before the letter if the array is misaligned or byte-swapped. */
static covey_dtype dtype_of(const char *format) {
  switch (format[0]) {
  case 'e': return COVEY_F16;
  case 'f': return COVEY_F32;
  case 'd': return COVEY_F64;
  default: return COVEY_DTYPE_DEFAULT;
  }
}

bool array_is_ordinary(PyObject *array, bool is_written, matrix *result) {
  if ((PyObject *)Py_TYPE(array) != numpy.array_type) return false;
  Py_buffer view;
  if (PyObject_GetBuffer(array, &view, is_written ? PyBUF_RECORDS : PyBUF_RECORDS_RO) != 0) {
    PyErr_Clear();
    return false;
  }
  *result = matrix_from(view.buf, view.ndim, view.shape, view.strides, dtype_of(view.format));
  PyBuffer_Release(&view); /* The memory stays for as long as the call holds the array. */
  result->row_stride /= dtype_size(result->dtype);
  result->col_stride /= dtype_size(result->dtype);
  return result->dtype != COVEY_DTYPE_DEFAULT;
}

static PyObject *array_create(covey_gemm_problem *problem, covey_dtype dtype) {
  PyObject *array =
      PyObject_CallFunction(numpy.empty, "(LL)O", (long long)problem->m, (long long)problem->n,
                            PyTuple_GetItem(numpy.dtypes, dtype));
  Py_buffer view;
  if (!array || PyObject_GetBuffer(array, &view, PyBUF_WRITABLE) != 0) {
    Py_XDECREF(array);
    return NULL;
  }
  problem->d = (covey_output){view.buf, problem->n, 1};
  PyBuffer_Release(&view);
  return array;
}

PyObject *arrays_create(covey_gemm_problem *problems, Py_ssize_t count, covey_dtype dtype) {
  PyObject *list = PyList_New(count);
  for (Py_ssize_t i = 0; list && i < count; i++) {
    PyObject *array = array_create(&problems[i], dtype);
    if (!array || PyList_SetItem(list, i, array) != 0) Py_CLEAR(list);
  }
  return list;
}
