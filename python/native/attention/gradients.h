/* What the backward pass of one attention takes and gives besides the forward pass's arguments. */
#ifndef COVEY_PYTHON_ATTENTION_GRADIENTS_H
#define COVEY_PYTHON_ATTENTION_GRADIENTS_H

#include "native/attention/problem.h"

/* Python passes these after all the values of a forward call whose out is the saved result. */
enum { BACKWARD_LSE, BACKWARD_D_OUT, BACKWARD_D_LSE, BACKWARD_COUNT };

enum { GRADIENT_COUNT = 3 }; /* Of q, k and v. */

/* Reads `given`, whose d_lse may be None, and completes a problem that is filled but for its
 * outputs. `layouts` become those of the gradients, with no memory yet. */
bool attention_gradients_fill(attention_call *call, PyObject *const given[BACKWARD_COUNT],
                              Py_ssize_t index, const matrix *out, covey_attention_problem *problem,
                              covey_attention_gradients *gradients, matrix layouts[GRADIENT_COUNT]);

static inline void attention_set_gradients(covey_attention_gradients *gradients,
                                           const matrix layouts[GRADIENT_COUNT]) {
  gradients->d_q = heads_output_of(&layouts[0]);
  gradients->d_k = heads_output_of(&layouts[1]);
  gradients->d_v = heads_output_of(&layouts[2]);
}

#endif
