/* The rule for shapes and dtypes: turns q, k, v and out into the C library's record. */
#ifndef COVEY_PYTHON_ATTENTION_PROBLEM_H
#define COVEY_PYTHON_ATTENTION_PROBLEM_H

#include "native/attention/arguments.h"

/* Borrowed objects. out is null if not given. */
typedef struct attention_operands {
  PyObject *q, *k, *v, *out;
  Py_ssize_t index; /* Or NOT_IN_A_LIST. */
} attention_operands;

/* Fills all of the problem but its outputs. *out becomes the given one; or else the layout of a new
 * one, with no memory yet. The reader is open. */
bool attention_problem_fill(attention_call *call, attention_operands given,
                            covey_attention_problem *problem, matrix *out);

static inline matrix attention_lse_layout(const attention_call *call,
                                          const covey_attention_problem *problem) {
  const covey_dtype dtype = call->options.dtype == COVEY_F64 ? COVEY_F64 : COVEY_F32;
  return matrix_contiguous(2, 1, problem->heads, problem->queries, dtype);
}

static inline covey_heads_input heads_input_of(const matrix *x) {
  return (covey_heads_input){x->data, x->group_stride, x->row_stride, x->col_stride};
}

static inline covey_heads_output heads_output_of(const matrix *x) {
  return (covey_heads_output){x->data, x->group_stride, x->row_stride, x->col_stride};
}

/* An lse that is not wanted has no data. */
static inline void attention_set_outputs(covey_attention_problem *problem, const matrix *out,
                                         const matrix *lse) {
  problem->out = heads_output_of(out);
  problem->lse = (covey_output){lse->data, lse->row_stride, lse->col_stride};
}

#endif
