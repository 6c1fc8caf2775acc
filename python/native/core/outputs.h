/* Makes torch's tensors for a call that was given no outputs. A GPU must have its context already:
 * see check_device_usable. */
#ifndef COVEY_PYTHON_OUTPUTS_H
#define COVEY_PYTHON_OUTPUTS_H

#include "native/core/matrix.h"
#include "native/core/torch_public.h"

typedef struct output_form {
  covey_dtype dtype;
  int gpu;              /* Negative for the CPU. */
  bool shares_storage;  /* Small outputs are cut from one allocation. */
  PyObject *by_columns; /* Null, or a tuple that is True where an output is column-major. */
} output_form;

/* Returns a new list of uninitialised m by n tensors, and points each problem's d at its own. */
PyObject *outputs_create(covey_gemm_problem *problems, Py_ssize_t count, output_form form);

/* The same for contiguous layouts of the form's dtype, whose data it sets. */
PyObject *outputs_create_as(matrix *layouts, Py_ssize_t count, output_form form);

/* Returns one uninitialised tensor, as `d` describes it, and sets d->data. */
PyObject *output_create(matrix *d, int gpu);

/* The same for a vector of int32. */
PyObject *output_create_indices(int64_t length, int gpu, int32_t **data);

#endif
