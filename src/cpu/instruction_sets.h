/* Which kernels this processor can run, and which a call gets. */
#ifndef COVEY_CPU_INSTRUCTION_SETS_H
#define COVEY_CPU_INSTRUCTION_SETS_H

#include "cpu/kernels.h"

typedef struct covey_cpu_instruction_set {
  const char *kernel, *title;
  bool (*is_available)(void);
  const covey_cpu_kernels *f32, *f64;
} covey_cpu_instruction_set;

/* The index-th that this processor has, fastest first; null past the last. */
const covey_cpu_instruction_set *covey_cpu_instruction_set_at(int32_t index);

/* The one that COVEY_CPU_KERNEL names, or else the fastest. */
covey_status covey_cpu_default_instruction_set(const covey_cpu_instruction_set **set);

/* For a call that forces `kernel`, which has been checked; or that leaves it null. */
const covey_cpu_instruction_set *covey_cpu_instruction_set_for(const covey_context *context,
                                                               const char *kernel);

static inline const covey_cpu_kernels *
covey_cpu_kernels_for(const covey_context *context, const char *kernel, covey_dtype dtype) {
  const covey_cpu_instruction_set *set = covey_cpu_instruction_set_for(context, kernel);
  return dtype == COVEY_F64 ? set->f64 : set->f32;
}

#endif
