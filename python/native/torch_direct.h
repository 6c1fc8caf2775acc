/* The direct route: calls into torch's libraries that skip Python's argument parsing.
 *
 * All that covey knows of torch's internals is in torch_direct.c. It is checked when torch is
 * loaded; if a check fails the route stays closed, and covey/_torch.py does the same jobs slowly.
 */
#ifndef COVEY_PYTHON_TORCH_DIRECT_H
#define COVEY_PYTHON_TORCH_DIRECT_H

#include "dlpack.h"
#include "matrix.h"

#include <stdbool.h>

/* `probe` is any tensor. Finding the route closed is no failure. */
bool direct_load(PyObject *library_path, PyObject *probe);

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
int64_t direct_storage_offset(PyObject *tensor);

/* A plain tensor with the storage and layout of `tensor`, whose DLPack view is given. */
PyObject *direct_alias(PyObject *tensor, const dlpack_tensor *view);

/* One allocation from torch's allocator: a tensor with no Python object. */
typedef struct direct_block direct_block;

/* Null, with no exception set, if torch has no memory. A negative `gpu` means the CPU. */
direct_block *direct_block_create(int64_t elements, covey_dtype dtype, int gpu, void **data);

/* The same with the shape, strides and dtype of `d`, whose data it sets. */
direct_block *direct_block_create_as(matrix *d, int gpu);

/* Releases the block into a Python tensor. */
PyObject *direct_block_wrap(direct_block *block);

/* A tensor laid out as `layout`, `offset` elements into the block, which it keeps alive. It has its
 * own version counter and is no autograd view. */
PyObject *direct_block_cut(direct_block *block, int64_t offset, const matrix *layout);

void direct_block_release(direct_block *block);

#endif
