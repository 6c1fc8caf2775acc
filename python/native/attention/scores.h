/* Reads the tensors that change the scores, and their gradients. The sides must be known. */
#ifndef COVEY_PYTHON_ATTENTION_SCORES_H
#define COVEY_PYTHON_ATTENTION_SCORES_H

#include "native/attention/call.h"

/* Problem i's bias and d_bias. */
bool attention_fill_bias(attention_call *call, operand_reader *reader, Py_ssize_t i);

/* What all problems share, once they have been read: sinks, slopes, the key mask and the seed. */
bool attention_fill_shared(attention_call *call, operand_reader *reader);

#endif
