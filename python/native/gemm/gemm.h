/* The calls on a list of products. Each takes the values that arguments_parse lists. */
#ifndef COVEY_PYTHON_GEMM_H
#define COVEY_PYTHON_GEMM_H

#include <Python.h>

/* None, with nothing done, if the call needs Python's help, as in covey/_dispatch.py. */
PyObject *python_gemm(PyObject *module, PyObject *const *values, Py_ssize_t value_count);

/* The same below autograd, autocast and modes, which it ignores. */
PyObject *python_compute(PyObject *module, PyObject *const *values, Py_ssize_t value_count);

/* Checks descriptions of tensors as gemm checks tensors, and returns the outputs' dtype. */
PyObject *python_check(PyObject *module, PyObject *const *values, Py_ssize_t value_count);

PyObject *python_explain(PyObject *module, PyObject *const *values, Py_ssize_t value_count);

#endif
