#include "arguments.h"

#include <string.h>

bool refuse_type(const char *name, Py_ssize_t index, const char *wanted, PyObject *value) {
  PyObject *type_name = PyType_GetName(Py_TYPE(value));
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

bool arguments_parse_switch(PyObject *value, const char *name, bool *is_on) {
  *is_on = value == Py_True;
  return *is_on || value == Py_False || refuse_type(name, -1, "a bool", value);
}

bool arguments_snapshot(PyObject *value, const char *name, const char *first_name, Py_ssize_t count,
                        PyObject **tuple) {
  if (!is_list(value)) return refuse_type(name, -1, "a list or tuple of tensors", value);
  *tuple = PySequence_Tuple(value);
  if (!*tuple) return false;
  const Py_ssize_t length = PyTuple_Size(*tuple);
  if (count < 0 || length == count) return true;
  PyErr_Format(PyExc_ValueError, "%s has length %zd, but %s has length %zd", name, length,
               first_name, count);
  return false;
}

static bool snapshot(PyObject *value, const char *name, Py_ssize_t count, PyObject **tuple) {
  return arguments_snapshot(value, name, "A", count, tuple);
}

static bool snapshot_if_given(PyObject *value, const char *name, Py_ssize_t count,
                              PyObject **tuple) {
  return value == Py_None || snapshot(value, name, count, tuple);
}

/* The classes of the numbers module take in NumPy's scalars and leave out tensors, whose conversion
 * would wait for the GPU and drop a gradient. */
bool arguments_check_number(PyObject *value, const char *class_name, const char *name,
                            Py_ssize_t index, const char *wanted) {
  if (PyLong_Check(value)) return true;
  PyObject *numbers = PyImport_ImportModule("numbers");
  PyObject *kind = numbers ? PyObject_GetAttrString(numbers, class_name) : NULL;
  const int is_of_kind = kind ? PyObject_IsInstance(value, kind) : -1;
  Py_XDECREF(kind);
  Py_XDECREF(numbers);
  return is_of_kind == 0 ? refuse_type(name, index, wanted, value) : is_of_kind == 1;
}

bool arguments_parse_real(PyObject *value, const char *name, Py_ssize_t index, const char *wanted,
                          double *number) {
  if (!PyFloat_Check(value) && !arguments_check_number(value, "Real", name, index, wanted))
    return false;
  *number = PyFloat_AsDouble(value);
  if (*number != -1.0 || !PyErr_Occurred()) return true;
  if (PyErr_ExceptionMatches(PyExc_OverflowError)) {
    if (index < 0)
      PyErr_Format(PyExc_ValueError, "%s is too large for a float", name);
    else
      PyErr_Format(PyExc_ValueError, "%s[%zd] is too large for a float", name, index);
  }
  return false;
}

static bool parse_factor(PyObject *value, const char *name, Py_ssize_t count, factor *result) {
  if (!is_list(value))
    return arguments_parse_real(value, name, -1, "a real number or a list of them",
                                &result->shared);
  result->each = PyMem_Malloc((size_t)count * sizeof *result->each);
  if (!result->each) {
    PyErr_NoMemory();
    return false;
  }
  PyObject *tuple = NULL;
  bool ok = snapshot(value, name, count, &tuple);
  for (Py_ssize_t i = 0; ok && i < count; i++)
    ok =
        arguments_parse_real(PyTuple_GetItem(tuple, i), name, i, "a real number", &result->each[i]);
  Py_XDECREF(tuple);
  return ok;
}

static bool parse_beta(PyObject *value, gemm_arguments *arguments) {
  if (value == Py_None) {
    arguments->beta.shared = 1;
    return true;
  }
  if (!parse_factor(value, "beta", arguments->count, &arguments->beta)) return false;
  /* Such a caller most likely expects `out` to be added to. */
  for (Py_ssize_t i = 0; !arguments->c && i < arguments->count; i++) {
    if (factor_at(&arguments->beta, i) != 0) {
      PyErr_Format(PyExc_ValueError, "beta is %R, but there is no C; to accumulate, pass C=out",
                   value);
      return false;
    }
  }
  return true;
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

static bool parse_flags(PyObject *const *values, gemm_arguments *arguments) {
  arguments->flags = PyLong_AsLong(values[VALUE_FLAGS]);
  return !PyErr_Occurred() && snapshot_if_given(values[VALUE_BY_COLUMNS], "by_columns",
                                                arguments->count, &arguments->by_columns);
}

bool arguments_parse(PyObject *const *values, Py_ssize_t value_count, gemm_arguments *arguments) {
  *arguments = (gemm_arguments){0};
  if (value_count != VALUE_COUNT_WITH_FLAGS && !arguments_check_count(value_count, VALUE_COUNT))
    return false;
  if (!snapshot(values[VALUE_A], "A", -1, &arguments->a)) return false;
  const Py_ssize_t count = arguments->count = PyTuple_Size(arguments->a);
  if (values[VALUE_OUT_DTYPE] != Py_None) arguments->out_dtype = values[VALUE_OUT_DTYPE];
  return snapshot(values[VALUE_B], "B", count, &arguments->b) &&
         snapshot_if_given(values[VALUE_C], "C", count, &arguments->c) &&
         snapshot_if_given(values[VALUE_BIAS], "bias", count, &arguments->bias) &&
         snapshot_if_given(values[VALUE_OUT], "out", count, &arguments->out) &&
         parse_factor(values[VALUE_ALPHA], "alpha", count, &arguments->alpha) &&
         parse_beta(values[VALUE_BETA], arguments) &&
         arguments_parse_kernel(values[VALUE_KERNEL], &arguments->kernel) &&
         (value_count == VALUE_COUNT || parse_flags(values, arguments));
}

void arguments_release(gemm_arguments *arguments) {
  Py_XDECREF(arguments->a);
  Py_XDECREF(arguments->b);
  Py_XDECREF(arguments->c);
  Py_XDECREF(arguments->bias);
  Py_XDECREF(arguments->out);
  Py_XDECREF(arguments->by_columns);
  PyMem_Free(arguments->alpha.each);
  PyMem_Free(arguments->beta.each);
}
