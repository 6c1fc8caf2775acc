/* Reads the tensors of one call: where their values lie, and that they share a device. */
#ifndef COVEY_PYTHON_TENSORS_H
#define COVEY_PYTHON_TENSORS_H

#include "torch_public.h"

/* A tensor of up to two dimensions, padded on the left with sides of 1 as broadcasting does. */
typedef struct matrix {
  void *data;
  int64_t rows, columns, row_stride, col_stride;
  int ndim; /* The tensor's own. Above 2, the sides and strides are those of its last two. */
  covey_dtype dtype;
} matrix;

/* A plan stands outside autograd, and takes no stand-ins: they would go stale. */
typedef enum tensor_use { USE_ONCE, USE_IN_PLAN } tensor_use;

typedef struct tensor_reader {
  tensor_use use;
  bool grad_enabled;
  bool inspect_all;               /* Every tensor takes the slow path. */
  int32_t device_type, device_id; /* Of the first tensor read, which is A[0]. Zero before. */
  PyObject *copies;               /* Null, or a list of stand-ins that must outlive the launch. */
} tensor_reader;

bool tensor_reader_open(tensor_reader *reader, tensor_use use);
void tensor_reader_close(tensor_reader *reader);

/* CUDA's number for the call's GPU, or -1 for the CPU. */
int tensor_reader_gpu(const tensor_reader *reader);

/* Errors call the tensor argument[index]. */
bool tensor_read(tensor_reader *reader, PyObject *tensor, const char *argument, Py_ssize_t index,
                 matrix *result);

static inline int64_t dtype_size(covey_dtype dtype) {
  if (dtype == COVEY_F64) return 8;
  return dtype == COVEY_F32 ? 4 : 2;
}

#endif
