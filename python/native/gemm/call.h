/* A list of products on its way from Python's arguments to the library. */
#ifndef COVEY_PYTHON_CALL_H
#define COVEY_PYTHON_CALL_H

#include "native/core/tensors.h"
#include "native/gemm/arguments.h"

typedef struct gemm_call {
  gemm_arguments arguments;
  tensor_reader reader;
  covey_gemm_options options;
  covey_gemm_problem *problems; /* Null for an empty list, as is the context. */
  covey_context *context;
  int gpu;           /* CUDA's number, or -1 for the CPU. */
  PyObject *outputs; /* A new list, of `out` or of new tensors. */
} gemm_call;

/* Both take the values of gemm_arguments_parse. Release after a failure too. */

/* Applies the rule for shapes and dtypes. */
bool call_check(PyObject *const *values, Py_ssize_t value_count, tensor_use use, gemm_call *call);

/* That, and all else up to the call into the library. */
bool call_prepare(PyObject *const *values, Py_ssize_t value_count, tensor_use use, gemm_call *call);

void call_release(gemm_call *call);

/* A new list of str. */
PyObject *list_of_names(const char *const *names, Py_ssize_t count);

#endif
