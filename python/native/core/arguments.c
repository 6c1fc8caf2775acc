#include "native/core/arguments.h"

#include <string.h>

/* NumPy calls its own bool "bool" too. */
static PyObject *type_name_of(PyObject *value) {
  PyObject *name = PyType_GetName(Py_TYPE(value));
  if (!name || PyBool_Check(value) || PyUnicode_CompareWithASCIIString(name, "bool") != 0)
    return name;
  Py_DECREF(name);
  return PyUnicode_FromString("numpy.bool");
}

bool refuse_type(const char *name, Py_ssize_t index, const char *wanted, PyObject *value) {
  PyObject *type_name = type_name_of(value);
  if (!type_name) return false;
  if (index < 0)
    PyErr_Format(PyExc_TypeError, "%s must be %s, not %U", name, wanted, type_name);
  else
    PyErr_Format(PyExc_TypeError, "%s[%zd] must be %s, not %U", name, index, wanted, type_name);
  Py_DECREF(type_name);
  return false;
}

bool arguments_check_count(Py_ssize_t value_count, Py_ssize_t wanted) {
  if (value_count == wanted) return true;
  PyErr_Format(PyExc_TypeError, "expected %zd arguments, got %zd", wanted, value_count);
  return false;
}

bool arguments_read_options(PyObject *tuple, Py_ssize_t count, PyObject **options) {
  if (!PyTuple_CheckExact(tuple) || Py_SIZE(tuple) != count) {
    PyErr_Format(PyExc_TypeError, "expected a tuple of %zd options", count);
    return false;
  }
  for (Py_ssize_t i = 0; i < count; i++) options[i] = PyTuple_GetItem(tuple, i);
  return true;
}

bool arguments_parse_switch(PyObject *value, const char *name, bool *is_on) {
  *is_on = value == Py_True;
  return *is_on || value == Py_False || refuse_type(name, -1, "a bool", value);
}

static bool check_other_list(PyObject *value, const char *name) {
  if (torch_is_imported() && !torch_load()) return false;
  const int is_taken = torch.list_types ? PyObject_IsInstance(value, torch.list_types) : 0;
  return is_taken == 0 ? refuse_type(name, -1, "a list or tuple of tensors", value) : is_taken == 1;
}

bool arguments_snapshot(PyObject *value, const char *name, const char *first_name, Py_ssize_t count,
                        PyObject **tuple) {
  if (!is_list(value) && !check_other_list(value, name)) return false;
  *tuple = PySequence_Tuple(value);
  if (!*tuple) return false;
  const Py_ssize_t length = PyTuple_Size(*tuple);
  if (count < 0 || length == count) return true;
  PyErr_Format(PyExc_ValueError, "%s has length %zd, but %s has length %zd", name, length,
               first_name, count);
  return false;
}

/* 1, 0, or -1 for an error. The classes of the numbers module take in NumPy's scalars and leave out
 * tensors, whose conversion would wait for the GPU and drop a gradient. */
static int is_number(PyObject *value, const char *class_name) {
  if (PyLong_Check(value)) return 1;
  PyObject *numbers = PyImport_ImportModule("numbers");
  PyObject *kind = numbers ? PyObject_GetAttrString(numbers, class_name) : NULL;
  const int is_of_kind = kind ? PyObject_IsInstance(value, kind) : -1;
  Py_XDECREF(kind);
  Py_XDECREF(numbers);
  return is_of_kind;
}

bool arguments_check_number(PyObject *value, const char *class_name, const char *name,
                            Py_ssize_t index, const char *wanted) {
  const int is_of_kind = is_number(value, class_name);
  return is_of_kind == 0 ? refuse_type(name, index, wanted, value) : is_of_kind == 1;
}

/* A new reference to the value, or to its example if it is traced. A tracer makes a call hand over,
 * so an example is only ever checked. */
static PyObject *number_or_example(PyObject *value, const char *class_name, const char *name,
                                   Py_ssize_t index, const char *wanted) {
  const int is_of_kind = is_number(value, class_name);
  if (is_of_kind != 0) return is_of_kind == 1 ? Py_NewRef(value) : NULL;
  if (torch_is_imported() && !torch_load()) return NULL;
  PyObject *example = torch.example_of ? PyObject_CallFunctionObjArgs(torch.example_of, value, NULL)
                                       : Py_NewRef(value);
  if (example && !arguments_check_number(example, class_name, name, index, wanted))
    Py_CLEAR(example);
  return example;
}

bool arguments_parse_integer(PyObject *value, const char *name, Py_ssize_t index,
                             Py_ssize_t *number) {
  PyObject *integer = number_or_example(value, "Integral", name, index, "an int");
  if (!integer) return false;
  *number = PyNumber_AsSsize_t(integer, NULL);
  Py_DECREF(integer);
  return *number != -1 || !PyErr_Occurred();
}

bool arguments_parse_real(PyObject *value, const char *name, Py_ssize_t index, const char *wanted,
                          double *number) {
  if (PyFloat_Check(value)) {
    *number = PyFloat_AsDouble(value);
    return true;
  }
  PyObject *real = number_or_example(value, "Real", name, index, wanted);
  if (!real) return false;
  *number = PyFloat_AsDouble(real);
  Py_DECREF(real);
  if (*number != -1.0 || !PyErr_Occurred()) return true;
  if (PyErr_ExceptionMatches(PyExc_OverflowError)) {
    if (index < 0)
      PyErr_Format(PyExc_ValueError, "%s is too large for a float", name);
    else
      PyErr_Format(PyExc_ValueError, "%s[%zd] is too large for a float", name, index);
  }
  return false;
}

bool arguments_parse_kernel(PyObject *value, const char **kernel) {
  if (value == Py_None) return true;
  if (!PyUnicode_Check(value)) return refuse_type("kernel", -1, "a str or None", value);
  Py_ssize_t length = 0;
  *kernel = PyUnicode_AsUTF8AndSize(value, &length);
  if (!*kernel) return false;
  if (strlen(*kernel) == (size_t)length) return true;
  PyErr_Format(PyExc_ValueError, "kernel %R holds a null character", value);
  return false;
}
