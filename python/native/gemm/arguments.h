/* The arguments of gemm, explain and plan, checked for their kind and length. */
#ifndef COVEY_PYTHON_GEMM_ARGUMENTS_H
#define COVEY_PYTHON_GEMM_ARGUMENTS_H

#include "native/core/arguments.h"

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
  VALUE_SHARE_STORAGE,
  VALUE_COUNT,
  /* covey's own Python code may add these two. */
  VALUE_FLAGS = VALUE_COUNT,
  VALUE_BY_COLUMNS,
  VALUE_COUNT_WITH_FLAGS
};

enum {
  FLAG_TRANSPOSE_A = 1,
  FLAG_TRANSPOSE_B = 2,
  FLAG_TRUE_F32 = 4, /* Whatever torch's setting. */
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
  bool shares_storage;
  long flags;
  PyObject *by_columns; /* Null, or a tuple that is True where a new output is column-major. */
} gemm_arguments;

/* Release after a failure too. */
bool gemm_arguments_parse(PyObject *const *values, Py_ssize_t value_count,
                          gemm_arguments *arguments);
void gemm_arguments_release(gemm_arguments *arguments);

static inline double factor_at(const factor *given, Py_ssize_t index) {
  return given->each ? given->each[index] : given->shared;
}

#endif
