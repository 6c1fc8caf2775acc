#include "native/gemm/arguments.h"

static bool snapshot(PyObject *value, const char *name, Py_ssize_t count, PyObject **tuple) {
  return arguments_snapshot(value, name, "A", count, tuple);
}

static bool snapshot_if_given(PyObject *value, const char *name, Py_ssize_t count,
                              PyObject **tuple) {
  return value == Py_None || snapshot(value, name, count, tuple);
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

static bool parse_flags(PyObject *const *values, gemm_arguments *arguments) {
  arguments->flags = PyLong_AsLong(values[VALUE_FLAGS]);
  return !PyErr_Occurred() && snapshot_if_given(values[VALUE_BY_COLUMNS], "by_columns",
                                                arguments->count, &arguments->by_columns);
}

bool gemm_arguments_parse(PyObject *const *values, Py_ssize_t value_count,
                          gemm_arguments *arguments) {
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
         arguments_parse_switch(values[VALUE_SHARE_STORAGE], "share_storage",
                                &arguments->shares_storage) &&
         (value_count == VALUE_COUNT || parse_flags(values, arguments));
}

void gemm_arguments_release(gemm_arguments *arguments) {
  Py_XDECREF(arguments->a);
  Py_XDECREF(arguments->b);
  Py_XDECREF(arguments->c);
  Py_XDECREF(arguments->bias);
  Py_XDECREF(arguments->out);
  Py_XDECREF(arguments->by_columns);
  PyMem_Free(arguments->alpha.each);
  PyMem_Free(arguments->beta.each);
}
