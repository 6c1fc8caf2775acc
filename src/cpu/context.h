/* What a CPU context holds. */
#ifndef COVEY_CPU_CONTEXT_H
#define COVEY_CPU_CONTEXT_H

#include "core/backend.h"
#include "cpu/instruction_sets.h"

typedef struct covey_cpu_context {
  covey_context base;
  _Atomic uint64_t error_flag;
  covey_cpu_defaults defaults;
  covey_threads lent;
  int32_t max_threads;
  covey_cpu_pool pool;
  covey_cpu_shelf shelf;
} covey_cpu_context;

/* For a call that forces `kernel`, which has been checked; or that leaves it null. */
static inline const covey_cpu_instruction_set *
covey_cpu_instruction_set_for(const covey_context *context, const char *kernel, covey_dtype dtype) {
  return kernel ? covey_cpu_instruction_set_named(kernel)
                : ((const covey_cpu_context *)context)->defaults.of_dtype[dtype];
}

#endif
