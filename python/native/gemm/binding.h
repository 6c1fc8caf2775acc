/* The Python objects that a plan is bound to, whether they have changed, and how they are let go.
 */
#ifndef COVEY_PYTHON_BINDING_H
#define COVEY_PYTHON_BINDING_H

#include "native/core/torch_direct.h"
#include "native/gemm/call.h"

enum { BINDABLE_COUNT = VALUE_OUT + 1 };

extern const char *const bindable_names[BINDABLE_COUNT];

/* All null where an argument is not bound. */
typedef struct bound_argument {
  PyObject *value; /* A number, a tuple of them, or a tuple of the caller's own tensors. */
  /* The storages that queued runs use, whatever set_() or an assignment to .data has done to the
   * caller's tensors since: a tuple of tensors that no caller has. */
  PyObject *aliases;
  PyObject *bases; /* A tuple of the tensors that those are views of. */
  /* Of the tensors and then the bases, when they were bound. Null if the route was closed. */
  direct_state *states;
  Py_ssize_t tensor_count, state_count;
} bound_argument;

typedef struct binding {
  bound_argument arguments[BINDABLE_COUNT]; /* Indexed as gemm's values are. */
} binding;

/* Holds each argument of a prepared call for which `wanted` is not null. Release after a failure
 * too. */
bool binding_hold(binding *held, const gemm_call *call, PyObject *const *wanted);

/* Where `changes` is null and a run cannot go ahead with that argument's tensors unread, puts their
 * tuple there, borrowed, and sets *any. */
bool binding_find_stale(const binding *held, PyObject **changes, bool *any);

bool binding_increment_versions(const binding *held);

/* Moves what `fresh` holds into `held`, and what that replaces into `fresh`. */
void binding_exchange(binding *held, binding *fresh);

/* `streams` is null, or a dict whose values are the torch streams that may still use the tensors.
 * It waits for nothing, and keeps a pending exception. */
void binding_release(binding *held, PyObject *streams);

/* For the garbage collector. */
int binding_traverse(const binding *held, visitproc visit, void *arg);

#endif
