/* An attention call in words, for the line that reports its failure. */
#ifndef TESTS_ATTENTION_DESCRIBE_H
#define TESTS_ATTENTION_DESCRIBE_H

#include "support/attention/call.h"
#include "support/series.h"

/* One line with all that decides the library's path. */
void attention_describe(const attention_call *call, char text[DESCRIPTION_BYTES]);

/* Its lengths and, in a list, its kernel, heads, dims and layouts. */
void attention_describe_member(FILE *line, const attention_call *call, int64_t member);

#endif
