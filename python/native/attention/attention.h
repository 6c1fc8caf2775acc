/* The calls on attention, as gemm.h has them for products. _native.pyi lists their values. */
#ifndef COVEY_PYTHON_ATTENTION_H
#define COVEY_PYTHON_ATTENTION_H

#include <Python.h>

PyObject *python_attention(PyObject *module, PyObject *const *values, Py_ssize_t value_count);
PyObject *python_compute_attention(PyObject *module, PyObject *const *values,
                                   Py_ssize_t value_count);
PyObject *python_check_attention(PyObject *module, PyObject *const *values, Py_ssize_t value_count);
PyObject *python_attention_gradients(PyObject *module, PyObject *const *values,
                                     Py_ssize_t value_count);

PyObject *python_varlen_attention(PyObject *module, PyObject *const *values,
                                  Py_ssize_t value_count);
PyObject *python_compute_varlen(PyObject *module, PyObject *const *values, Py_ssize_t value_count);
PyObject *python_check_varlen(PyObject *module, PyObject *const *values, Py_ssize_t value_count);
PyObject *python_varlen_gradients(PyObject *module, PyObject *const *values,
                                  Py_ssize_t value_count);

#endif
