/* What a word of A or B is, to the kernels that serve both kinds. */
#ifndef COVEY_CPU_KERNELS_OPERANDS_H
#define COVEY_CPU_KERNELS_OPERANDS_H

#ifdef PAIR_DTYPE
#include "cpu/kernels/pairs.h"
#else
#include "cpu/kernels/elements.h"
#endif

#endif
