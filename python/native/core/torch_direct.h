/* The direct route: calls into torch's libraries, and reads of its tensors, that skip Python.
 *
 * All that covey knows of torch's internals is in torch_direct.c. It is checked when torch is
 * loaded; if a check fails the route stays closed, and covey._torch does the same jobs slowly.
 */
#ifndef COVEY_PYTHON_TORCH_DIRECT_H
#define COVEY_PYTHON_TORCH_DIRECT_H

#include "native/core/dlpack.h"
#include "native/core/matrix.h"

#include <stdbool.h>

/* Takes covey._torch's LIBRARY_PATH, DEVICE_KEYS and what its make_probe gives. Finding the route
 * closed is no failure. */
bool direct_load(PyObject *library_path, PyObject *device_keys, PyObject *probe);

bool direct_is_open(void);

/* Lets tests close the route and open it again. */
void direct_allow(bool allowed);

/* What follows needs an open route, and tensors that are instances of torch.Tensor. */

/* How this thread's dispatch keys differ from the default, as the bits of a DispatchKeySet. */
typedef struct direct_key_changes {
  uint64_t included, excluded;
} direct_key_changes;

direct_key_changes direct_thread_keys(void);
bool direct_grad_enabled(void);

bool direct_requires_grad(PyObject *tensor);
bool direct_is_negated(PyObject *tensor);

/* Whether the storage of a tensor that has elements, and whose view is given, holds them all. */
bool direct_has_memory(PyObject *tensor, const dlpack_tensor *view);

/* A plain tensor with the storage and layout of `tensor`, whose DLPack view is given. */
PyObject *direct_alias(PyObject *tensor, const dlpack_tensor *view);

/* ---- Noticing changes ------------------------------------------------------------------------ */

/* All that decides which memory a tensor of up to two dimensions stands for, at one moment. */
typedef struct direct_state {
  PyObject *tensor; /* Borrowed. */
  const struct tensor_head *head;
  const struct storage_head *storage;
  struct version_counter *version;
  const void *data, *owner[2];
  int64_t bytes, ndim, sizes[2], strides[2], offset;
  uint64_t kind, keys;
} direct_state;

direct_state direct_state_of(PyObject *tensor);

/* Whether each tensor is still in its state, and none of the first `operands` needs a gradient. */
bool direct_are_settled(const direct_state *states, Py_ssize_t count, Py_ssize_t operands);

void direct_increment_versions(const direct_state *states, Py_ssize_t count);

/* ---- Making tensors -------------------------------------------------------------------------- */

/* A tensor with no Python object. */
typedef struct direct_tensor direct_tensor;

/* Makes a tensor from torch's allocator for each layout, whose data it sets. Returns their number,
 * which falls short, with no exception set, if torch has no memory. A negative `gpu` is the CPU. */
int direct_allocate(matrix *layouts, int count, int gpu, direct_tensor **made);

/* Turns the tensor into a Python one, or releases it if that fails. */
PyObject *direct_wrap(direct_tensor *tensor);

/* A tensor laid out as `layout`, `offset` elements into the block, which it keeps alive. It has its
 * own version counter and is no autograd view. */
PyObject *direct_cut(direct_tensor *block, int64_t offset, const matrix *layout);

void direct_release(direct_tensor *tensor);

#endif
