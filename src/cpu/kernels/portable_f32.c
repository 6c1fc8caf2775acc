#define REAL_BITS 32
#include "cpu/kernels/portable.h"

#include "cpu/kernels/all.h"

const covey_cpu_kernels covey_cpu_portable_f32 = ALL_KERNELS;
