/* One call of attention, in any of its forms. A packed batch and a batch are each read as one
 * problem that is in no list. */
#ifndef COVEY_PYTHON_ATTENTION_CALL_H
#define COVEY_PYTHON_ATTENTION_CALL_H

#include "native/core/operands.h"

#include "attention/operands.h"

static const covey_operand_table *const table = &covey_attention_operands;

typedef enum attention_form { FORM_LIST, FORM_PACKED, FORM_BATCHED } attention_form;

/* What a pass may make and return: out, lse and its remainder, or d_q, d_k and d_v. Python makes
 * d_bias and d_sinks. */
enum { MOST_RESULTS = 3 };

ROW_FUNCTION int result_of(int pass, int at) {
  if (pass == COVEY_IS_BACKWARD) return COVEY_ATTENTION_D_Q + at;
  return at == 2 ? COVEY_ATTENTION_REMAINDER : COVEY_ATTENTION_OUT + at;
}

typedef struct attention_call {
  int pass; /* COVEY_IS_FORWARD or COVEY_IS_BACKWARD. */
  attention_form form;
  bool returns_lse, heads_first, shares_storage;
  bool is_paged; /* Of a packed batch. */
  bool is_saved; /* The results are for a backward pass. */
  covey_attention_options options;
  tensor_reader tensors;
  /* Null if not given. A list has its own references, to tuples that keep the members alive. The
   * other forms borrow the tensors themselves. */
  PyObject *given[COVEY_ATTENTION_OPERANDS];
  PyObject *seed; /* Borrowed, or null. */
  Py_ssize_t count;
  /* For each problem. */
  covey_attention_problem *problems;
  covey_attention_gradients *gradients;
  matrix *layouts; /* Those of all problems' first result, then of their second, and so on. */
  /* The record of the call's form, which holds its one problem. */
  covey_varlen_problem *packed;
  covey_batched_problem *batch;
} attention_call;

static inline bool heads_divide(int64_t heads, int64_t kv_heads) {
  if (heads == 0 || heads == UNKNOWN_SIDE || kv_heads == UNKNOWN_SIDE) return true;
  return kv_heads > 0 && heads % kv_heads == 0;
}

/* Whether a list's problems share one tensor for an operand. */
ROW_FUNCTION bool is_shared(int which) { return table->operands[which].rank == 1; }

/* One problem's tensor, borrowed. Null if it has none. */
ROW_FUNCTION PyObject *tensor_of(const attention_call *call, Py_ssize_t index, int which) {
  PyObject *given = call->given[which];
  if (!given || call->form != FORM_LIST) return given;
  PyObject *member = PyTuple_GetItem(given, index);
  return member == Py_None && (table->operands[which].optional_for & call->pass) ? NULL : member;
}

/* Of problem i, the record that holds an operand. */
ROW_FUNCTION void *record_of(const attention_call *call, int which, Py_ssize_t i) {
  if (table->operands[which].record == COVEY_GRADIENTS_RECORD) return &call->gradients[i];
  return &call->problems[i];
}

/* Writes an array into problem i's records. In a batch it has the members as one more side. */
ROW_FUNCTION void store(const attention_call *call, int which, const matrix *x, Py_ssize_t i) {
  operand_store_as(table, which, x, record_of(call, which, i));
  if (call->form != FORM_BATCHED) return;
  const int rank = table->operands[which].rank;
  ((int64_t *)&call->batch->strides)[which] =
      rank == 3 ? x->member_stride : (rank == 2 ? x->group_stride : x->row_stride);
}

#endif
