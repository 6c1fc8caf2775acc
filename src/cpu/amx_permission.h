/* Whether this process may use AMX. */
#ifndef COVEY_CPU_AMX_PERMISSION_H
#define COVEY_CPU_AMX_PERMISSION_H

#include <stdbool.h>

#include "covey.h"

/* For f16 or bf16. The first call asks Linux, whose answer holds for all threads and forked
 * children. */
bool covey_cpu_may_use_amx(covey_dtype dtype);

#endif
