#define REAL_BITS 32
#include "cpu/kernels/avx512.h"

#include "cpu/kernels/all.h"

const covey_cpu_kernels covey_cpu_avx512_f32 = ALL_KERNELS;
