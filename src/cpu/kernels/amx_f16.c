#define PAIR_DTYPE COVEY_F16
#include "cpu/kernels/amx.h"

const covey_cpu_pair_kernel covey_cpu_amx_f16 = AMX_KERNELS;
