/* The Python objects that a plan is bound to, and how they are let go. */
#ifndef COVEY_PYTHON_BINDING_H
#define COVEY_PYTHON_BINDING_H

#include "call.h"

enum { BINDABLE_COUNT = VALUE_OUT + 1 };

/* Indexed as gemm's values are. Null where an argument is not bound. */
typedef struct binding {
  /* What a rebind reads for the arguments that it leaves alone: numbers, and tuples of aliases.
   * No caller has an alias, so its layout stays and its storage lives, whatever set_() or an
   * assignment to .data does to the original. */
  PyObject *values[BINDABLE_COUNT];
  PyObject *originals[BINDABLE_COUNT]; /* Tuples of the caller's own tensors. */
  PyObject *out;                       /* plan.out, which callers may have changed. */
} binding;

/* Holds each argument of a prepared call for which `wanted` is not null. Release after a failure
 * too. */
bool binding_hold(binding *held, const gemm_call *call, PyObject *const *wanted);

/* Moves what `fresh` holds into `held`, and what that replaces into `fresh`. */
void binding_exchange(binding *held, binding *fresh);

/* `streams` is null, or a dict whose values are the torch streams that may still use the tensors.
 * It waits for nothing, and keeps a pending exception. */
void binding_release(binding *held, PyObject *streams);

/* For the garbage collector. */
int binding_traverse(const binding *held, visitproc visit, void *arg);

#endif
