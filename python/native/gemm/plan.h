/* covey.Plan. */
#ifndef COVEY_PYTHON_PLAN_H
#define COVEY_PYTHON_PLAN_H

#include <Python.h>

/* Makes the type, once. Borrowed. */
PyObject *plan_type(void);

/* Takes the values that arguments_parse lists. */
PyObject *python_plan(PyObject *module, PyObject *const *values, Py_ssize_t value_count);

#endif
