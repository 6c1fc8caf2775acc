#include "native/gemm/binding.h"

const char *const bindable_names[BINDABLE_COUNT] = {
    [VALUE_A] = "A",       [VALUE_B] = "B",       [VALUE_C] = "C",    [VALUE_ALPHA] = "alpha",
    [VALUE_BETA] = "beta", [VALUE_BIAS] = "bias", [VALUE_OUT] = "out"};

static PyObject *alias_of(PyObject *tensor) {
  if (tensor == Py_None) return Py_NewRef(tensor);
  if (!direct_is_open()) return PyObject_GetAttrString(tensor, "data");
  dlpack_tensor view;
  return torch.exchange->view(tensor, &view) == 0 ? direct_alias(tensor, &view) : NULL;
}

static bool note_states(bound_argument *held, Py_ssize_t count) {
  const Py_ssize_t base_count = PyTuple_Size(held->bases);
  held->states = PyMem_Malloc((size_t)(count + base_count) * sizeof *held->states);
  if (!held->states) {
    PyErr_NoMemory();
    return false;
  }
  for (Py_ssize_t i = 0; i < count; i++) {
    PyObject *tensor = PyTuple_GetItem(held->value, i);
    if (tensor != Py_None) held->states[held->state_count++] = direct_state_of(tensor);
  }
  held->tensor_count = held->state_count;
  for (Py_ssize_t i = 0; i < base_count; i++)
    held->states[held->state_count++] = direct_state_of(PyTuple_GetItem(held->bases, i));
  return true;
}

static bool hold_tensors(bound_argument *held, int argument, PyObject *tensors) {
  if (!tensors) return true;
  held->value = PySequence_Tuple(tensors);
  if (!held->value) return false;
  held->bases = PyObject_CallFunction(torch.bases_of, "Os", held->value, bindable_names[argument]);
  if (!held->bases) return false;
  const Py_ssize_t count = PyTuple_Size(held->value);
  if (direct_is_open() && !note_states(held, count)) return false;
  held->aliases = PyTuple_New(count);
  for (Py_ssize_t i = 0; held->aliases && i < count; i++) {
    PyObject *alias = alias_of(PyTuple_GetItem(held->value, i));
    if (!alias || PyTuple_SetItem(held->aliases, i, alias) != 0) return false;
  }
  return held->aliases != NULL;
}

static bool hold_factor(bound_argument *held, const factor *given, Py_ssize_t count) {
  held->value = given->each ? PyTuple_New(count) : PyFloat_FromDouble(given->shared);
  for (Py_ssize_t i = 0; held->value && given->each && i < count; i++) {
    PyObject *number = PyFloat_FromDouble(given->each[i]);
    if (!number || PyTuple_SetItem(held->value, i, number) != 0) return false;
  }
  return held->value != NULL;
}

static bool hold(bound_argument *held, const gemm_call *call, int argument) {
  const gemm_arguments *given = &call->arguments;
  switch (argument) {
  case VALUE_A: return hold_tensors(held, argument, given->a);
  case VALUE_B: return hold_tensors(held, argument, given->b);
  case VALUE_C: return hold_tensors(held, argument, given->c);
  case VALUE_BIAS: return hold_tensors(held, argument, given->bias);
  case VALUE_ALPHA: return hold_factor(held, &given->alpha, given->count);
  case VALUE_BETA: return hold_factor(held, &given->beta, given->count);
  default: return hold_tensors(held, argument, call->outputs);
  }
}

bool binding_hold(binding *held, const gemm_call *call, PyObject *const *wanted) {
  for (int i = 0; i < BINDABLE_COUNT; i++)
    if (wanted[i] && !hold(&held->arguments[i], call, i)) return false;
  return true;
}

static bool has_states(const bound_argument *held) { return held->states && direct_is_open(); }

bool binding_find_stale(const binding *held, PyObject **changes, bool *any) {
  bool may_have_tangents = false;
  if (!torch_in_dual_level(&may_have_tangents)) return false;
  for (int i = 0; i < BINDABLE_COUNT; i++) {
    const bound_argument *argument = &held->arguments[i];
    if (changes[i] || !argument->aliases) continue;
    if (!may_have_tangents && has_states(argument) &&
        direct_are_settled(argument->states, argument->state_count, argument->tensor_count))
      continue;
    changes[i] = argument->value;
    *any = true;
  }
  return true;
}

bool binding_increment_versions(const binding *held) {
  const bound_argument *out = &held->arguments[VALUE_OUT];
  if (!has_states(out)) return torch_increment_version(out->value);
  direct_increment_versions(out->states, out->tensor_count);
  return true;
}

void binding_exchange(binding *held, binding *fresh) {
  for (int i = 0; i < BINDABLE_COUNT; i++) {
    if (!fresh->arguments[i].value) continue;
    const bound_argument replaced = held->arguments[i];
    held->arguments[i] = fresh->arguments[i];
    fresh->arguments[i] = replaced;
  }
}

/* torch hands freed memory straight to the next user on the stream that allocated it, unless it
 * has been told of other streams. */
static void record_streams(PyObject *tensors, PyObject *streams) {
  const saved_error earlier = error_save();
  PyObject *none = PyObject_CallFunctionObjArgs(torch.record_streams, tensors, streams, NULL);
  if (!none) PyErr_WriteUnraisable(torch.record_streams);
  Py_XDECREF(none);
  error_restore(earlier);
}

void binding_release(binding *held, PyObject *streams) {
  for (int i = 0; i < BINDABLE_COUNT; i++) {
    const bound_argument released = held->arguments[i];
    held->arguments[i] = (bound_argument){0};
    if (streams && released.aliases) record_streams(released.aliases, streams);
    PyMem_Free(released.states);
    Py_XDECREF(released.aliases);
    Py_XDECREF(released.bases);
    Py_XDECREF(released.value);
  }
}

/* The aliases are in no cycle. Hidden from the collector, they are whole at binding_release. */
int binding_traverse(const binding *held, visitproc visit, void *arg) {
  for (int i = 0; i < BINDABLE_COUNT; i++) {
    Py_VISIT(held->arguments[i].value);
    Py_VISIT(held->arguments[i].bases);
  }
  return 0;
}
