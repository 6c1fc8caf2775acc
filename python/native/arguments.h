/* The arguments of gemm, explain and plan, checked for their kind and length. */
#ifndef COVEY_PYTHON_ARGUMENTS_H
#define COVEY_PYTHON_ARGUMENTS_H

#include "torch_public.h"

/* The order in which Python passes them. */
enum {
  VALUE_A,
  VALUE_B,
  VALUE_C,
  VALUE_ALPHA,
  VALUE_BETA,
  VALUE_BIAS,
  VALUE_OUT,
  VALUE_OUT_DTYPE,
  VALUE_KERNEL,
  VALUE_COUNT,
  /* covey's own Python code may add these two. */
  VALUE_FLAGS = VALUE_COUNT,
  VALUE_BY_COLUMNS,
  VALUE_COUNT_WITH_FLAGS
};

enum {
  FLAG_TRANSPOSE_A = 1,
  FLAG_TRANSPOSE_B = 2,
  FLAG_SEPARATE_OUTPUTS = 4, /* No two share an allocation. */
  FLAG_TRUE_F32 = 8,         /* Whatever torch's setting. */
};

/* alpha or beta. */
typedef struct factor {
  double shared;
  double *each; /* One per problem, or null. */
} factor;

typedef struct gemm_arguments {
  Py_ssize_t count;
  /* Tuples, so that the tensors stay alive whatever happens to the caller's lists meanwhile.
   * Null where the argument was None. */
  PyObject *a, *b, *c, *bias, *out;
  factor alpha, beta;
  PyObject *out_dtype; /* Borrowed, and not yet checked. Null if not given. */
  const char *kernel;
  long flags;
  PyObject *by_columns; /* Null, or a tuple that is True where a new output is column-major. */
} gemm_arguments;

/* Release after a failure too. */
bool arguments_parse(PyObject *const *values, Py_ssize_t value_count, gemm_arguments *arguments);
void arguments_release(gemm_arguments *arguments);

/* Raises TypeError. A negative index means the argument as a whole. */
bool refuse_type(const char *name, Py_ssize_t index, const char *wanted, PyObject *value);

bool arguments_check_count(Py_ssize_t value_count, Py_ssize_t wanted);
bool arguments_parse_switch(PyObject *value, const char *name, bool *is_on);

static inline bool is_list(PyObject *value) { return PyList_Check(value) || PyTuple_Check(value); }

/* A new tuple of a list that is as long as the first one; a negative count allows any length.
 * Release it after a failure too. */
bool arguments_snapshot(PyObject *value, const char *name, const char *first_name, Py_ssize_t count,
                        PyObject **tuple);

/* `class_name` is "Integral" or "Real". `wanted` is for refuse_type. */
bool arguments_check_number(PyObject *value, const char *class_name, const char *name,
                            Py_ssize_t index, const char *wanted);
bool arguments_parse_real(PyObject *value, const char *name, Py_ssize_t index, const char *wanted,
                          double *number);

/* Leaves *kernel alone for None. The string lives as long as `value`. */
bool arguments_parse_kernel(PyObject *value, const char **kernel);

static inline double factor_at(const factor *given, Py_ssize_t index) {
  return given->each ? given->each[index] : given->shared;
}

#endif
