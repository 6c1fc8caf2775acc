/* The arguments that lists, plans and tables have in common. */
#ifndef COVEY_GEMM_OPTIONS_H
#define COVEY_GEMM_OPTIONS_H

#include "gemm/call.h"

/* Checks the context and the options, and sets all of `list` but its problems and count. Its
 * quantisations are the caller's, and have not been looked at. */
covey_status covey_read_gemm_options(const covey_context *context, const covey_gemm_options *given,
                                     covey_gemm_list *list);

/* Sets those two without reading a problem. The names are the caller's, for messages. */
covey_status covey_set_problems(covey_gemm_call *call, const covey_gemm_problem *problems,
                                const char *problems_name, int64_t count, const char *count_name);

/* For a plan or a table, which the device holds whole. */
covey_status covey_check_resident_count(int64_t count, const char *count_name);

#endif
