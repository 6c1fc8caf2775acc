/* Device tables. covey/_table.py checks the tensors, and passes their addresses. */
#ifndef COVEY_PYTHON_TABLE_H
#define COVEY_PYTHON_TABLE_H

#include <Python.h>
#include <stdbool.h>

/* Adds RECORD_WORDS, and RECORD_OFFSETS: a dict from each field's name to its word. */
bool table_add_layout(PyObject *module);

PyObject *python_gemm_table(PyObject *module, PyObject *values);

#endif
