/* The rule for shapes and dtypes: turns an expert layer's arguments into the C library's records.
 */
#ifndef COVEY_PYTHON_EXPERTS_PROBLEM_H
#define COVEY_PYTHON_EXPERTS_PROBLEM_H

#include "native/core/tensors.h"

/* All that the layer, its halves and their backward passes take, in the order of reading. */
typedef enum layer_value {
  LAYER_HIDDEN,
  LAYER_INDEX,
  LAYER_WEIGHTS,
  LAYER_GATE_UP,
  LAYER_DOWN,
  LAYER_GATE_UP_BIAS,
  LAYER_DOWN_BIAS,
  LAYER_PROJECTED,
  LAYER_D_OUT,
  LAYER_D_PROJECTED,
  LAYER_D_HIDDEN,
  LAYER_D_WEIGHTS,
  LAYER_D_GATE_UP,
  LAYER_D_DOWN,
  LAYER_D_GATE_UP_BIAS,
  LAYER_D_DOWN_BIAS,
  LAYER_TENSOR_COUNT,
  LAYER_ACTIVATION = LAYER_TENSOR_COUNT,
  LAYER_GATING,
  LAYER_TRANSPOSED,
  LAYER_VALUE_COUNT
} layer_value;

typedef struct experts_call {
  PyObject *given[LAYER_VALUE_COUNT]; /* Borrowed. Null where the call has no such value. */
  tensor_reader reader;
  bool has_function; /* The activation is the caller's own. */
  covey_experts_options options;
  covey_experts_problem problem;
  covey_experts_gradients gradients;
} experts_call;

/* Opens the reader, and fills the records from what is given. New outputs are left to be set. */
bool experts_problem_fill(experts_call *call, tensor_use use);

/* Fills all but `experts` from a 1-D or 2-D index, and applies the limits on choices. */
bool choices_fill(const matrix *index, covey_index_type type, covey_choices *choices);

#endif
