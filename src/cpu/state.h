/* What a CPU context holds. */
#ifndef COVEY_CPU_STATE_H
#define COVEY_CPU_STATE_H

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

#endif
