/* Reads the tuple of options that all of attention's functions take. */
#ifndef COVEY_PYTHON_ATTENTION_OPTIONS_H
#define COVEY_PYTHON_ATTENTION_OPTIONS_H

#include "native/attention/call.h"

bool attention_parse_options(PyObject *tuple, attention_call *call);

#endif
