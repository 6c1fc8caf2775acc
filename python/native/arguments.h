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
  VALUE_COUNT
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
  covey_dtype out_dtype; /* Zero if not given. */
  const char *kernel;
} gemm_arguments;

/* Release after a failure too. */
bool arguments_parse(PyObject *const *values, Py_ssize_t value_count, gemm_arguments *arguments);
void arguments_release(gemm_arguments *arguments);

/* Leaves *kernel alone for None. The string lives as long as `value`. */
bool arguments_parse_kernel(PyObject *value, const char **kernel);

static inline double factor_at(const factor *given, Py_ssize_t index) {
  return given->each ? given->each[index] : given->shared;
}

#endif
