#include "binding.h"

#include "torch_direct.h"

static PyObject *alias_of(PyObject *tensor) {
  if (tensor == Py_None) return Py_NewRef(tensor);
  if (!direct_is_open()) return PyObject_GetAttrString(tensor, "data");
  dlpack_tensor view;
  return torch.exchange->view(tensor, &view) == 0 ? direct_alias(tensor, &view) : NULL;
}

static bool hold_tensors(binding *held, int argument, PyObject *tensors) {
  if (!tensors) return true;
  PyObject *originals = held->originals[argument] = PySequence_Tuple(tensors);
  if (!originals) return false;
  const Py_ssize_t count = PyTuple_Size(originals);
  PyObject *aliases = held->values[argument] = PyTuple_New(count);
  for (Py_ssize_t i = 0; aliases && i < count; i++) {
    PyObject *alias = alias_of(PyTuple_GetItem(originals, i));
    if (!alias || PyTuple_SetItem(aliases, i, alias) != 0) return false;
  }
  return aliases != NULL;
}

static bool hold_factor(binding *held, int argument, const factor *given, Py_ssize_t count) {
  PyObject *numbers = held->values[argument] =
      given->each ? PyTuple_New(count) : PyFloat_FromDouble(given->shared);
  for (Py_ssize_t i = 0; numbers && given->each && i < count; i++) {
    PyObject *number = PyFloat_FromDouble(given->each[i]);
    if (!number || PyTuple_SetItem(numbers, i, number) != 0) return false;
  }
  return numbers != NULL;
}

static bool hold(binding *held, const gemm_call *call, int argument) {
  const gemm_arguments *given = &call->arguments;
  switch (argument) {
  case VALUE_A: return hold_tensors(held, argument, given->a);
  case VALUE_B: return hold_tensors(held, argument, given->b);
  case VALUE_C: return hold_tensors(held, argument, given->c);
  case VALUE_BIAS: return hold_tensors(held, argument, given->bias);
  case VALUE_ALPHA: return hold_factor(held, argument, &given->alpha, given->count);
  case VALUE_BETA: return hold_factor(held, argument, &given->beta, given->count);
  default: held->out = Py_NewRef(call->outputs); return hold_tensors(held, argument, held->out);
  }
}

bool binding_hold(binding *held, const gemm_call *call, PyObject *const *wanted) {
  for (int i = 0; i < BINDABLE_COUNT; i++)
    if (wanted[i] && !hold(held, call, i)) return false;
  return true;
}

static void exchange_if_fresh(PyObject **held, PyObject **fresh) {
  if (!*fresh) return;
  PyObject *replaced = *held;
  *held = *fresh;
  *fresh = replaced;
}

void binding_exchange(binding *held, binding *fresh) {
  for (int i = 0; i < BINDABLE_COUNT; i++) {
    exchange_if_fresh(&held->values[i], &fresh->values[i]);
    exchange_if_fresh(&held->originals[i], &fresh->originals[i]);
  }
  exchange_if_fresh(&held->out, &fresh->out);
}

/* torch hands freed memory straight to the next user on the stream that allocated it, unless it
 * has been told of other streams. */
static void record_streams(const binding *held, PyObject *streams) {
  const saved_error earlier = error_save();
  for (int i = 0; i < BINDABLE_COUNT; i++) {
    if (!held->originals[i]) continue;
    PyObject *none =
        PyObject_CallFunctionObjArgs(torch.record_streams, held->values[i], streams, NULL);
    if (!none) PyErr_WriteUnraisable(torch.record_streams);
    Py_XDECREF(none);
  }
  error_restore(earlier);
}

void binding_release(binding *held, PyObject *streams) {
  if (streams) record_streams(held, streams);
  for (int i = 0; i < BINDABLE_COUNT; i++) {
    Py_CLEAR(held->values[i]);
    Py_CLEAR(held->originals[i]);
  }
  Py_CLEAR(held->out);
}

/* The aliases are in no cycle. Hidden from the collector, they are whole at binding_release. */
int binding_traverse(const binding *held, visitproc visit, void *arg) {
  for (int i = 0; i < BINDABLE_COUNT; i++) Py_VISIT(held->originals[i]);
  Py_VISIT(held->out);
  return 0;
}
