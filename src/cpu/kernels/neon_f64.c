#define REAL_BITS 64
#include "cpu/kernels/neon.h"

#include "cpu/kernels/all.h"

const covey_cpu_kernels covey_cpu_neon_f64 = ALL_KERNELS;
