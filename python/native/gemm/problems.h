/* The rule for shapes and dtypes: turns gemm's arguments into the C library's records. */
#ifndef COVEY_PYTHON_PROBLEMS_H
#define COVEY_PYTHON_PROBLEMS_H

#include "native/core/tensors.h"
#include "native/gemm/arguments.h"

/* Fills the options and arguments->count problems. Without `out`, each d is left null. */
bool problems_fill(const gemm_arguments *arguments, tensor_reader *reader,
                   covey_gemm_options *options, covey_gemm_problem *problems);

/* Checks that inputs of `dtype` can give `out_dtype`, which errors call `source`. `dtypes` has the
 * objects that they show. */
bool check_out_dtype(PyObject *dtypes, const char *source, covey_dtype out_dtype,
                     covey_dtype dtype);

#endif
