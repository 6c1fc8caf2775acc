/* The rule for shapes and dtypes: turns grouped_mm's arguments into the C library's record. */
#ifndef COVEY_PYTHON_RAGGED_PROBLEM_H
#define COVEY_PYTHON_RAGGED_PROBLEM_H

#include "native/core/tensors.h"

/* Borrowed objects. All but a and b are null if not given. */
typedef struct ragged_arguments {
  PyObject *a, *b, *offs, *bias, *out_dtype, *out;
  PyObject *c;   /* What is added to: out itself, or in a traced call out's earlier value. */
  bool true_f32; /* Whatever torch's setting. */
} ragged_arguments;

typedef struct ragged_call {
  ragged_arguments given;
  tensor_reader reader;
  covey_gemm_options options;
  covey_ragged_problem problem;
  matrix d; /* out; or else the layout of a new output, with no memory yet. */
} ragged_call;

/* Fills the options, d, and all of the problem but its D. The reader is open. */
bool ragged_problem_fill(ragged_call *call);

#endif
