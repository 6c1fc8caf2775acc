/* The arguments that both forms of attention share. */
#ifndef COVEY_PYTHON_ATTENTION_ARGUMENTS_H
#define COVEY_PYTHON_ATTENTION_ARGUMENTS_H

#include "native/core/tensors.h"

/* The order in which Python passes them. Each form's own follow. */
enum {
  ATTENTION_CAUSAL,
  ATTENTION_SCALE,
  ATTENTION_WINDOW,
  ATTENTION_SOFTCAP,
  ATTENTION_RETURN_LSE,
  ATTENTION_DETERMINISTIC,
  ATTENTION_OUT,
  ATTENTION_Q,
  ATTENTION_K,
  ATTENTION_V,
  ATTENTION_SHARED_COUNT
};

typedef struct attention_call {
  covey_attention_options options; /* The dtype is zero until a tensor has settled it. */
  bool returns_lse;
  tensor_reader reader;
} attention_call;

/* Checks the number of values, and fills all but the dtype and the reader. */
bool attention_parse(PyObject *const *values, Py_ssize_t value_count, Py_ssize_t wanted_count,
                     attention_call *call);

/* A new reference to what the call returns: out, or the pair if lse is not null. */
static inline PyObject *attention_result(PyObject *out, PyObject *lse) {
  return lse ? PyTuple_Pack(2, out, lse) : Py_NewRef(out);
}

#endif
