/* Reads the arguments that are no tensors: lists, numbers, switches and names. */
#ifndef COVEY_PYTHON_ARGUMENTS_H
#define COVEY_PYTHON_ARGUMENTS_H

#include "native/core/torch_public.h"

/* Raises TypeError. A negative index means the argument as a whole. */
bool refuse_type(const char *name, Py_ssize_t index, const char *wanted, PyObject *value);

bool arguments_check_count(Py_ssize_t value_count, Py_ssize_t wanted);

/* An operation's options come first, as one tuple of `count` values. They are borrowed from it. */
bool arguments_read_options(PyObject *tuple, Py_ssize_t count, PyObject **options);

bool arguments_parse_switch(PyObject *value, const char *name, bool *is_on);

static inline bool is_list(PyObject *value) { return PyList_Check(value) || PyTuple_Check(value); }

/* A new tuple of a list, tuple or ParameterList that is as long as the first one; a negative count
 * allows any length. Release it after a failure too. */
bool arguments_snapshot(PyObject *value, const char *name, const char *first_name, Py_ssize_t count,
                        PyObject **tuple);

/* `class_name` is "Integral" or "Real". `wanted` is for refuse_type. */
bool arguments_check_number(PyObject *value, const char *class_name, const char *name,
                            Py_ssize_t index, const char *wanted);

/* These two also take a number that torch is tracing, and give the value that it has meanwhile.
 * An integer saturates. */
bool arguments_parse_integer(PyObject *value, const char *name, Py_ssize_t index,
                             Py_ssize_t *number);
bool arguments_parse_real(PyObject *value, const char *name, Py_ssize_t index, const char *wanted,
                          double *number);

/* Leaves *kernel alone for None. The string lives as long as `value`. */
bool arguments_parse_kernel(PyObject *value, const char **kernel);

#endif
