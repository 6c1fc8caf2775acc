/* Which kernels this processor can run, and which a call gets. */
#ifndef COVEY_CPU_INSTRUCTION_SETS_H
#define COVEY_CPU_INSTRUCTION_SETS_H

#include "cpu/kernels.h"

typedef struct covey_cpu_instruction_set {
  const char *kernel, *title;
  bool (*is_available)(void);
  const covey_cpu_kernels *f32, *f64;
  const covey_cpu_pair_kernel *pairs; /* A set that has this serves only its dtype. */
} covey_cpu_instruction_set;

/* What a context uses unless a call forces another. */
typedef struct covey_cpu_defaults {
  const covey_cpu_instruction_set *of_dtype[COVEY_DTYPE_COUNT];
} covey_cpu_defaults;

/* The index-th that this processor has for `dtype`, fastest first; null past the last. */
const covey_cpu_instruction_set *covey_cpu_instruction_set_at(covey_dtype dtype, int32_t index);

/* For each dtype the fastest, leaving out those before the one that COVEY_CPU_KERNEL names. */
covey_status covey_cpu_choose_defaults(covey_cpu_defaults *defaults);

/* Null unless this processor has it. */
const covey_cpu_instruction_set *covey_cpu_instruction_set_named(const char *kernel);

/* For f16 or bf16, on x86-64. The first call asks Linux, whose answer holds for all threads and
 * forked children. */
bool covey_cpu_may_use_amx(covey_dtype dtype);

static inline const covey_cpu_kernels *covey_cpu_kernels_of(const covey_cpu_instruction_set *set,
                                                            covey_dtype dtype) {
  return covey_accumulator_dtype(dtype) == COVEY_F64 ? set->f64 : set->f32;
}

#endif
