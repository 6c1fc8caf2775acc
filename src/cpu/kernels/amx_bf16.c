#define PAIR_DTYPE COVEY_BF16
#include "cpu/kernels/amx.h"

const covey_cpu_pair_kernel covey_cpu_amx_bf16 = AMX_KERNELS;
