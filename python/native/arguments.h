/* The arguments of gemm and explain, checked for their kind and length. */
#ifndef COVEY_PYTHON_ARGUMENTS_H
#define COVEY_PYTHON_ARGUMENTS_H

#include "torch_public.h"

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

/* `values` are A, B, C, alpha, beta, bias, out, out_dtype and kernel. Release after a failure too.
 */
bool arguments_parse(PyObject *const *values, Py_ssize_t value_count, gemm_arguments *arguments);
void arguments_release(gemm_arguments *arguments);

static inline double factor_at(const factor *given, Py_ssize_t index) {
  return given->each ? given->each[index] : given->shared;
}

#endif
