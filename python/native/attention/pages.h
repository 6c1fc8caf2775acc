/* What both paged calls read alike. */
#ifndef COVEY_PYTHON_ATTENTION_PAGES_H
#define COVEY_PYTHON_ATTENTION_PAGES_H

#include "native/core/operands.h"

/* Sets the pages' size, count and strides, from two tensors of four dimensions. */
bool pages_describe(const matrix *k, const matrix *v, const char *k_name, covey_pages *pages);

/* Reads an int32 tensor with a row for each sequence, or with `rank` 1 an entry for each. */
bool pages_read_table(tensor_reader *tensors, PyObject *tensor, const char *name, int rank,
                      int64_t sequences, covey_pages *pages);

#endif
