/* Reads a call's tensors into the library's records, under the rule for shapes and dtypes. */
#ifndef COVEY_PYTHON_ATTENTION_RECORDS_H
#define COVEY_PYTHON_ATTENTION_RECORDS_H

#include "native/attention/call.h"

/* The results that the call makes get only their layouts. */
bool attention_fill_records(attention_call *call, tensor_use use);

#endif
