/* The CPU back end's entry. */
#ifndef COVEY_CPU_CONTEXT_H
#define COVEY_CPU_CONTEXT_H

#include "covey.h"

covey_status covey_cpu_context_create(const covey_context_options *options,
                                      covey_context **context);

#endif
