#define REAL_BITS 64
#include "cpu/kernels/avx2.h"

#include "cpu/kernels/all.h"

const covey_cpu_kernels covey_cpu_avx2_f64 = ALL_KERNELS;
