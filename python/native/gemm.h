/* The two calls on a list of products. Both take the values that arguments_parse lists. */
#ifndef COVEY_PYTHON_GEMM_H
#define COVEY_PYTHON_GEMM_H

#include <Python.h>

PyObject *python_gemm(PyObject *module, PyObject *const *values, Py_ssize_t value_count);
PyObject *python_explain(PyObject *module, PyObject *const *values, Py_ssize_t value_count);

#endif
