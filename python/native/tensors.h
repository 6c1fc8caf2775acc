/* Reads the tensors of one call: where their values lie, and that they share a device. */
#ifndef COVEY_PYTHON_TENSORS_H
#define COVEY_PYTHON_TENSORS_H

#include "matrix.h"
#include "torch_public.h"

typedef enum tensor_use {
  /* covey.gemm. It hands over to Python if autograd, autocast, a mode or a subclass has a say. */
  USE_OR_HAND_OVER,
  USE_DIRECTLY, /* They have had their say. */
  USE_IN_PLAN,  /* It takes no stand-ins: they would go stale. */
  USE_SHAPES,   /* The members are covey._rule.Description objects, which have no memory. */
} tensor_use;

typedef struct tensor_reader {
  tensor_use use;
  bool reads_arrays;              /* The members are NumPy's. */
  bool grad_enabled;              /* Asked only where it can cause a hand-over. */
  bool inspect_all;               /* Every tensor takes the slow path. */
  bool hands_over;                /* Why a function failed, if it set no exception. */
  int32_t device_type, device_id; /* Of the first tensor read, which is A[0]. Zero before. */
  PyObject *dtypes;               /* torch's or NumPy's, by covey_dtype. Borrowed. */
  PyObject *copies;               /* Null, or a list of stand-ins that must outlive the launch. */
} tensor_reader;

/* `first` is A[0], which tells NumPy's calls from torch's. */
bool tensor_reader_open(tensor_reader *reader, tensor_use use, PyObject *first);
void tensor_reader_close(tensor_reader *reader);

/* CUDA's number for the call's GPU, or -1 for the CPU. */
int tensor_reader_gpu(const tensor_reader *reader);

/* Errors call the tensor argument[index]. */
bool tensor_read(tensor_reader *reader, PyObject *tensor, const char *argument, Py_ssize_t index,
                 matrix *result);

#endif
