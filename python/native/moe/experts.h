/* The calls on an expert layer and on its routing. _native.pyi lists their values. */
#ifndef COVEY_PYTHON_EXPERTS_H
#define COVEY_PYTHON_EXPERTS_H

#include <Python.h>

PyObject *python_experts(PyObject *module, PyObject *const *values, Py_ssize_t value_count);
PyObject *python_verify_experts(PyObject *module, PyObject *const *values, Py_ssize_t value_count);
PyObject *python_compute_experts(PyObject *module, PyObject *const *values, Py_ssize_t value_count);
PyObject *python_check_experts(PyObject *module, PyObject *const *values, Py_ssize_t value_count);

PyObject *python_route(PyObject *module, PyObject *const *values, Py_ssize_t value_count);
PyObject *python_compute_route(PyObject *module, PyObject *const *values, Py_ssize_t value_count);
PyObject *python_check_route(PyObject *module, PyObject *const *values, Py_ssize_t value_count);

#endif
