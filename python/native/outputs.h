/* Makes the outputs of a call that was given none. */
#ifndef COVEY_PYTHON_OUTPUTS_H
#define COVEY_PYTHON_OUTPUTS_H

#include "torch_public.h"

/* Returns a new list of uninitialised m by n tensors, and points each problem's d at its own.
 * A negative `gpu` means the CPU. */
PyObject *outputs_create(covey_gemm_problem *problems, Py_ssize_t count, covey_dtype dtype,
                         int gpu);

#endif
