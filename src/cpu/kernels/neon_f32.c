#define REAL_BITS 32
#include "cpu/kernels/neon.h"

#include "cpu/kernels/all.h"

const covey_cpu_kernels covey_cpu_neon_f32 = ALL_KERNELS;
