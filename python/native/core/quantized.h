/* Reads a covey.Quantized. */
#ifndef COVEY_PYTHON_QUANTIZED_H
#define COVEY_PYTHON_QUANTIZED_H

#include "native/core/tensors.h"

static inline bool is_quantized(PyObject *object) {
  return (PyObject *)Py_TYPE(object) == torch.quantized_type;
}

/* As tensor_read. The matrix has no dtype, its sides count weights and its strides bytes.
 * `quantization` describes the matrix's transpose if the caller is about to take that.
 * Only grouped_mm's 2-D operands may have a stack of scales, whose length `groups` then is. */
bool quantized_read(tensor_reader *reader, PyObject *weights, const char *argument,
                    Py_ssize_t index, bool will_be_transposed, matrix *result,
                    covey_quantization *quantization);

#endif
