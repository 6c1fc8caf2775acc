/* NumPy arrays, which come through the buffer protocol. Nothing here needs torch. */
#ifndef COVEY_PYTHON_ARRAYS_H
#define COVEY_PYTHON_ARRAYS_H

#include <Python.h>
#include <stdbool.h>

#include "native/core/matrix.h"

/* The objects of covey/_numpy.py, held for the life of the process. */
typedef struct numpy_public {
  PyObject *array_type, *dtypes, *empty, *in_memory, *integers_in_memory, *dtype_code;
} numpy_public;

extern numpy_public numpy;

/* Imports NumPy, the first time. Call it before using anything else here. */
bool numpy_load(void);

bool numpy_parse_dtype(PyObject *object, covey_dtype *dtype);

/* Fills `result` if this is a plain array that the library can use where it lies. */
bool array_is_ordinary(PyObject *array, bool is_written, matrix *result);

/* For an array that the slow path has found usable. `type` is null unless it holds integers. */
bool array_read(PyObject *array, matrix *result, covey_index_type *type);

/* As output_create. */
PyObject *array_create(matrix *d);

/* As output_create_indices. */
PyObject *array_create_indices(int64_t length, int32_t **data);

/* As outputs_create. */
PyObject *arrays_create(covey_gemm_problem *problems, Py_ssize_t count, covey_dtype dtype);

/* As outputs_create_as. */
PyObject *arrays_create_as(matrix *layouts, Py_ssize_t count);

#endif
