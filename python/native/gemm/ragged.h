/* The calls on a ragged product, as gemm.h has them for lists. _native.pyi lists their values. */
#ifndef COVEY_PYTHON_RAGGED_H
#define COVEY_PYTHON_RAGGED_H

#include <Python.h>

PyObject *python_grouped_mm(PyObject *module, PyObject *const *values, Py_ssize_t value_count);
PyObject *python_compute_ragged(PyObject *module, PyObject *const *values, Py_ssize_t value_count);
PyObject *python_check_ragged(PyObject *module, PyObject *const *values, Py_ssize_t value_count);

#endif
