/* Checks on attention's options and problems. */
#ifndef COVEY_ATTENTION_CHECK_H
#define COVEY_ATTENTION_CHECK_H

#include "attention/append.h"
#include "attention/call.h"

/* Checks the context and the options, and makes `call` an empty list under them. */
covey_status covey_read_attention_options(const covey_context *context,
                                          const covey_attention_options *given,
                                          covey_attention_call *call);

/* All checks on a list's problems, before any work starts. */
covey_status covey_check_attentions(const covey_attention_call *call);

/* The same for a packed batch, whose number of sequences is sound. */
covey_status covey_check_packed(const covey_attention_call *call,
                                const covey_varlen_problem *packed);

covey_status covey_check_batched(const covey_attention_call *call);

/* Checks the sizes, but none of the arrays. */
covey_status covey_read_pages(const covey_pages *pages, covey_paging *paging);

/* All checks on an append. */
covey_status covey_read_append(covey_dtype dtype, const covey_append_problem *given,
                               covey_append *append);

/* As covey_word_attention_fault, which calls it. */
covey_status covey_word_append_fault(int fault, int64_t sequence, const char *ending);

#endif
